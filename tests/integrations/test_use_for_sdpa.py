import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import tir_kernels as tk
from tests.ops.inputs import F32, qkv
from tests.ops.marks import native
from tests.ops.tolerance import assert_same
from tir_kernels.bench.accuracy import evaluate

pytestmark = native


def ours_runs(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    names = {event.name for event in profile.events()}
    assert ("tir_kernels::attention" in names) != any("aten::_scaled_dot" in x or "_native_" in x for x in names)
    return "tir_kernels::attention" in names


def by_name(*inputs, **options):
    return F.scaled_dot_product_attention(*inputs, **options)


@pytest.mark.parametrize("function", [by_name, imported_earlier])
def test_only_inside_the_block(device, function):
    inputs, options = qkv(device, Hkv=1), {"is_causal": True, "scale": 0.2, "enable_gqa": True}
    expected = evaluate(tk.scaled_dot_product_attention, inputs, options)
    assert not ours_runs(lambda: function(*inputs, **options))
    with tk.use_for_sdpa():
        assert ours_runs(lambda: function(*inputs, **options))
        assert ours_runs(torch.inference_mode()(lambda: function(*inputs, **options)))
        assert_same(evaluate(function, inputs, options), expected)
    assert not ours_runs(lambda: function(*inputs, **options))


def test_blocks_nest_and_an_error_ends_them(device):
    inputs = qkv(device)
    with pytest.raises(TypeError, match="float64"), tk.use_for_sdpa():
        with tk.use_for_sdpa():
            kept = F.scaled_dot_product_attention
        assert ours_runs(lambda: by_name(*inputs))
        by_name(*(x.double() for x in inputs))
    assert F.scaled_dot_product_attention is imported_earlier and torch.backends.mha.get_fastpath_enabled()
    assert not ours_runs(lambda: kept(*inputs))


@torch.no_grad()
def test_pytorchs_transformer_layer(device):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 64, batch_first=True, device=device).eval()
    x, padding = torch.randn(2, 9, 128, device=device), torch.arange(18, device=device).view(2, 9) > 14
    expected = layer(x, src_key_padding_mask=padding)
    with tk.use_for_sdpa():
        assert ours_runs(lambda: layer(x))
        torch.testing.assert_close(layer(x, src_key_padding_mask=padding), expected)


def test_checkpoint_recomputes_with_the_same_kernels(device):
    inputs = qkv(device, dtype=F32)
    with tk.use_for_sdpa():
        assert_same(
            evaluate(lambda *x: checkpoint(by_name, *x, use_reentrant=False), inputs, {}), evaluate(by_name, inputs, {})
        )


def test_compiled_function_follows_the_block(device):
    compiled, inputs = torch.compile(by_name, fullgraph=True, backend="aot_eager"), qkv(device, grad=False)
    compiled(*inputs)
    with tk.use_for_sdpa():
        compiled(*inputs)
        assert ours_runs(lambda: compiled(*inputs))
    assert not ours_runs(lambda: compiled(*inputs))
    torch.compiler.reset()
