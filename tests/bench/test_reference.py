"""The references against PyTorch's own attention, or against values worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tir_kernels.bench import reference


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return [torch.randn(2, heads, length, 8).double().requires_grad_() for heads, length in ((4, 5), (2, 32), (2, 32))]


def test_attention_agrees_with_pytorch(qkv):
    mask = torch.randn(5, 32).double()
    expected = F.scaled_dot_product_attention(*qkv, attn_mask=mask, scale=0.3, enable_gqa=True)
    assert_close(reference.attention(*qkv, mask=mask, scale=0.3)[0], expected)
    expected = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
    assert_close(reference.attention(*qkv, causal="top_left")[0], expected)


@pytest.mark.parametrize(
    ("causal", "window", "rows"),
    [
        ("top_left", None, ["1000", "1100"]),
        ("bottom_right", None, ["1110", "1111"]),
        ("bottom_right", (1, None), ["0110", "0011"]),
        (None, (0, 1), ["1100", "0110"]),
    ],
)
def test_band(causal, window, rows):
    assert reference.band(2, 4, causal, window, "cpu").tolist() == [[bit == "1" for bit in row] for row in rows]


def test_softcap_comes_before_the_mask_and_a_sink_joins_the_denominator():
    one = torch.ones(1, 1, 1, 1).double()
    output, lse = reference.attention(3 * one, one, one, softcap=2.0, mask=one, sinks=torch.zeros(1))
    weight = math.exp(2 * math.tanh(3 / 2) + 1)
    assert (output.item(), lse.item()) == pytest.approx((weight / (weight + 1), math.log(weight + 1)))


def test_row_with_no_key_gives_zeros(qkv):
    output, lse = reference.attention(*qkv, mask=torch.full((5, 32), -math.inf))
    gradients = torch.autograd.grad((output, lse), qkv, (torch.ones_like(output), torch.ones_like(lse)))
    assert lse.isneginf().all()
    assert not any(x.any() for x in (output, *gradients))


def test_merged_parts_are_the_whole(qkv):
    q, k, v = qkv
    parts = [reference.attention(q, k[:, :, keys], v[:, :, keys]) for keys in (slice(9), slice(9, None))]
    assert_close(reference.merge_attention(*zip(*parts, strict=True)), reference.attention(*qkv))


def test_packed_and_paged_layouts_are_the_dense_one(qkv):
    q, k, v = qkv
    expected = reference.attention(*qkv, causal="bottom_right")
    pages = [x.unflatten(2, (2, 16)).transpose(1, 2).flatten(0, 1).flip(0) for x in (k, v)]
    table = torch.tensor([[3, 2], [1, 0]])
    assert_close(reference.kvcache_attention(q, *pages, torch.tensor([32, 32]), block_table=table), expected)
    packed, offsets = [x.transpose(1, 2).flatten(0, 1) for x in qkv], torch.arange(3)
    output, _ = reference.varlen_attention(*packed, 5 * offsets, 32 * offsets, causal="bottom_right")
    assert_close(output, expected[0].transpose(1, 2).flatten(0, 1))


def test_dequantize_with_a_short_last_group():
    codes, scales = torch.tensor([[0, 15, 9]], dtype=torch.uint8), torch.tensor([[0.5, 2.0]])
    assert reference.dequantize(codes, scales, None, bits=4, group_size=2).tolist() == [[-4, 3.5, 2]]
    assert reference.dequantize(codes, scales, torch.tensor([[1, 12]]), bits=4, group_size=2).tolist() == [
        [-0.5, 7, -6]
    ]
