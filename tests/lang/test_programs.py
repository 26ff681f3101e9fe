"""A user's kernel through the cache and the commands."""

import json
import pickle
import types

import pytest
import torch
from typer.testing import CliRunner

from tests.programs import ROOT, python, without_tvm
from tir_kernels import lang
from tir_kernels.cli import app
from tir_kernels.lang import source

EXAMPLE = ROOT / "examples" / "own_kernel.py"
FILL = """
from tir_kernels import lang
VALUE = {value}
def helper():
    return VALUE {change}
@lang.kernel("x[M] -> y[M]", lang.row_tiling())
def fill(config, x, y):
    with lang.grid(lang.count(x.shape[0], config.rows)) as m:
        y.store((m * config.rows,), (config.rows,), lambda i: x[m * config.rows + i] + helper())
"""


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def defined(value=1.0, change=""):
    """As a notebook's cell does: with no file, and under a name that may be taken."""
    module = types.ModuleType("cell")
    exec(FILL.format(value=value, change=change), vars(module))
    return module.fill


def test_editing_a_kernel_or_what_it_uses_builds_it_again_and_nothing_else_does(cold):
    versions = [defined(), defined(value=2.0), defined(change="* 5"), defined()]
    assert [fill(torch.zeros(3)).tolist() for fill in versions] == [[1] * 3, [2] * 3, [5] * 3, [1] * 3]
    assert len(list(cold.glob("*/fill-*.so"))) == 3


def test_info_counts_an_edited_kernels_module_as_stale(cold, tmp_path):
    file = tmp_path / "fill.py"
    defined(value=1.0)(torch.zeros(3))
    for value, stale in ((1.0, 0), (2.0, 1)):
        file.write_text(FILL.format(value=value, change=""))
        assert f"1 modules, {stale} of them stale" in run("info", "--import", file)


def test_digest_covers_closures_defaults_classes_and_other_modules():
    def digests(value):
        helpers = types.ModuleType("helpers")
        helpers.gain = value

        class Gate:
            gain = value

        gate = Gate()
        uses = lambda: value, lambda x=value: x, lambda: helpers.gain, lambda: Gate.gain, lambda: gate
        return [source.digest(function) for function in uses]

    assert digests(1) == digests(1) and all(a != b for a, b in zip(digests(1), digests(2), strict=True))


def test_spec_comes_back_from_a_pickle_as_itself():
    spec = defined().declaration.kind.spec_type("float16")
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_recorded_program_is_built_ahead_and_runs_without_tvm(cold, tmp_path):
    listed, built = tmp_path / "list.json", tmp_path / "built"
    listed.write_text('{"version": 1, "specs": [{"operator": "gated_gemm", "dtype": "bfloat16"}]}')
    assert "--import" in run("build", "--spec", '{"operator": "unheard_of", "dtype": "float16"}', status=1)
    run("build", "--import", EXAMPLE, "--list", listed, "--arch=cpu", "--out", built, "-j1")
    variables = {"TIR_KERNELS_PATH": built, "TIR_KERNELS_JIT": 0, "TIR_KERNELS_RECORD": tmp_path / "recorded.json"}
    assert "The largest error" in python(EXAMPLE, CUDA_VISIBLE_DEVICES="", **variables, **without_tvm(tmp_path))
    assert json.loads((tmp_path / "recorded.json").read_text())["specs"] == json.loads(listed.read_text())["specs"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command tunes the GPU where there is one")
def test_tuning_checks_and_times_candidates(cold, tmp_path):
    call = "gated_gemm", "4x256", "512x256", "512x256"
    run("tune", "--import", EXAMPLE, *call, "--trials=3", "--work", tmp_path, "-j1")
    rows = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    assert [type(row["outcome"]) for row in rows if "outcome" in row] == [float] * 3
    assert "gated_gemm(dtype=float16) as GemmConfig" in run("info", "--import", EXAMPLE, *call, "--card=H100")


def test_file_that_fails_to_import_is_named(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module")
    assert "broken.py" in run("build", "--import", tmp_path / "broken.py", "--out", tmp_path / "out", status=1)


def test_lang_lists_what_it_has():
    assert all(hasattr(lang, name) for name in lang.__all__) and not hasattr(lang, "blocks")
