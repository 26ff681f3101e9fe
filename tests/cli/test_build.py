import json

import pytest
import torch
import tvm_ffi
from typer.testing import CliRunner

import tir_kernels as tk
from tests.programs import python, without_tvm
from tir_kernels.cli import app, build
from tir_kernels.cli.tracing import traced_on_meta
from tir_kernels.compiler import listing, manifest
from tir_kernels.compiler.store import Store
from tir_kernels.kinds import kernels_for
from tir_kernels.runtime import Target
from tir_kernels.specs import CARDS, CPU, Attention, AttentionBackward, Gemm, Merge, QueryGradient

SMALL = '--spec={"operator": "merge", "dtype": "float16"}'


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["build", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """The kernels that some options ask for, without the time that building them takes."""
    monkeypatch.setattr(build, "build_all", lambda *_: {})

    def plan(*arguments):
        run("--out", tmp_path / "out", *arguments)
        return set(manifest.current_kernels(tmp_path / "out"))

    return plan


def test_list_of_an_earlier_release_still_builds_what_latent_attention_takes(planned):
    old = '--spec={"operator": "attention", "dtype": "float16", "head_dim": 1024, "value_dim": 512, "layout": "paged"}'
    now = Attention("float16", 576, 512, "paged", shared_values=True)
    assert set(kernels_for(now, CARDS["A100"], "sm_80")) <= planned(old)


@pytest.mark.parametrize("recorded_tokens", [1, 64])
@pytest.mark.parametrize("quantize", [lambda weight: weight, tk.quantize], ids=["dense", "quantized"])
def test_list_of_experts_at_one_size_builds_what_every_size_takes(planned, recorded_tokens, quantize):
    def dry_run(tokens, target):
        shapes = (tokens, 64), (8, 256, 64), (8, 64, 128), (tokens, 2)
        x, gate_up, down, weights = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes)
        return traced_on_meta(lambda: tk.moe(x, quantize(gate_up), quantize(down), weights.int(), weights), target)

    recorded = dry_run(recorded_tokens, Target(CPU, "cpu")).calls
    built = planned(*(f"--spec={json.dumps(listing.spec_to_json(spec))}" for spec, _ in recorded))
    for tokens in (1, 64, 4096):
        assert {kernel for kernel, _ in dry_run(tokens, Target(CARDS["A100"], "sm_80")).launches} <= built


def test_emits_here_and_links_where_there_is_no_tvm(tmp_path):
    out = tmp_path / "a b, $(touch ran)"
    run("--out", out, SMALL, "--emit-only", "--keep=tir", "--keep=ptx")
    store, kernels = Store(out), manifest.current_kernels(out)
    assert Merge("float16") in {kernel.spec for kernel in kernels}
    assert not list(out.glob("*.so"))
    assert "prim_func" in store.path(kernels[0], ".tir").read_text()
    assert ".target sm_80" in store.path(kernels[0], ".ptx").read_text()

    python("-m", "tir_kernels", "build", "--link-only", "--out", out, **without_tvm(tmp_path))
    with pytest.raises(TypeError, match="Expected"):  # the launcher itself answers
        tvm_ffi.load_module(store.path(kernels[0]))["main"](torch.zeros(1))

    times = [store.path(kernel).stat().st_mtime_ns for kernel in kernels]
    assert f"0 kernels built, {len(kernels)} already current" in run("--out", out, SMALL)
    assert times == [store.path(kernel).stat().st_mtime_ns for kernel in kernels]


def test_failed_kernel_is_named_and_spares_the_others(tmp_path):
    bad = '--spec={"operator": "attention", "dtype": "float16", "formula": "unheard_of"}'
    assert "formula=unheard_of" in run("--arch=cpu", "--out", tmp_path, "-j1", bad, SMALL, status=1)
    assert listing.read_specs(tmp_path / "manifest.json") == [Merge("float16")]
    assert all(Store(tmp_path).has(kernel) for kernel in manifest.current_kernels(tmp_path))


def test_default_is_the_common_kernels_of_every_card(planned):
    kernels = planned()
    assert {"gemm", "attention", "quantized_matmul"} <= {kernel.spec.operator for kernel in kernels}
    assert all(kernels >= set(kernels_for(Gemm("bfloat16"), card, "sm_80")) for card in CARDS.values())


def test_filters_and_card_narrow_it(planned):
    kernels = planned("--operator=attention", "--dtype=bfloat16", "--head-dim=128", "--card=a10")
    assert kernels == set(kernels_for(Attention("bfloat16", head_dim=128, value_dim=128), CARDS["A10"], "sm_80"))


def test_filters_apply_to_a_list(planned, tmp_path):
    for spec in (Gemm("float16"), Gemm("bfloat16"), Attention("float16")):
        listing.add_spec(tmp_path / "list", spec)
    kernels = planned("--list", tmp_path / "list", "--operator=gemm", "--dtype=float16", "--card=A100")
    assert kernels == set(kernels_for(Gemm("float16"), CARDS["A100"], "sm_80"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch=sm_70"], "--arch is 'sm_70'"),
        (["--card=T4"], "--card is 'T4'"),
        (["--card=T4:75:40"], "T4 has capability 75"),
        (["--operator=conv"], '--operator is "conv"'),
        (['--spec={"operator": "quantized_matmul", "dtype": "float32"}'], "must be one of float16, bfloat16"),
        (['--spec={"operator": "gemm", "dtype": "float32", "a_alignment": 2}'], "less than one float32"),
        (['--spec={"operator": "gemm", "dtype": "float16", "activation": "swish"}'], "must be one of relu"),
        (['--spec={"operator": "attention_backward", "dtype": "float16", "gradients": "mask"}'], "a floating dtype"),
        (["--operator=quantized_matmul", "--dtype=float32"], "no kernel matches"),
        (["--spec=gemm"], "--spec gemm"),
        (["--link-only"], "manifest.json"),
        (["--link-only", "--emit-only"], "drop --emit-only"),
    ],
)
def test_bad_option_is_named_and_writes_nothing(arguments, message, tmp_path):
    assert message in run("--out", tmp_path / "out", *arguments, status=1)
    assert not (tmp_path / "out").exists()


def test_manifest_of_a_later_release_is_left_alone(tmp_path):
    text = json.dumps({"version": 99})
    (tmp_path / "manifest.json").write_text(text)
    assert "upgrade tir-kernels" in run("--out", tmp_path, SMALL, status=1)
    assert (tmp_path / "manifest.json").read_text() == text


def test_list_from_training_on_the_cpu_gives_a_gpu_its_fused_backward(planned):
    rows = [{"operator": "attention_backward", "dtype": "float16", "gradients": side} for side in ("q", "kv")]
    specs = {kernel.spec for kernel in planned(*(f"--spec={json.dumps(row)}" for row in rows))}
    assert specs >= {AttentionBackward("float16"), QueryGradient("float16")}
