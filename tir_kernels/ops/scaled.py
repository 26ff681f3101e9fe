"""scaled_matmul: the product of 8-bit floats, each times its scales."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tir_kernels import runtime
from tir_kernels.ops import checks
from tir_kernels.ops.checks import FLOATS
from tir_kernels.ops.gemm import gemm
from tir_kernels.ops.library import Operator, needs_gradient
from tir_kernels.ops.quantized import name_of
from tir_kernels.ops.replay import replayed
from tir_kernels.ops.shortcuts import step
from tir_kernels.ops.tensors import copy_padded, in_vectors, zero
from tir_kernels.ops.transpose import with_k_last
from tir_kernels.specs.scaled import BLOCK, BY_BLOCK, BY_ROW, BY_TENSOR, ScaledGemm

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

scaled_spec = cache(ScaledGemm)


def scaled_matmul(
    input: Tensor,
    other: Tensor,
    input_scale: Tensor,
    other_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """(input * input_scale) @ (other * other_scale) + bias, for float8 `input[M, K]` and `other[K, N]`.

    The float32 scales are one for each operand; or [M, 1] and [1, N]; or, for blocks of 128, [M, ceil(K / 128)] and
    [ceil(K / 128), ceil(N / 128)]. The scales and the bias can have gradients.
    """
    return replayed(checked_product, input, other, input_scale, other_scale, bias, out_dtype)


def checked_product(
    input: Tensor, other: Tensor, input_scale: Tensor, other_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    check_operand("input", input)
    check_operand("other", other, input)
    checks.shape("input", input, input.ndim == 2, "be a matrix")
    if other.ndim != 2 or other.shape[0] != input.shape[1]:
        raise checks.bad_shape("other", other, f"be a matrix of {input.shape[1]} rows, as input has that many columns")
    checks.tensor("input_scale", input_scale, (torch.float32,), input)
    checks.tensor("other_scale", other_scale, (torch.float32,), input)
    scaling_of(input, other, input_scale, other_scale)
    if bias is not None:
        checks.tensor("bias", bias, FLOATS, input)
        checks.broadcasts("bias", bias, (1, other.shape[1]))
    if out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be {' or '.join(map(str, FLOATS))}")
    # The operator takes the operands' bytes, since `opcheck` and most of PyTorch's other tools fail on float8.
    a, b = step(as_bytes, input), step(as_bytes, other)
    return scaled_gemm(a, b, input_scale, other_scale, bias, input.dtype, other.dtype, out_dtype)


def as_bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8)


def check_operand(name: str, x: Tensor, beside: Tensor | None = None) -> None:
    checks.tensor(name, x, FLOAT8, beside)
    if needs_gradient(x) or (not torch.compiler.is_compiling() and unpack_dual(x).tangent is not None):
        raise ValueError(
            f"{name} needs a derivative, which would be float8 with no scale, and so overflow or vanish; it must be "
            "detached. scaled_matmul is differentiable in its scales and its bias"
        )


def is_one_scale(x: Tensor) -> bool:
    """By its shape alone, which is all that DTensor shows a sharding rule."""
    return x.ndim <= 2 and all(size == 1 for size in x.shape)


def scaling_of(input: Tensor, other: Tensor, input_scale: Tensor, other_scale: Tensor) -> str:
    """Where the scales' shapes fit more than one scaling, all that fit mean the same."""
    (M, K), N = input.shape, other.shape[1]
    depth, across = (K + BLOCK - 1) // BLOCK, (N + BLOCK - 1) // BLOCK
    one_for_input, one_for_other = is_one_scale(input_scale), is_one_scale(other_scale)
    if one_for_input and one_for_other:
        return BY_TENSOR
    input_by_row, input_by_block = one_for_input or input_scale.shape == (M, 1), input_scale.shape == (M, depth)
    if input_by_row and (one_for_other or other_scale.shape == (1, N)):
        return BY_ROW
    if input_by_block and other_scale.shape == (depth, across):
        return BY_BLOCK
    if not (input_by_row or input_by_block):
        wanted = f"be [1, 1], or [{M}, 1] by row, or [{M}, {depth}] by block of {BLOCK}"
        raise checks.bad_shape("input_scale", input_scale, wanted)
    shapes = ["[1, 1]", f"[1, {N}]"] if input_by_row else []
    shapes += [f"[{depth}, {across}]"] if input_by_block else []
    wanted = f"be {' or '.join(shapes)}, to go with an input_scale of {list(input_scale.shape)}"
    raise checks.bad_shape("other_scale", other_scale, wanted)


def allocate(input: Tensor, other: Tensor, *rest: Any) -> Tensor:
    *_, out_dtype = rest
    return input.new_empty((input.shape[0], other.shape[1]), dtype=out_dtype)


def compute(
    input: Tensor,
    other: Tensor,
    input_scale: Tensor,
    other_scale: Tensor,
    bias: Tensor | None,
    input_dtype: torch.dtype,
    other_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> Tensor:
    """`input` and `other` are uint8, and hold the codes of 8-bit floats of those dtypes."""
    out = runtime.scratch(allocate(input, other, out_dtype))
    (M, N), K = out.shape, input.shape[1]
    if not out.numel():
        return out
    if K == 0:
        if bias is None:
            zero(out)
        else:
            copy_padded(out, bias.expand(M, N))
        return out
    checks.lengths("the product's M, N and K", M, N, K)
    scaling = scaling_of(input, other, input_scale, other_scale)
    if scaling == BY_TENSOR:
        input_scale, other_scale = input_scale.expand(1, 1), other_scale.expand(1, 1)
    elif scaling == BY_ROW:
        input_scale, other_scale = input_scale.expand(M, 1), as_one_row(other_scale, N)
    else:
        other_scale = other_scale.mT
    bias_dtype = None if bias is None else name_of(bias.dtype)
    spec = scaled_spec(name_of(out_dtype), scaling, name_of(input_dtype), name_of(other_dtype), bias_dtype)
    launcher = runtime.select(spec, (1, M, N, K), out.device)
    # The tensor cores take bytes only with K last, so an operand that is stored the other way round is copied.
    if launcher.kernel.spec == spec:
        a, b = (with_k_last(x, torch.uint8) for x in (input, other.mT))
    else:  # a detour: the chosen kernel wants its operands converted beforehand
        a, b = (in_vectors(x, torch.float16) for x in (input.view(input_dtype), other.view(other_dtype).mT))
    launcher(A=a, B=b, K=K, C=out, AScale=input_scale, BScale=other_scale, Bias=as_one_row(bias, N))
    return out


def as_one_row(x: Any, length: int) -> Any:
    """As [1, length], padded to whole vectors."""
    return None if x is None else in_vectors(x.expand(1, length))


def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Only the scales' gradients need the operands."""
    *factors, bias, ctx.input_dtype, ctx.other_dtype, _ = inputs
    ctx.save_for_backward(*(factors if any(ctx.needs_input_grad[2:4]) else ()))
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_input_scale, wants_other_scale, wants_bias = ctx.needs_input_grad[2:5]
    grad, grad_input_scale, grad_other_scale, grad_bias = grad.float(), None, None, None
    if wants_input_scale or wants_other_scale:
        input, other, input_scale, other_scale = ctx.saved_tensors
        by_block = scaling_of(input, other, input_scale, other_scale) == BY_BLOCK
        a = Scaled(input.view(ctx.input_dtype).float(), input_scale, (1, BLOCK) if by_block else None)
        b = Scaled(other.view(ctx.other_dtype).float(), other_scale, (BLOCK, BLOCK) if by_block else None)
        if wants_input_scale:
            grad_input_scale = a.scale_gradient(gemm(grad, b.values(), None, 1.0, 0.0, None, torch.float32))
        if wants_other_scale:
            grad_other_scale = b.scale_gradient(gemm(a.values().mT, grad.mT, None, 1.0, 0.0, None, torch.float32))
    if wants_bias:
        shape, dtype = ctx.bias
        grad_bias = grad.sum_to_size(shape).to(dtype)
    return None, None, grad_input_scale, grad_other_scale, grad_bias


class Scaled:
    """A matrix with a scale for each `block` of it, or with scales that broadcast to it."""

    def __init__(self, unscaled: Tensor, scale: Tensor, block: tuple[int, int] | None) -> None:
        self.unscaled, self.scale, self.block = unscaled, scale, block

    def in_blocks(self, x: Tensor, block: tuple[int, int]) -> Tensor:
        """As [blocks down, their rows, blocks across, their columns], with the last ones filled up with zeros."""
        (down, across), (rows, cols) = self.scale.shape, block
        padding = 0, across * cols - x.shape[1], 0, down * rows - x.shape[0]
        return torch.nn.functional.pad(x, padding).reshape(down, rows, across, cols)

    def values(self) -> Tensor:
        if self.block is None:
            return self.unscaled * self.scale
        scaled = self.in_blocks(self.unscaled, self.block) * self.scale[:, None, :, None]
        return scaled.flatten(2).flatten(0, 1)[: self.unscaled.shape[0], : self.unscaled.shape[1]]

    def scale_gradient(self, grad_values: Tensor) -> Tensor:
        terms = grad_values * self.unscaled
        if self.block is None:
            return terms.sum_to_size(self.scale.shape)
        return self.in_blocks(terms, self.block).sum((1, 3))


def tangent(inputs: Sequence[Any], tangents: Sequence[Tensor | None]) -> Tensor:
    """The product is linear in each of its scales."""
    input, other, input_scale, other_scale, _, *dtypes, out_dtype = inputs
    tangent_input_scale, tangent_other_scale, tangent_bias = tangents[2:5]
    total = input_scale.new_zeros((input.shape[0], other.shape[1]))
    for a_scale, b_scale in ((tangent_input_scale, other_scale), (input_scale, tangent_other_scale)):
        if a_scale is not None and b_scale is not None:
            total = total + scaled_gemm(input, other, a_scale, b_scale, None, *dtypes, torch.float32)
    return (total if tangent_bias is None else total + tangent_bias).to(out_dtype)


scaled_gemm = Operator("scaled_matmul", compute, allocate)
scaled_gemm.differentiate(save, backward, tangent)
scaled_gemm.count_flops(lambda input, other, *rest: 2 * input.numel() * other.shape[1])
