"""Masks of every dtype, broadcast and alignment, and their gradients."""

from itertools import product

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import F32, framed, qkv, randn, shifted, transposed
from tests.ops.marks import native
from tests.ops.tolerance import assert_attention, assert_near

B, H, L, S = 2, 3, 37, 75
BROADCASTS = [*product((1, B), (1, H), (1, L), (1, S)), (H, L, S), (L, S), (S,)]
# With fewer, plain PyTorch's largest error is luck. Those gradients have a test of their own, with exact values.
GRADIENT_ELEMENTS = 16


def name(shape):
    return "x".join(map(str, shape))


def bool_mask(device, *shape):
    return (torch.rand(shape) < 0.7).to(device)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(1, 2, 70, 139), (2, 1, 1, 139), (70, 1)], ids=name)
def test_additive_mask_and_its_gradient(device, shape):
    assert_attention(*qkv(device, B=2, Hkv=1), mask=randn(device, *shape, grad=True))


@pytest.mark.sanitize
def test_bool_mask_with_causality(device):
    assert_attention(*qkv(device), mask=bool_mask(device, 2, 70, 139), causal="bottom_right")


@native
@pytest.mark.parametrize("shape", BROADCASTS, ids=name)
def test_additive_mask_of_every_broadcast(device, shape):
    mask = randn(device, *shape)
    assert_attention(*qkv(device, L, S, B=B, H=H), mask=mask.requires_grad_(mask.numel() >= GRADIENT_ELEMENTS))


@native
@pytest.mark.parametrize("shape", [(), (1, 1), (B, 1, 1, 1), (H, 1, 1), (B, H, 1, 1)], ids=name)
def test_gradient_of_a_mask_that_only_shifts_rows(device, shape):
    """A row's LSE moves as much as the shift, so the gradient counts the rows that each element covers."""
    mask = randn(device, *shape, grad=True)
    _, lse = tk.attention(*qkv(device, L, S, B=B, H=H), mask=mask, return_lse=True)
    (gradient,) = torch.autograd.grad(lse.sum(), mask)
    assert_near(gradient, torch.full_like(mask, B * H * L / mask.numel(), dtype=torch.float64))


@native
@pytest.mark.parametrize("shape", BROADCASTS, ids=name)
def test_bool_mask_of_every_broadcast(device, shape):
    assert_attention(*qkv(device, L, S, B=B, H=H), mask=bool_mask(device, *shape))


@native
def test_float32_mask_with_float16_queries(device):
    assert_attention(*qkv(device), mask=randn(device, 2, 70, 139, dtype=F32, grad=True))


@native
def test_float32_mask_is_not_rounded_to_float16(device):
    """1e5 would round to infinity."""
    q, k, v = qkv(device, grad=False)
    mask = torch.zeros(70, 139, device=device)
    mask[:, ::2] = 1e5
    output = tk.attention(torch.zeros_like(q), k, v, mask=mask)
    assert_near(output, v.double()[:, :, ::2].mean(2, keepdim=True).expand_as(q))


@pytest.mark.parametrize(
    "stored",
    [framed, transposed, lambda x: shifted(x, 1), lambda x: x[:1].expand_as(x)],
    ids=["framed", "transposed", "shifted", "expanded"],
)
def test_mask_in_any_layout(device, stored):
    assert_attention(*qkv(device, 37, 72, H=1), mask=stored(randn(device, 37, 72, grad=True)))


@native
@pytest.mark.parametrize("offset", [0, 1, 2, 4, 8])
@pytest.mark.parametrize("keys", [128, 130, 132, 139])
def test_mask_of_every_alignment(device, offset, keys):
    inputs = qkv(device, 70, keys)
    assert_attention(*inputs, mask=shifted(randn(device, 70, keys, grad=True), offset))
    assert_attention(*inputs, mask=bool_mask(device, offset + 70 * keys)[offset:].view(70, keys))


def test_gradient_is_zero_where_causality_skips_the_mask(device):
    *_, gradient = assert_attention(
        *qkv(device, 70, 203, H=1), mask=randn(device, 70, 203, grad=True), causal="top_left"
    )
    assert not gradient.triu(1).any()


@native
@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_mask_is_not_scaled(device, scale):
    inputs, visible = qkv(device), bool_mask(device, 70, 139)
    assert_attention(*inputs, mask=visible, scale=scale)
    assert_attention(
        *inputs, mask=randn(device, 70, 139).masked_fill(~visible, -torch.inf).requires_grad_(), scale=scale
    )
