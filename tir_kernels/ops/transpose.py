"""Copies of operands with K last, for tensor cores that cannot read them transposed."""

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops.tensors import in_vectors, is_in_vectors, padded_rows, unexpanded
from tir_kernels.specs.products import Transpose


def with_k_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As `in_vectors(x, dtype)`, for a matrix or for [X, Y, rows, K]. PyTorch's own copy transposes slowly."""
    source = unexpanded(x)
    is_transposed = x.dtype == dtype and not is_in_vectors(x) and is_in_vectors(source.mT)
    if not is_transposed or runtime.target_of(x.device).arch == "cpu":
        return in_vectors(x, dtype)
    copy, leading = padded_rows(source, dtype), (None,) * (4 - x.ndim)
    spec = Transpose("uint8" if dtype == torch.uint8 else "float32")
    runtime.select(spec, (), x.device)(X=source.mT[leading], Y=copy[leading])
    return copy.expand(*x.shape[:-1], -1)
