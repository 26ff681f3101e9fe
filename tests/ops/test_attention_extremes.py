"""Values, sinks, offsets and freed pages at the ends of what a tensor can hold."""

import itertools
from functools import partial

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, framed, integers, qkv, randn
from tests.ops.marks import native
from tests.ops.tolerance import assert_attention, assert_near, assert_same
from tir_kernels.bench import reference

LEAST, MOST = -(2**31), 2**31 - 1


@pytest.mark.parametrize("L", [1, 3, 70])
@pytest.mark.parametrize("page_size", [None, 16, 32])
def test_what_has_left_the_window_may_hold_anything(device, L, page_size):
    lengths, window = [280, 273, 303, 320], 127
    q, k, v = qkv(device, L, 320, B=4, H=4, Hkv=2, grad=False)
    expected = reference.kvcache_attention(
        *(x.double() for x in (q, k, v)), integers("cpu", lengths), window=(window, 0)
    )
    freed = [length - L - window for length in lengths]
    if page_size is None:
        table = None
        for b, count in enumerate(freed):
            k[b, :, :count] = v[b, :, :count] = torch.nan
    else:
        k, v = (x.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1) for x in (k, v))
        table = torch.arange(len(k), dtype=torch.int32, device=device).view(4, -1)
        k, v = (torch.cat([x, torch.full_like(x[:1], torch.nan)]) for x in (k, v))
        for b, count in enumerate(freed):
            table[b, : count // page_size] = len(k) - 1
    out = tk.kvcache_attention(q, k, v, integers(device, lengths), block_table=table, window=(window, 0))
    assert_near(out, expected[0])


@pytest.mark.parametrize(("L", "S"), [(70, 600), (1, 1100)])
@pytest.mark.parametrize("size", [1e35, 1e-35])
@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=pytest.mark.exhaustive)])
def test_values_near_the_ends_of_the_range_with_the_largest_scores_late(device, L, S, size, dtype):
    """The late scores are higher by just less than what makes the softmax move its peak."""
    q, k = torch.ones(1, 2, L, 64, dtype=dtype, device=device), torch.zeros(1, 2, S, 64, dtype=dtype, device=device)
    k[:, :, 140:] = 0.68
    v = (size * (1 + torch.rand(1, 2, S, 64))).to(device, dtype)
    exact, plain = (reference.attention(*(x.to(each) for x in (q, k, v)))[0] for each in (torch.float64, dtype))
    assert_near(tk.attention(q, k, v), exact, plain)


@native
@pytest.mark.parametrize("scale", [None, 0.3, 1e-20])
@pytest.mark.parametrize("sink", [3e38, -3e38, 12345678.0, -torch.inf])
def test_sinks_of_any_size(device, sink, scale):
    """The first queries see no key, so their LSE is the sink."""
    sinks = torch.tensor([sink, 0.5], device=device, requires_grad=True)
    q, k, v = qkv(device, 70, 40, dtype=F32)
    assert_attention(q, k, v, sinks=sinks, scale=scale, causal="bottom_right")


@pytest.mark.parametrize("side", ["queries", "keys"])
def test_offsets_at_the_ends_of_int32_touch_nothing_outside(device, side):
    """The simulator names an access out of bounds, and on the CPU one would bring in the frame's NaN."""
    q, k, v = (framed(randn(device, 60, 2, 64, grad=True)) for _ in range(3))
    good = integers(device, [0, 30, 60, 60])
    first = tk.varlen_attention(q, k, v, good, good, 30, 30)[:30]
    for middle, last in itertools.product([LEAST, LEAST + 29, -1, MOST], [LEAST, MOST]):
        bad = integers(device, [0, 30, middle, last])
        out = tk.varlen_attention(q, k, v, *((bad, good) if side == "queries" else (good, bad)), 30, 30)
        gradients = torch.autograd.grad(out.float().sum(), (q, k, v))
        assert out.isfinite().all()
        if side == "keys" or middle == MOST:  # else a later sequence may cover the first one's queries
            assert all(gradient.isfinite().all() for gradient in gradients)
            assert_same(out[:30], first)


@pytest.mark.parametrize("L", [1, 70])
def test_lengths_and_pages_at_the_ends_of_int32_are_clamped(device, L):
    q, k, v = qkv(device, L, 320, B=2, H=4, Hkv=2, dtype=F16, grad=False)
    decode = partial(tk.kvcache_attention, q, framed(k), framed(v), window=(500, 0))
    assert_same(decode(integers(device, [LEAST, MOST])), decode(integers(device, [0, 320])))
    extreme, clamped = (integers(device, [pages, pages]) for pages in ([LEAST, MOST], [0, 1]))
    assert_same(
        decode(integers(device, [LEAST + 1, MOST]), block_table=extreme),
        decode(integers(device, [0, 640]), block_table=clamped),
    )
