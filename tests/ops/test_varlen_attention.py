from itertools import accumulate

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, framed, integers, randn
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_matches, assert_near
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate


def packed(device, queries, keys, H=2, Hkv=1, D=64, dtype=F16):
    return [randn(device, *shape, D, dtype=dtype, grad=True) for shape in ((queries, H), (keys, Hkv), (keys, Hkv))]


def assert_varlen(inputs, query_lengths, key_lengths, slack=0, **options):
    def ours(*arguments, **options):
        bounds = max(query_lengths) + slack, max(key_lengths) + slack
        return tk.varlen_attention(*arguments, *bounds, return_lse=True, **options)

    offsets = (integers(inputs[0].device, [0, *accumulate(lengths)]) for lengths in (query_lengths, key_lengths))
    return assert_matches(ours, reference.varlen_attention, *inputs, *offsets, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("causal", [None, "top_left", "bottom_right"])
def test_ragged_sequences(device, causal):
    assert_varlen(packed(device, 171, 149), [1, 133, 37], [70, 9, 70], causal=causal)


def test_sequences_with_no_queries_or_no_keys(device):
    output, lse, _, dk, dv = assert_varlen(packed(device, 50, 60), [20, 0, 0, 30], [0, 25, 0, 35])
    assert not output[:20].any() and lse[:, :20].isneginf().all()
    assert not dk[:25].any() and not dv[:25].any()


def test_tokens_after_the_last_sequence(device):
    inputs = packed(device, 256, 256, H=1)
    for x in inputs:
        x.detach()[200:] = torch.nan
    output, _, *gradients = assert_varlen(inputs, [90, 110], [90, 110])
    assert not any(x[200:].any() for x in (output, *gradients))


@native
@pytest.mark.parametrize("causal", [None, "bottom_right"])
def test_window_follows_each_sequences_own_diagonal(device, causal):
    assert_varlen(packed(device, 343, 411), [203, 140], [141, 270], causal=causal, window=(40, 7), scale=0.2)


@native
def test_softcap_and_sinks(device):
    sinks = randn(device, 8, grad=True)
    assert_varlen(packed(device, 107, 145, H=8, Hkv=2), [37, 70], [75, 70], softcap=2.0, sinks=sinks)


@native
@pytest.mark.parametrize(("dtype", "D"), [(BF16, 100), (F16, 264)])
def test_other_dtypes_and_head_dimensions(device, dtype, D):
    assert_varlen(packed(device, 107, 145, D=D, dtype=dtype), [37, 70], [75, 70], causal="bottom_right")


@native
def test_short_queries_with_long_keys(device):
    assert_varlen(packed(device, 6, 2600, H=8, Hkv=2), [1, 4, 1], [1500, 1097, 3], causal="bottom_right")


@native
def test_strided_tokens_and_a_generous_longest_length(device):
    assert_varlen([framed(x) for x in packed(device, 107, 145)], [37, 70], [75, 70], slack=500)


@native
@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 9), (9, 0)])
def test_empty_tensors(device, queries, keys):
    output, _, *gradients = assert_varlen(packed(device, queries, keys), [queries], [keys])
    assert not any(x.any() for x in (output, *gradients))


@gpu_only
def test_more_sequences_than_a_grid_axis_holds(device):
    def ours(*inputs):
        offsets = torch.arange(0, 4 * 65537 + 1, 4, dtype=torch.int32, device=device)
        return tk.varlen_attention(*inputs, offsets, offsets, 4, 4)

    def as_a_batch(*inputs):
        output, _ = reference.attention(*(x.unflatten(0, (-1, 4)).transpose(1, 2) for x in inputs))
        return output.transpose(1, 2).flatten(0, 1)

    assert_matches(ours, as_a_batch, *packed(device, 4 * 65537, 4 * 65537, H=1))


@pytest.mark.sanitize
@pytest.mark.parametrize("side", [0, 1], ids=["queries", "keys"])
@pytest.mark.parametrize("bad", [(0, 20, 40, 2**31 - 1), (0, 20, 10**6, 60), (0, 20, 2**31 - 1, 2**31 - 1)], ids=str)
def test_offsets_past_the_end_stay_in_bounds(device, side, bad):
    """The simulator and compute-sanitizer see a stray access itself. Everywhere, the sound sequence stays right."""
    inputs, offsets = packed(device, 60, 60, H=1), [integers(device, [0, 20, 40, 60])] * 2
    offsets[side] = integers(device, bad)
    output, *_ = evaluate(tk.varlen_attention, [*inputs, *offsets, 20, 20], {}).values()
    first = [x[:20].transpose(0, 1) for x in inputs]
    exact, plain = (reference.attention(*(x.to(dtype) for x in first))[0] for dtype in (torch.float64, F16))
    assert_near(output[:20].transpose(0, 1), exact, plain)


@pytest.mark.sanitize
@pytest.mark.parametrize("bad", [(-30, 20, 60), (0, 50, 10), (-(2**31), 2**31 - 1, -1)], ids=str)
def test_negative_or_unsorted_offsets_stay_in_bounds(device, bad):
    """A read outside the keys would find NaN."""
    inputs, good, bad = (
        [framed(x) for x in packed(device, 60, 60, H=1)],
        integers(device, [0, 30, 60]),
        integers(device, bad),
    )
    evaluate(tk.varlen_attention, [*inputs, bad, good, 60, 60], {})
    output, *_ = evaluate(tk.varlen_attention, [*inputs, good, bad, 60, 60], {}).values()
    assert output.isfinite().all()


@native
def test_sinks_are_the_lse_where_no_sequence_has_a_key(device):
    query, key = (torch.ones(tokens, 2, 64, dtype=torch.float16, device=device) for tokens in (5, 1))
    offsets = torch.tensor([[0, 2, 4], [0, 0, 0]], dtype=torch.int32, device=device)
    sinks = torch.tensor([1.0, 2.0], device=device)
    out, lse = tk.varlen_attention(query, key, key, *offsets, 2, 0, sinks=sinks, return_lse=True)
    assert not out.any() and lse.tolist() == [[sink] * 4 + [-torch.inf] for sink in (1.0, 2.0)]
