import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, qkv, randn, transposed
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches
from tir_kernels.bench import reference


def parts(device, count, *shape, dtype=F16):
    return randn(device, count, *shape, dtype=dtype, grad=True), randn(device, count, *shape[:-1], dtype=F32, grad=True)


def assert_merge(outputs, lses):
    return assert_matches(lambda x, y: tk.merge_attention(list(x), list(y)), reference.merge_attention, outputs, lses)


@pytest.mark.parametrize(("count", "D"), [(1, 64), (2, 20), (11, 264)])
def test_any_number_of_parts(device, count, D):
    assert_merge(*parts(device, count, 2, 3, 37, D))


@native
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_other_dtypes_and_strided_parts(device, dtype):
    assert_merge(*(transposed(x, 2, 3) for x in parts(device, 3, 2, 3, 37, 64, dtype=dtype)))


@native
def test_attention_in_parts_is_attention_over_all_keys(device):
    def in_parts(q, k, v):
        pairs = zip(k.split(50, 2), v.split(50, 2), strict=True)
        return tk.merge_attention(*zip(*(tk.attention(q, *pair, return_lse=True) for pair in pairs), strict=True))

    assert_matches(in_parts, reference.attention, *qkv(device))


def test_parts_and_rows_with_no_key(device):
    outputs, lses = parts(device, 3, 1, 2, 37, 64)
    for part, rows in ((0, slice(0, 20)), (1, slice(10, 30)), (2, slice(15, 25))):
        outputs.detach()[part, :, :, rows], lses.detach()[part, :, :, rows] = 0, -torch.inf
    output, lse, *_ = assert_merge(outputs, lses)
    assert not output[:, :, 15:20].any() and lse[:, :, 15:20].isneginf().all()


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_lses_far_from_zero(device, shift):
    outputs, lses = parts(device, 3, 1, 2, 37, 64)
    assert_merge(outputs.detach(), lses.detach() + shift)


@native
def test_empty_parts(device):
    output, lse, *_ = assert_merge(*parts(device, 2, 1, 2, 0, 64))
    assert (output.shape, lse.shape) == ((1, 2, 0, 64), (1, 2, 0))
