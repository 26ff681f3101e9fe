"""The product with a packed quantized weight (`specs.packing`), and its input's gradient."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.quantized import dequantizer
from tir_kernels.ops import checks
from tir_kernels.ops.activations import GRADIENTS, activated
from tir_kernels.ops.batching import Rule
from tir_kernels.ops.checks import HALVES, NAMES
from tir_kernels.ops.gemm import epilogue_arguments, multiply
from tir_kernels.ops.library import Operator, needs_gradient
from tir_kernels.ops.products import addend_for
from tir_kernels.ops.tensors import autocast_dtype, cast, in_vectors
from tir_kernels.specs import Dequantize, QuantizedMatmul, packing

SCRATCH_ELEMENTS = 2**26  # of a dequantized weight that exist at once: 128 MiB
BAND_ALIGNMENT = 256  # so that a band of the weight starts where a tile of codes and a group of any size do


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def spec_for(
    dtype: torch.dtype,
    scales: torch.dtype,
    zeros: bool,
    bias: bool,
    bits: int,
    group_size: int | None,
    activation: str | None,
    format: str | None,
) -> QuantizedMatmul:
    addend, scale_dtype = "bias" if bias else None, name_of(scales)
    return QuantizedMatmul(NAMES[dtype], addend, activation, bits, group_size, zeros, scale_dtype, format)


def bands(length: int, other: int) -> Iterator[slice]:
    """Cuts one side of the weight into equal bands, so that each fits the scratch memory."""
    width = -(-length // (BAND_ALIGNMENT * math.ceil(length * other / SCRATCH_ELEMENTS))) * BAND_ALIGNMENT
    return (slice(start, min(start + width, length)) for start in range(0, length, width))


def weight_arguments(words: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Tensor]:
    named = {"Words": words, "Scales": scales, "Zeros": zeros}
    return {name: in_vectors(x) for name, x in named.items() if x is not None}


def dequantized(spec: Dequantize, packed: dict[str, Tensor], outputs: slice, inputs: slice) -> Tensor:
    """weight[outputs, inputs] as [1, 1, rows, columns], or that of each weight of a stack as [E, rows, columns]."""
    runtime.unplanned()  # a plan would hold every band at once
    words = packed["Words"][
        ..., inputs.start // packing.tile_depth(spec.bits) :, outputs.start * packing.WORDS_AN_OUTPUT :
    ]
    group = inputs.start // spec.group_size if spec.group_size else 0
    factors = {name: x[..., group:, outputs.start :] for name, x in packed.items() if name != "Words"}
    out = words.new_empty(
        (*words.shape[:-2], outputs.stop - outputs.start, inputs.stop - inputs.start), dtype=getattr(torch, spec.dtype)
    )
    runtime.select(spec, (), out.device)(Words=words, W=out, **factors)
    return out if spec.stacked else out[None, None]


def allocate(x: Tensor, words: Any, scales: Any, zeros: Any, bias: Any, features: int, *options: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], features))


def flops(x: Any, words: Any, scales: Any, zeros: Any, bias: Any, features: int, *options: Any) -> int:
    return 2 * x.numel() * features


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
    format: str | None = None,
) -> Tensor:
    out, K = runtime.scratch(allocate(x, words, scales, zeros, bias, features)), x.shape[-1]
    if not out.numel():
        return out
    y = out.view(-1, features)
    if K == 0:
        multiply(y[None, None, :, :0], y[None, None, :, :0], y[None, None], bias, 1.0, 1.0, activation)
        return out
    checks.lengths("the product's M, N and K", len(y), features * packing.WORDS_AN_OUTPUT, K)
    x, packed = in_vectors(x.reshape(-1, K)), weight_arguments(words, scales, zeros)
    spec = spec_for(x.dtype, scales.dtype, zeros is not None, bias is not None, bits, group_size, activation, format)
    launcher = runtime.select(spec, (1, len(y), features, K), x.device)
    if not isinstance(launcher.kernel.spec, Dequantize):
        launcher(X=x, Y=y, **packed, **epilogue_arguments(1.0, 1.0, bias))
        return out
    for band in bands(features, K):
        weight = dequantized(launcher.kernel.spec, packed, band, slice(0, x.shape[-1]))
        multiply(
            x[None, None], weight, y[None, None, :, band], None if bias is None else bias[band], 1.0, 1.0, activation
        )
    return out


def allocate_gradient(grad: Tensor, words: Any, scales: Any, zeros: Any, features: int, *options: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], features))


def compute_gradient(
    grad: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    features: int,
    bits: int,
    group_size: int | None,
    format: str | None = None,
) -> Tensor:
    """grad @ weight, for a weight with `features` inputs."""
    out, N = allocate_gradient(grad, words, scales, zeros, features), grad.shape[-1]
    if not out.numel() or N == 0:
        return out.zero_()
    spec = dequantizer(spec_for(grad.dtype, scales.dtype, zeros is not None, False, bits, group_size, None, format))
    grad, rows = in_vectors(grad.reshape(1, 1, -1, N)), out.view(1, 1, -1, features)
    packed = weight_arguments(words, scales, zeros)
    for band in bands(features, N):
        weight = dequantized(spec, packed, slice(0, N), slice(band.start, band.stop + -band.stop % 8))
        multiply(grad, weight.mT, rows[..., band], None, 1.0, 0.0, None)
    return out


def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """The input and the bias are kept only to compute the value before an activation again."""
    x, words, scales, zeros, bias, out_features, bits, group_size, activation, format = inputs
    ctx.save_for_backward(x if activation else None, words, scales, zeros, bias if activation else None)
    ctx.options = x.shape[-1], out_features, bits, group_size, activation, format


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, words, scales, zeros, bias = ctx.saved_tensors
    in_features, out_features, bits, group_size, activation, format = ctx.options
    wants_x, _, _, _, wants_bias = ctx.needs_input_grad[:5]
    if activation:
        before = quantized_matmul(x, words, scales, zeros, bias, out_features, bits, group_size, None, format)
        grad = GRADIENTS[activation](grad, before)
    grad_x = input_gradient(grad, words, scales, zeros, in_features, bits, group_size, format) if wants_x else None
    return grad_x, None, None, None, grad.sum_to_size(out_features) if wants_bias else None


def refuse_weight_tangents(*tangents: Tensor | None) -> None:
    if any(x is not None for x in tangents):
        raise NotImplementedError("a quantized weight's scales or zero points have a tangent, but they are constants")


def tangent(inputs: Sequence[Any], tangents: Sequence[Tensor | None]) -> Tensor:
    x, words, scales, zeros, bias, out_features, bits, group_size, activation, format = inputs
    tangent_x, _, tangent_scales, tangent_zeros, tangent_bias = tangents[:5]
    refuse_weight_tangents(tangent_scales, tangent_zeros)

    def linear(x: Tensor, bias: Tensor | None) -> Tensor:
        return quantized_matmul(x, words, scales, zeros, bias, out_features, bits, group_size, None, format)

    total = x.new_zeros((*x.shape[:-1], out_features)) if tangent_x is None else linear(tangent_x.to(x.dtype), None)
    if tangent_bias is not None:
        total = total + tangent_bias.to(x.dtype)
    return GRADIENTS[activation](total, linear(x, bias)) if activation else total


def save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    grad, words, scales, zeros, _, bits, group_size, format = inputs
    ctx.save_for_backward(words, scales, zeros)
    ctx.options = grad.shape[-1], bits, group_size, format


def gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (words, scales, zeros), (out_features, bits, group_size, format) = ctx.saved_tensors, ctx.options
    return (quantized_matmul(grad, words, scales, zeros, None, out_features, bits, group_size, None, format),)


def gradient_tangent(inputs: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    (grad, *weight), (tangent_grad, *weight_tangents) = inputs, tangents
    refuse_weight_tangents(*weight_tangents)
    return input_gradient(tangent_grad.to(grad.dtype), *weight)


def as_more_rows(operator: Operator) -> Rule:
    """For `vmap` over the first argument alone."""
    return lambda samples, is_batched, *arguments: None if any(is_batched[1:]) else operator(*arguments)


quantized_matmul = Operator("quantized_matmul", compute, allocate)
quantized_matmul.differentiate(save, backward, tangent)
quantized_matmul.batch(as_more_rows(quantized_matmul))
quantized_matmul.count_flops(flops)
input_gradient = Operator("quantized_matmul_backward", compute_gradient, allocate_gradient)
input_gradient.differentiate(save_gradient, gradient_backward, gradient_tangent)
input_gradient.batch(as_more_rows(input_gradient))
input_gradient.count_flops(lambda grad, words, scales, zeros, features, *options: 2 * grad.numel() * features)


def packed_linear(
    input: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    out_features: int,
    bits: int,
    group_size: int | None,
    activation: str | None,
    format: str | None,
    operator: Operator = quantized_matmul,
) -> Tensor:
    """Scales and zero points are [groups, outputs rounded up to 16]."""
    input = cast(input, autocast_dtype(input))
    checks.tensor("input", input, HALVES)
    if bias is not None:
        bias = addend_for("bias", bias, input, input.dtype, (out_features,))

    def product(fused: str | None) -> Tensor:
        return operator(input, words, scales, zeros, bias, out_features, bits, group_size, fused, format)

    return activated(product, activation, needs_gradient(input, bias))
