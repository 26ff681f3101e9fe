"""Inputs that have broken other attention kernels."""

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, far_apart, need_memory, qkv, randn, shifted, transposed
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_attention, assert_matches, assert_near
from tir_kernels.bench import reference


@pytest.mark.parametrize("additive", [False, True])
def test_fully_masked_rows(device, additive):
    rows = [0, 33, 69]
    mask = torch.ones(70, 70, dtype=torch.bool, device=device)
    mask[rows] = False
    results = assert_attention(*qkv(device, 70, 70, B=2), mask=mask.to(F16).log() if additive else mask)
    output, lse, dq, *_ = results
    assert not output[:, :, rows].any() and not dq[:, :, rows].any() and lse[:, :, rows].isneginf().all()


def test_masked_first_and_last_key_tiles(device):
    mask = torch.zeros(300, dtype=torch.bool, device=device)
    mask[140:150] = True
    *_, dk, dv = assert_attention(*qkv(device, 37, 300, H=1), mask=mask)
    assert not dk[:, :, ~mask].any() and not dv[:, :, ~mask].any()


@native
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_finfo_min_over_the_first_key_tiles(device, dtype):
    mask = torch.zeros(300, 300, dtype=dtype, device=device)
    mask[:, :256] = torch.finfo(dtype).min
    *_, dk, dv = assert_attention(*qkv(device, 300, 300, dtype=dtype), mask=mask)
    assert not dk[:, :, :256].any() and not dv[:, :, :256].any()


def test_finfo_min_over_a_whole_row(device):
    q, k, v = qkv(device, 4, 4, 8, H=1, dtype=F32)
    mask = torch.zeros(4, 4, device=device)
    mask[0] = torch.finfo(F32).min
    row = tk.scaled_dot_product_attention(q, k, v, mask)[0, 0, 0]
    row.sum().backward()
    assert_near(row, v.double()[0, 0].mean(0))
    assert_near(v.grad, torch.full_like(v, 0.25, dtype=torch.float64))
    assert q.grad.isfinite().all() and k.grad.isfinite().all()


@native
@pytest.mark.parametrize(("L", "S"), [(70, 139), (2, 1500)])
def test_finfo_min_over_a_whole_row_of_many_tiles(device, L, S):
    """Split keys too: parts whose LSEs all round to finfo.min must still be weighted by their sizes."""
    mask = torch.zeros(L, S, dtype=BF16, device=device)
    mask[0] = torch.finfo(BF16).min
    inputs = qkv(device, L, S, dtype=BF16)
    assert_matches(tk.attention, lambda *x, mask: reference.attention(*x, mask=mask)[0], *inputs, mask=mask)


@pytest.mark.parametrize(("query", "key"), [(64, -128), (64, 128), (30000, 30000), (30000, -30000)])
def test_extreme_logits(device, query, key):
    q, k, v = qkv(device, 1, 70, 128, H=1, dtype=BF16)
    q, k = (torch.full_like(x, value).requires_grad_() for x, value in ((q, query), (k, key)))
    output = tk.attention(q, k, v)
    output.sum().backward()
    assert_near(output, v.double().mean(2, keepdim=True))
    assert_near(v.grad, torch.full_like(v, 1 / 70, dtype=torch.float64))
    assert q.grad.isfinite().all() and k.grad.isfinite().all()


@pytest.mark.parametrize("key", range(264, 272))
def test_late_peak_of_one_row_in_one_column(device, key):
    """A warp rescales only if one of its threads sees the need. This weight would overflow float16."""
    q, k, v = qkv(device, 40, 400, H=1, grad=False)
    q[..., 0], k[..., 0] = 0, 0
    q[..., key % 8 * 5, 0], k[..., key, 0] = 16, 16
    assert_matches(tk.attention, lambda *x: reference.attention(*x)[0], q, k, v)


def test_bottom_right_causal_with_more_queries_than_keys(device):
    q, k, v = qkv(device, 200, 70, H=1)
    output, _, dq, *_ = assert_attention(q, k, v, causal="bottom_right")
    assert not output[:, :, :130].any() and not dq[:, :, :130].any()
    assert torch.equal(output[:, :, 130], v[:, :, 0])


@gpu_only
def test_mask_offsets_past_2_to_the_32(device):
    need_memory(device, 16)
    q, k, v = qkv(device, 66560, 66560, H=1, dtype=BF16)
    mask = torch.zeros(66560, 66560, dtype=torch.bool, device=device)
    mask.diagonal().fill_(True)
    output, upstream = tk.attention(q, k, v, mask=mask), torch.randn_like(v)
    output.backward(upstream)
    assert torch.equal(output, v) and torch.equal(v.grad, upstream)


def test_mask_rows_that_lie_past_2_to_the_32(device):
    assert_attention(*qkv(device, 70, 80, H=1), mask=far_apart(randn(device, 70, 80) > 0, 2**26))


@pytest.mark.parametrize("L", [1, 64])
def test_tensor_offsets_past_2_to_the_31(device, L):
    assert_attention(*(far_apart(x) for x in qkv(device, L, 64, B=3, H=1)))


@gpu_only
@pytest.mark.parametrize(("B", "H", "Hkv"), [(65537, 1, 1), (1, 65537, 65537), (1, 65537, 1)])
def test_grid_limit(device, B, H, Hkv):
    assert_attention(*qkv(device, 4, 4, 16, B=B, H=H, Hkv=Hkv))


@pytest.mark.parametrize(("B", "L", "S"), [(2, 5, 0), (2, 0, 5), (0, 5, 5), (2, 0, 0)])
def test_empty_tensors(device, B, L, S):
    output, lse, *gradients = assert_attention(*qkv(device, L, S, B=B), causal="bottom_right")
    assert output.shape == (B, 2, L, 64) and lse.isneginf().all()
    assert not any(x.any() for x in (output, *gradients))


@native
def test_empty_keys_with_a_mask_that_needs_a_gradient(device):
    *_, gradient = assert_attention(*qkv(device, 5, 0), mask=randn(device, 5, 0, grad=True))
    assert gradient.shape == (5, 0)


@native
@pytest.mark.parametrize(("D", "Dv"), [(1, 1), (20, 20), (63, 63), (72, 72), (100, 100), (264, 264), (192, 128)])
def test_odd_head_dimensions(device, D, Dv):
    assert_attention(*qkv(device, 65, 65, D, Dv=Dv, B=2, H=3))


@pytest.mark.sanitize
@pytest.mark.parametrize(("D", "Dv"), [(20, 7), (40, 56), (72, 88)])
def test_head_dimension_that_leaves_part_of_a_tile_empty(device, D, Dv):
    assert_attention(*qkv(device, 37, 70, D, Dv=Dv))


@pytest.mark.parametrize(
    "mask",
    [
        lambda device: randn(device, 2, 1, 37, 37),
        lambda device: randn(device, 37, 48)[:, 3:40],
        lambda device: randn(device, 2, 1, 37, 1),
    ],
    ids=["odd rows", "columns 3 to 39", "one column"],
)
def test_unaligned_masks(device, mask):
    assert_attention(*qkv(device, 37, 37, B=2, H=4), mask=mask(device))


def test_strides_of_1_in_dimensions_of_size_1(device):
    q, k, v = qkv(device, 1, 70, H=1)
    assert_attention(q.as_strided(q.shape, (1, 1, 1, 1)), k, v)


@pytest.mark.parametrize("elements", [1, 8])
def test_storage_offsets(device, elements):
    assert_attention(*(shifted(x, elements) for x in qkv(device, 33, 40)))


def test_unbound_from_one_projection(device):
    def unbind(packed):
        return packed.transpose(1, 3).unbind(2)

    packed = randn(device, 2, 33, 3, 4, 64, grad=True)
    assert_matches(lambda x: tk.attention(*unbind(x)), lambda x: reference.attention(*unbind(x))[0], packed)


@native
@pytest.mark.parametrize(
    "stored",
    [transposed, lambda x: x.repeat_interleave(2, -1)[..., ::2], lambda x: x[:1, :1].expand_as(x)],
    ids=["head dimension first", "every other element", "stride 0"],
)
def test_strides_that_kernels_cannot_read_or_write_in_place(device, stored):
    assert_attention(*(stored(x) for x in qkv(device, B=2)))


def test_stride_0_gradient_of_a_sum(device):
    def gradients(attention, inputs):
        output, lse = attention(*inputs)
        return torch.autograd.grad(output.sum() + lse.sum(), inputs)

    inputs = qkv(device, 33, 40)
    actual = gradients(lambda *x: tk.attention(*x, return_lse=True), inputs)
    exact, plain = (gradients(reference.attention, [x.to(dtype) for x in inputs]) for dtype in (torch.float64, F16))
    for triple in zip(actual, exact, plain, strict=True):
        assert_near(*triple)
