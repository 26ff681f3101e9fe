import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import tir_kernels as tk
from tir_kernels import kinds, runtime
from tir_kernels.cli import app
from tir_kernels.compiler import listing, manifest
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import modules, records, settings
from tir_kernels.specs import CARDS, CPU, Card, Gemm, GemmConfig, Kernel, QuantizedMatmul

CARD, SPEC, SIZES = Card("NVIDIA A100-SXM4-80GB", 80, 108), Gemm("float16"), (1, 700, 4096, 4096)
TUNED = Kernel(SPEC, GemmConfig(64, 256, 32, 1, 4), "sm_80")
# As the first release wrote it. This text must stay readable.
VERSION_1 = """{
  "version": 1,
  "records": [
    {"card": ["NVIDIA A100-SXM4-80GB", 80, 108], "arch": "sm_80", "spec": {"operator": "gemm", "dtype": "float16"},
     "bucket": [1, 768, 4096, 4096], "config": {"rows": 64, "cols": 256, "depth": 32, "warp_cols": 4}, "gain": 1.1}
  ]
}
"""


@pytest.fixture(autouse=True)
def shipped(cold, tmp_path, monkeypatch):
    cold.mkdir()
    monkeypatch.setattr(records, "SHIPPED", tmp_path)
    return tmp_path / "card.json"


def chosen(sizes=SIZES, card=CARD, spec=SPEC):
    return runtime.Target(card, "sm_80").choose(spec, sizes)


def add(path, kernel, sizes=SIZES, card=CARD):
    record = records.Record(card, kernel, records.bucket(sizes))
    records.update(path, [record], [record.to_json()])


def test_buckets_step_by_half_octaves():
    assert sorted(set(records.bucket(tuple(range(100))))) == [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
    assert records.bucket((4096, 4097, 14336)) == (4096, 6144, 16384)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_record_serves_its_card_spec_and_bucket_alone(encoding):
    settings.tuned_file().write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert chosen() == chosen((1, 513, 4000, 4096)) == TUNED
    others = chosen((1, 769, 4096, 4096)), chosen(card=CARDS["A10"]), chosen(spec=Gemm("bfloat16"))
    assert TUNED.config not in [kernel.config for kernel in others]


def test_users_record_comes_before_the_shipped_one(shipped):
    add(shipped, TUNED)
    assert chosen() == TUNED
    add(settings.tuned_file(), mine := replace(TUNED, config=GemmConfig(64, 64, 64, 2, 2)))
    assert chosen() == mine


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade tir-kernels"),
        ('"records"', '"rows"', "not a table of records"),
        ("1.1}", "1.1},", "not valid JSON"),
        ('"warp_cols"', '"lanes"', "no field 'lanes'"),
        ('"dtype"', '"sparse": true, "dtype"', "no field 'sparse'"),
        ('"depth": 32', '"depth": 256', "does not fit the shared memory"),
        ('"depth": 32', '"depth": "32"', "must be a whole number"),
        ('"depth": 32', '"depth": 32, "specialized": true', "for sm_80 is specialized"),
        ('"depth": 32', '"depth": 48', "outside the search space"),
        ('"depth": 32', '"depth": 32, "stages": 1', "outside the search space"),
        ('"depth": 32', '"depth": 32, "cluster": 2', "outside the search space"),
        ("768", "700", "not a bucket"),
        (", 80, 108]", "]", "a record has a card"),
    ],
)
def test_record_that_no_longer_applies_is_skipped_with_a_warning(old, new, message):
    settings.tuned_file().write_text(VERSION_1.replace(old, new))
    with pytest.warns(UserWarning, match=message):
        assert chosen() == kinds.choose(SPEC, SIZES, CARD, "sm_80")


def test_record_that_cannot_be_built_leaves_the_call_working(monkeypatch):
    def obtain(kernel, *rest, obtain=modules.obtain):
        if kernel.config == config:
            raise BuildError("cannot emit it")
        return obtain(kernel, *rest)

    monkeypatch.setattr(modules, "obtain", obtain)
    x, config = torch.ones(3, 16, dtype=torch.float16), GemmConfig(4, 64, 128, staged=True)
    add(settings.tuned_file(), Kernel(SPEC, config, "cpu"), (1, 3, 3, 16), CPU)
    with pytest.warns(UserWarning, match="record 1 of .* is skipped: cannot emit"):
        assert tk.linear(x, x).eq(16).all()


def test_update_replaces_one_key_and_keeps_rows_it_does_not_understand():
    path = settings.tuned_file()
    path.write_text(VERSION_1.replace("1.1}", '1.1}, {"future": 1}'))
    add(path, replace(TUNED, config=GemmConfig(64, 64, 64)))
    rows = json.loads(path.read_text())["records"]
    assert [row.get("config") for row in rows] == [{"rows": 64, "cols": 64, "depth": 64}, None]


def test_first_call_builds_the_recorded_kernels_of_every_size_and_detour():
    add(settings.tuned_file(), TUNED)
    target, spec = runtime.Target(CARD, "sm_80"), QuantizedMatmul("float16")
    assert TUNED in target.relatives(target.choose(spec, (1, 1, 64, 64)), spec)


def test_info_names_the_record():
    add(settings.tuned_file(), TUNED)
    card = "--card=NVIDIA A100-SXM4-80GB:80:108"
    tuned, plain = (CliRunner().invoke(app, ["info", "linear", f"{m}x4096", "4096x4096", card]) for m in (700, 800))
    assert str(TUNED) in tuned.output and f"chosen by record 1 of {settings.tuned_file()}" in tuned.output
    assert "chosen by the heuristic" in plain.output


@pytest.mark.parametrize("cards", [[], ["--card=A100"]])
def test_build_includes_recorded_kernels(cards, tmp_path, monkeypatch):
    add(settings.tuned_file(), TUNED)
    monkeypatch.setattr("tir_kernels.cli.build.build_all", lambda plan, kernels, jobs: {})
    spec = json.dumps(listing.spec_to_json(SPEC))
    CliRunner().invoke(app, ["build", "--out", str(tmp_path / "out"), "--spec", spec, *cards], catch_exceptions=False)
    assert TUNED in manifest.current_kernels(tmp_path / "out")


def test_program_lists_one_call_for_each_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("TIR_KERNELS_RECORD", str(tmp_path / "list"))
    for rows in (13, 14, 16, 17):
        tk.linear(torch.ones(rows, 16).half(), torch.ones(8, 16).half())
    assert listing.read_calls(tmp_path / "list") == [(SPEC, (1, 13, 8, 16)), (SPEC, (1, 17, 8, 16))]
