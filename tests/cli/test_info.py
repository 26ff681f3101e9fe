import pytest
import torch
from typer.testing import CliRunner

import tir_kernels as tk
from tests.simulator import simulated
from tests.simulator.target import Simulator
from tir_kernels.cli import app
from tir_kernels.specs import CARDS


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["info", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_describes_the_installation(cold):
    output = run()
    assert torch.__version__.split("+")[0] in output
    assert "libnvrtc.so" in output and f"{cold}/" in output


def test_names_the_kernel_that_the_call_runs(cold, monkeypatch):
    output, loaded, load = run("linear", "3x64", "40x64", "--card=A10"), [], Simulator.load
    monkeypatch.setattr(Simulator, "load", lambda self, kernel, spec: loaded.append(kernel) or load(self, kernel, spec))
    with simulated(CARDS["A10"]):
        tk.linear(torch.ones(3, 64).half(), torch.ones(40, 64).half())
    assert loaded and all(f"{kernel}\n    not built" in output for kernel in loaded)


@pytest.mark.parametrize(
    ("arguments", "spec"),
    [
        (["matmul", "8192x8192", "8192x8192"], "Gemm(dtype=float16, b_transposed=True)"),
        (["attention", "4x32x512x128", "4x8x4096x128", "--causal"], "Attention(dtype=float16, head_dim=128"),
        (["scaled_matmul", "64x256", "256x384", "64x2", "2x3"], "ScaledGemm(dtype=float16, scaling=block)"),
        (["quantized_linear", "1x256", "64x256"], "QuantizedMatmul(dtype=float16"),
    ],
)
def test_tracing_builds_nothing(arguments, spec, cold):
    assert spec in run(*arguments, "--card=H100")
    assert not cold.exists()


@pytest.mark.parametrize(
    "shapes",
    [
        [],
        ["3,4", "4x4"],
        ["3x4", "4x5"],
        ["1" * 23 + "x4", "4x4"],
        ["9" * 5000, "4"],
        ["99999999x99999999", "4x4"],
        ["9999999x9999999x1", "99999999x1"],
    ],
)
def test_bad_shapes_end_in_one_line(shapes):
    assert run("linear", *shapes, status=1).splitlines()[-1].startswith("Error: ")


@pytest.mark.parametrize(
    "call",
    [
        ["quantized_linear", "9999999x1048576", "1048576x1048576", "--backward"],
        ["linear", "9999999x999999", "9999999x999999", "9999999", "--backward"],
        ["attention", "4096x512x1048576x100", "--backward"],
        ["kvcache_attention", "4096x512x1x128", "4096x8x1048576x128"],
    ],
    ids=lambda call: call[0],
)
def test_terabytes_of_operands_take_no_memory(call):
    assert "not built" in run(*call, "--card=A100")
