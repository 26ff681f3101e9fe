"""`scaled_dot_product_attention` against PyTorch's math back end."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tir_kernels as tk
from tests.ops.inputs import qkv, randn
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches

L, S, D = 37, 75, 64


def math_sdpa(*inputs, **options):
    """In the inputs' dtype: left alone, this back end widens them to float32."""
    previous = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*inputs, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(previous)


def assert_sdpa(*inputs, **options):
    return assert_matches(tk.scaled_dot_product_attention, math_sdpa, *inputs, **options)


def leading(device, *shapes):
    return [randn(device, *shape, length, D, grad=True) for shape, length in zip(shapes, (L, S, S), strict=True)]


@pytest.mark.parametrize(("queries", "keys"), [(37, 75), (75, 37)])
def test_causal_is_from_the_top_left(device, queries, keys):
    assert_sdpa(*qkv(device, queries, keys), is_causal=True)


def test_mask_beside_is_causal_is_refused_as_the_math_back_end_refuses_it():
    inputs = *qkv("cpu"), randn("cpu", 70, 139)
    with pytest.raises(RuntimeError, match="attn_mask should not be set"):
        math_sdpa(*inputs, is_causal=True)
    with pytest.raises(ValueError, match=r"attn_mask.*is_causal"):
        tk.scaled_dot_product_attention(*inputs, is_causal=True)


@native
def test_arguments_by_position(device):
    assert_sdpa(*qkv(device), randn(device, 70, 139, grad=True), 0.0, False)


@native
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3), (2, 2, 1, 3), (0, 2, 3)], ids=str)
def test_any_leading_dimensions(device, shape):
    assert_sdpa(*leading(device, shape, shape, shape))


@native
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3), (1, 3), (1, 3)),
        ((2, 3), (2, 1), (2, 1)),
        ((1, 1), (2, 3), (2, 3)),
        ((2, 3), (), (3,)),
        ((3,), (1, 3), (2, 1)),
        ((2, 1, 3), (1, 2, 3), (2, 2, 1)),
    ],
    ids=str,
)
def test_broadcasting(device, shapes):
    assert_sdpa(*leading(device, *shapes))


@native
@pytest.mark.parametrize("shape", [(L, S), (2, 1, 1, 1, S), (3, 1, L, S), (2, 1, 2, L, S)], ids=str)
def test_mask_broadcast_over_five_dimensions(device, shape):
    inputs = leading(device, *[(2, 3, 2)] * 3)
    assert_sdpa(*inputs, attn_mask=randn(device, *shape, grad=True))
    assert_sdpa(*inputs, attn_mask=randn(device, *shape) > 0)


@native
@pytest.mark.parametrize(
    "shapes",
    [((2, 6), (2, 2), (2, 2)), ((6,), (3,), (3,)), ((2, 6), (1, 2), (1, 2)), ((1, 6), (1, 2), (1, 3))],
    ids=str,
)
def test_enable_gqa(device, shapes):
    assert_sdpa(*leading(device, *shapes), attn_mask=randn(device, 6, L, S, grad=True), enable_gqa=True)


@native
@pytest.mark.parametrize("scale", [0.0, -0.2, 0.5])
def test_scale(device, scale):
    assert_sdpa(*qkv(device), scale=scale, is_causal=True)


@native
def test_value_dimension_of_its_own(device):
    assert_sdpa(*qkv(device, D=40, Dv=63))
