"""Tensors as the kernels want them: rows of whole, aligned vectors. Others are copied."""

import math

import torch
from torch import Tensor

from tir_kernels.ops.checks import FLOATS
from tir_kernels.ops.shortcuts import step
from tir_kernels.runtime.plans import current, logged, scratch
from tir_kernels.specs.kernel import LINE, VECTOR

STRIDE_LIMIT = 2**31  # the kernels step from row to row with a 32-bit stride


def alignment(x: Tensor) -> int:
    """The most bytes, up to a vector, that divide the address, the strides and the length of dense rows."""
    *outer, length = x.shape
    strides = [stride for size, stride in zip(outer, x.stride(), strict=False) if size > 1]
    return math.gcd(VECTOR, x.data_ptr(), math.gcd(length, *strides) * x.element_size())


def has_dense_rows(x: Tensor) -> bool:
    return (x.stride(-1) == 1 or x.shape[-1] == 1) and (x.stride(-2) < STRIDE_LIMIT or x.shape[-2] == 1)


def unexpanded(x: Tensor) -> Tensor:
    """x without the repeats along its leading dimensions of stride 0."""
    strides = x.stride()[:-1]
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)] if 0 in strides else x


def is_in_vectors(x: Tensor) -> bool:
    return has_dense_rows(x) and alignment(x) == VECTOR


def in_vectors(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """x, or a copy whose rows are padded with zeros to whole vectors."""
    dtype = dtype or x.dtype
    if x.dtype == dtype and is_in_vectors(x):
        return x
    source = unexpanded(x)
    copy = padded_rows(source, dtype)
    copy_padded(copy, source)
    return copy if source is x else copy.expand(*x.shape[:-1], -1)


def padded_rows(source: Tensor, dtype: torch.dtype) -> Tensor:
    """Scratch memory for a copy of `source`, whose rows are whole vectors."""
    length = source.shape[-1]
    vector, line = VECTOR // dtype.itemsize, LINE // dtype.itemsize
    padded = length + -length % vector
    # Long rows each start a line of L2, so that a tile's row lies in as few lines as it can. That wastes at most 1/8.
    pitch = length + -length % line if length > 8 * line else padded
    copy = scratch(source.new_empty((*source.shape[:-1], pitch), dtype=dtype))
    return copy[..., :padded] if pitch > padded else copy


@logged
def copy_padded(target: Tensor, source: Tensor) -> None:
    """Rows of the target that are longer than the source's end in zeros."""
    length, padding = source.shape[-1], target.shape[-1] - source.shape[-1]
    if padding:
        target.narrow(-1, length, padding).zero_()
        target = target.narrow(-1, 0, length)
    target.copy_(source)


# Use these on scratch tensors: a plan would not repeat a plain `x.zero_()` or `x.fill_()`.
zero, fill = logged(Tensor.zero_), logged(Tensor.fill_)


def summed_to(x: Tensor, shape: torch.Size) -> Tensor:
    """As `Tensor.sum_to_size`. Plans repeat it if it sums only leading dimensions, as a bias's gradient does."""
    leading = x.ndim - len(shape)
    if torch.compiler.is_compiling() or current.log is None or not leading or x.shape[leading:] != shape:
        return x.sum_to_size(shape)
    total = scratch(x.new_empty(shape))
    write_sum_over(total, x, tuple(range(leading)))
    return total


@logged
def write_sum_over(target: Tensor, terms: Tensor, dims: tuple[int, ...]) -> None:
    torch.sum(terms, dims, out=target)


def autocast_dtype(x: object) -> torch.dtype | None:
    """The dtype that autocast would give x, if it is on."""
    if isinstance(x, Tensor) and x.dtype in FLOATS and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """What is not a floating tensor is left for the checks to name."""
    if dtype and isinstance(x, Tensor) and x.dtype in FLOATS and x.dtype != dtype:
        return step(lambda x: x.to(dtype), x)
    return x


def one_pass(x: Tensor) -> bool:
    """Whether PyTorch's settings let float32 products run as a single TF32 pass."""
    return x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
