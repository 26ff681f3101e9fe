"""The product with a packed FP8 weight, whose input is rounded to FP8 too where that is faster.

It takes the arguments of `quantized_matmul`, and has its derivatives: those pass straight through the rounding.
"""

from functools import cache

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops import checks, quantized
from tir_kernels.ops.gemm import epilogue_arguments
from tir_kernels.ops.library import Operator
from tir_kernels.ops.quantized import name_of
from tir_kernels.ops.tensors import in_vectors
from tir_kernels.specs import packing
from tir_kernels.specs.formats import FP8
from tir_kernels.specs.scaled import RUN, WHOLE_STEP_GROUPS, Fp8Linear, RoundRows

linear_spec = cache(Fp8Linear)


def check_fp8_activations(wanted: bool, format: str | None, group_size: int | None) -> None:
    if not isinstance(wanted, bool):
        raise TypeError(f"fp8_activations is {wanted!r}; it must be True or False")
    if wanted and format != FP8.name:
        raise ValueError(f"fp8_activations is True, but format is {format!r}; it must be {FP8.name!r}")
    if wanted and group_size not in WHOLE_STEP_GROUPS:
        sizes = ", ".join(map(str, WHOLE_STEP_GROUPS))
        raise ValueError(f"fp8_activations is True, but group_size is {group_size}; it must be one of {sizes}")


def rounded(x: Tensor, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The codes of x[M, K] in the order of a packed weight's, and their scales as one row.

    Both are allocated up to whole tiles, since TMA pads rows slowly. Results of those further rows are dropped.
    """
    M, K = x.shape
    height = M + -M % tile_rows
    codes = runtime.scratch(x.new_empty((height, K + -K % RUN), dtype=torch.uint8))
    scales = runtime.scratch(x.new_empty((1, height), dtype=torch.float32))
    runtime.select(RoundRows(name_of(x.dtype)), (), x.device)(X=x, Q=codes[:M], Scale=scales[0, :M])
    return codes, scales


def compute(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    features: int,
    bits: int,
    group_size: int | None,
    activation: str | None,
    format: str | None,
) -> Tensor:
    check_fp8_activations(True, format, group_size)
    M, K, launcher = x.shape[:-1].numel(), x.shape[-1], None
    if M and K and features:
        checks.lengths("the product's M, N and K", M, features * packing.WORDS_AN_OUTPUT, K)
        addend = None if bias is None else "bias"
        spec = linear_spec(
            name_of(x.dtype), addend, activation, group_size=group_size, scale_dtype=name_of(scales.dtype)
        )
        launcher = runtime.select(spec, (1, M, features, K), x.device)
    if launcher is None or not isinstance(launcher.kernel.spec, Fp8Linear):
        return quantized.compute(x, words, scales, zeros, bias, features, bits, group_size, activation, format)
    out = runtime.scratch(quantized.allocate(x, words, scales, zeros, bias, features))
    codes, row_scales = rounded(in_vectors(x.reshape(M, K)), launcher.config.rows)
    arguments = quantized.weight_arguments(words, scales, None) | epilogue_arguments(1.0, 1.0, bias)
    launcher(X=codes, XScale=row_scales, K=K, Y=out.view(M, features), **arguments)
    return out


fp8_linear = Operator("fp8_linear", compute, quantized.allocate)
fp8_linear.differentiate(quantized.save, quantized.backward, quantized.tangent)
fp8_linear.batch(quantized.as_more_rows(fp8_linear))
fp8_linear.count_flops(quantized.flops)
