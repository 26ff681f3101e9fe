"""The rules of the softmax-rescale epilogue, on values that every dtype holds exactly."""

from functools import cache

import pytest
import torch
from tvm import tirx

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.rescale import Rescale

SHAPE = 3, 2
ACCUMULATOR = torch.tensor([[1.0, 2], [3, 4], [5, 6]])
SOURCE = torch.tensor([[8.0, 16], [-8, 4], [2, 6]])
FACTOR, ROW_SUM = torch.tensor([0.5, 0.25, 1]), torch.tensor([2.0, 4, 0.5])


@cache
def built(source_dtype, dtype):
    with blocks.kernel("rescale") as builder:
        Acc, Source = blocks.tensor("Acc", SHAPE, "float32"), blocks.tensor("Source", SHAPE, source_dtype)
        Factor, Sum = (blocks.tensor(name, SHAPE[:1], "float32") for name in ("Factor", "Sum"))
        first, last = (blocks.scalar(name, "int32") != 0 for name in ("first", "last"))
        Out = blocks.tensor("Out", SHAPE, dtype)
        with blocks.tiles(1):
            rescale = Rescale("step", SHAPE[0], lambda i: Factor[i], lambda i: Sum[i], last)
            blocks.store_rounded(
                "out", SHAPE, Out, lambda *at: (True, at), lambda i, d: rescale(i, Acc[i, d], Source[i, d], first)
            )
    return tirx.build(builder.get(), target="llvm")


def rescaled(*, first, last, source=SOURCE, factor=FACTOR, row_sum=ROW_SUM, dtype=torch.float32):
    out = torch.full(SHAPE, torch.nan, dtype=dtype)
    function = built(*(str(x.dtype).removeprefix("torch.") for x in (source, out)))
    function(ACCUMULATOR, source, factor, row_sum, int(first), int(last), out)
    return out.tolist()


def test_middle_block_rescales_the_source_and_does_not_divide():
    assert rescaled(first=False, last=False) == [[5, 10], [1, 5], [7, 12]]


def test_last_block_divides_both_terms_by_the_row_sum():
    assert rescaled(first=False, last=True) == [[2.5, 5], [0.25, 1.25], [14, 24]]


@pytest.mark.parametrize(
    ("last", "expected"), [(False, [[1, 2], [3, 4], [5, 6]]), (True, [[0.5, 1], [0.75, 1], [10, 12]])]
)
def test_first_block_reads_no_source(last, expected):
    """Even a factor of 0 would not clear a NaN."""
    assert rescaled(first=True, last=last, source=SOURCE * torch.nan, factor=FACTOR * 0) == expected


def test_row_sum_of_0_counts_as_1():
    assert rescaled(first=False, last=True, row_sum=torch.tensor([0.0, 4, 0])) == [[5, 10], [0.25, 1.25], [7, 12]]


def test_float32_source_is_not_rounded_to_a_float16_output_first():
    """2^17 is infinite in float16."""
    source, factor = torch.full(SHAPE, 2.0**17), torch.full(SHAPE[:1], 2.0**-14)
    assert rescaled(first=False, last=False, source=source, factor=factor, dtype=torch.float16) == [
        [9, 10],
        [11, 12],
        [13, 14],
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_source_is_scaled_in_float32(dtype):
    source, factor = torch.ones(SHAPE, dtype=dtype), torch.full(SHAPE[:1], 2.0**-20)
    assert rescaled(first=False, last=False, source=source, factor=factor) == (ACCUMULATOR + 2.0**-20).tolist()
