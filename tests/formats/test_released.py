"""Files that release 0.1.0 wrote still open, and keep all that they held. Quantized states are in integrations/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tir_kernels as tk
from tir_kernels import runtime
from tir_kernels.cli import app
from tir_kernels.compiler import listing, manifest
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import records, settings
from tir_kernels.specs import Gemm, GemmConfig

GEMM, SIZES = Gemm("float32"), (1, 4, 1024, 512)
tunes_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the command tunes the GPU where there is one")


@pytest.fixture
def saved(cold, tmp_path):
    return shutil.copytree(Path(__file__).with_name("saved_by_0.1.0"), tmp_path / "saved")


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_list_reads_whole(saved):
    written = json.loads((saved / "list.json").read_text())
    assert [listing.spec_to_json(spec) for spec in listing.read_specs(saved / "list.json")] == written["specs"]
    assert [listing.call_to_json(*call) for call in listing.read_calls(saved / "list.json")] == written["calls"]


def test_list_still_names_all_that_its_program_runs(saved, monkeypatch):
    before = listing.read_specs(saved / "list.json")
    monkeypatch.setenv("TIR_KERNELS_RECORD", str(saved / "list.json"))
    q = torch.randn(1, 2, 8, 64, dtype=torch.float16, requires_grad=True)
    tk.attention(q, q, q).sum().backward()
    assert listing.read_specs(saved / "list.json") == before


def test_recording_through_a_link_keeps_the_link_and_other_keys(saved, monkeypatch):
    path, link = saved / "list.json", saved / "link.json"
    written = json.loads(path.read_text()) | {"owner": {"team": "serving"}}
    path.write_text(json.dumps(written))
    link.symlink_to(path)
    monkeypatch.setenv("TIR_KERNELS_RECORD", str(link))
    tk.linear(*torch.ones(2, 3, 16, dtype=torch.float16))
    after = json.loads(path.read_text())
    assert link.is_symlink() and after["owner"] == written["owner"]
    assert sorted(map(str, after["specs"])) == sorted(
        map(str, [*written["specs"], {"operator": "gemm", "dtype": "float16"}])
    )


def test_stale_modules_are_named_and_their_manifest_rebuilds_them(saved, monkeypatch):
    built, x = saved / "built", torch.ones(4, 16)
    (row,) = json.loads((built / "manifest.json").read_text())["modules"]
    (built / row["file"]).write_bytes(b"never loaded")
    monkeypatch.setenv("TIR_KERNELS_PATH", str(built))
    monkeypatch.setenv("TIR_KERNELS_JIT", "0")
    with pytest.raises(BuildError, match=f"{row['file']} is stale"):
        tk.linear(x, x)
    run("build", "--arch=cpu", "--list", built / "manifest.json", "--out", built)
    assert {kernel.spec for kernel in manifest.current_kernels(built)} == {GEMM}
    assert tk.linear(x, x).eq(16).all()


def test_tuning_record_is_chosen(saved):
    settings.tuned_file().parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(saved / "tuned.json", settings.tuned_file())
    records.forget()
    assert runtime.select(GEMM, SIZES, torch.device("cpu")).kernel.config == GemmConfig(8, 16, 256, staged=True)


@tunes_the_cpu
def test_batch_is_measured_and_the_journal_and_database_keep_their_rows(saved):
    work = saved / "work"
    before = {path: path.read_text() for path in [work / "journal.jsonl", *work.glob("database_*")]}
    (task,) = json.loads((work / "batch.json").read_text())["tasks"]
    with pytest.warns(UserWarning, match="another release emitted"):
        run("tune", "--measure", "--work", work)
    added = (work / "journal.jsonl").read_text().removeprefix(before[work / "journal.jsonl"])
    measured = [row["config"] for row in map(json.loads, added.splitlines()) if type(row.get("outcome")) is float]
    assert sorted(map(str, measured)) == sorted(map(str, task["configs"]))
    run("tune", "linear", "4x512", "1024x512", "--dtype=float32", "--work", work, "--trials=5")
    assert all(path.read_text().startswith(content) for path, content in before.items())
