"""`tir-kernels tune` on the CPU target: a real search, with real builds and measurements."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import tir_kernels as tk
from tests.programs import python, without_tvm
from tir_kernels import runtime
from tir_kernels.cli import app
from tir_kernels.runtime import records, settings
from tir_kernels.specs import Gemm
from tir_kernels.tuning import verdict
from tir_kernels.tuning.tasks import Task

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the command tunes the GPU where there is one")
SHAPES = ["linear", "4x512", "1024x512", "--dtype=float32"]  # the heuristic pads these 4 rows to 32


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["tune", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def trials(folder):
    rows = map(json.loads, (folder / "journal.jsonl").read_text().splitlines())
    return [row for row in rows if "outcome" in row]


def test_search_for_a_programs_calls_resumes_and_chooses_later_calls(cold, tmp_path, monkeypatch):
    x, weight, work = torch.randn(4, 512), torch.randn(1024, 512), tmp_path / "work"
    monkeypatch.setenv("TIR_KERNELS_RECORD", str(tmp_path / "list"))
    # Other tests share the cores, so some rounds of a race are upset. Here the best round decides.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(verdict, "is_faster", lambda race, kernel: min(race[kernel][0]) < min(race[None][0]) / 1.1)
    untuned = tk.linear(x, weight)
    run("--list", tmp_path / "list", "--work", work, "--trials=9")
    first = trials(work)
    assert "1 records written" in run(*SHAPES, "--work", work, "--trials=12")
    assert len(first) == 9 and trials(work)[:9] == first
    assert len({json.dumps(row["config"]) for row in trials(work)}) == len(trials(work)) == 12
    assert len((work / "database_tuning_record.json").read_text().splitlines()) == 12

    runtime.forget()
    (record,) = records.read(settings.tuned_file())
    assert runtime.select(Gemm("float32"), (1, 4, 1024, 512), x.device).kernel == record.kernel
    assert record.kernel.config.rows < 32
    torch.testing.assert_close(tk.linear(x, weight), untuned, atol=1e-4, rtol=0)


def test_batch_is_measured_without_tvm_in_another_folder(cold, tmp_path, monkeypatch):
    # The candidates are random. With steps of 32, float32 sums can round past the tolerance, which drops the candidate.
    monkeypatch.setattr(Task, "suits", lambda task, config: config.depth > 32)
    here, there = tmp_path / "here", tmp_path / "there"
    assert "5 trials await" in run(*SHAPES, "--work", here, "--export=5", "--trials=5")
    shutil.copytree(here, there)
    python("-m", "tir_kernels", "tune", "--measure", "--work", there, **without_tvm(tmp_path))
    shutil.copy(there / "journal.jsonl", here)
    output = run(*SHAPES, "--work", here, "--export=5", "--trials=5")
    assert "The search is complete" in output and " us" in output
    assert [type(row["outcome"]) for row in trials(here)] == [float] * 5

    batch = here / "batch.json"
    batch.write_text(batch.read_text().replace('["cpu", 0, 1]', '["NVIDIA L4", 89, 58]'))
    assert "the batch is for NVIDIA L4" in run("--measure", "--work", here, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to tune"),
        (["conv", "3x3"], "the operator is 'conv'"),
        (["linear", "3x4"], "linear takes the shapes of"),
        (["linear", "3x4", "4x5"], "weight"),
        ([*SHAPES, "--card=H100"], "--card goes with --export"),
        ([*SHAPES, "--export=4"], "need --work"),
        (["--measure", "--work=nowhere"], "holds no batch"),
    ],
)
def test_bad_arguments_end_in_a_message(arguments, message, cold):
    assert message in run(*arguments, status=1)


def test_table_of_a_later_release_is_refused_and_kept(cold, tmp_path):
    (path := tmp_path / "tuned.json").write_text(text := '{"version": 2}')
    assert "upgrade tir-kernels" in run(*SHAPES, "--out", path, status=1)
    assert path.read_text() == text
