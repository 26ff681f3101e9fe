import json
import math

import pytest
import torch
import typer
from typer.testing import CliRunner

import tir_kernels as tk
from tir_kernels.bench.environment import describe
from tir_kernels.bench.results import Measurement, Report, SuiteResult
from tir_kernels.cli.bench import bench
from tir_kernels.cli.check import check


def invoke(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture
def report():
    small = Measurement("small", ["all"], {"ours": 10, "cuBLAS": 5}, flops=2e9, notes={"error": 0.25})
    large = Measurement("large", ["all"], {"ours": 10, "cuBLAS": 45}, flops=4e9, notes={"error": 0.5})
    return Report(describe(torch.device("cpu"), "abc1234"), {"gemm": SuiteResult("products", "us", [small, large])})


def test_saved_run_gives_tables_and_a_plot_with_no_gpu(report, tmp_path):
    report.save(tmp_path / "run.json")
    assert Report.load(tmp_path / "run.json") == report
    result = invoke(bench, "--load", tmp_path / "run.json", "--plot", tmp_path / "run.png")
    assert result.exit_code == 0
    assert all(text in result.output for text in ("10.0 (200)", "1.50x", "0.50x small", "commit abc1234"))
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_failed_case_is_reported_and_left_out_of_the_figure(report, tmp_path):
    large = report.suites["gemm"].measurements[1]
    large.failure, large.notes = "wrong result", {"error": math.inf}
    report.save(tmp_path / "run.json")
    saved = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert saved["suites"]["gemm"]["figures"][0]["ratio"] == pytest.approx(0.5)
    result = invoke(bench, "--load", tmp_path / "run.json")
    assert result.exit_code == 1
    assert "gemm, large: failed: wrong result" in result.output and "(1 of 2)" in result.output


@pytest.mark.parametrize(("command", "choice"), [(bench, "attention-backward"), (check, "varlen_attention")])
def test_unknown_name_lists_the_choices(command, choice):
    result = invoke(command, "convolution")
    assert result.exit_code == 2 and choice in result.output


def test_bench_with_no_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke(bench, "gemm*")
    assert result.exit_code == 2 and "CUDA" in result.output


def test_check_passes_every_operator():
    result = invoke(check)
    assert result.exit_code == 0, result.output
    assert result.output.count(" ok ") == 13


def test_check_names_a_wrong_operator(monkeypatch):
    monkeypatch.setattr(tk, "matmul", lambda a, b: 1.05 * a @ b)
    result = invoke(check, "matmul")
    assert result.exit_code == 1 and "FAILED" in result.output
