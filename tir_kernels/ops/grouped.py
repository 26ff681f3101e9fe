"""The grouped product and its weights' gradient. Each one's derivatives are made of the two."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops import checks, stacks
from tir_kernels.ops.checks import FLOATS, HALVES
from tir_kernels.ops.library import Operator
from tir_kernels.ops.quantized import refuse_weight_tangents
from tir_kernels.ops.shortcuts import step
from tir_kernels.ops.stacks import Sorted, Stack
from tir_kernels.ops.tensors import autocast_dtype, cast
from tir_kernels.specs.experts import MOST_GROUPS


def allocate(x: Tensor, offsets: Tensor, transposed: bool, *fields: Any) -> Tensor:
    stack = Stack(*fields)
    return x.new_empty(x.shape[0], stack.in_features if transposed else stack.out_features)


def compute(x: Tensor, offsets: Tensor, transposed: bool, *fields: Any) -> Tensor:
    """x[rows] @ stack[e]^T; or if `transposed`, x[rows] @ stack[e]."""
    out = runtime.scratch(allocate(x, offsets, transposed, *fields))
    return (stacks.multiply_transposed if transposed else stacks.multiply)(x, Stack(*fields), Sorted(offsets), out)


def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Each operand is kept only for the other's gradient."""
    x, offsets, transposed, values, scales, zeros, permutation, *sizes = inputs
    wants_x, _, _, wants_weights = ctx.needs_input_grad[:4]
    ctx.save_for_backward(
        x if wants_weights else None, offsets, values if wants_x else None, scales, zeros, permutation
    )
    ctx.options = transposed, stacks.is_stored_transposed(values), sizes


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, offsets, *tensors), (transposed, stored_transposed, sizes) = ctx.saved_tensors, ctx.options
    wants_x, _, _, wants_weights = ctx.needs_input_grad[:4]
    grad_x, grad_weights = product(grad, offsets, not transposed, *tensors, *sizes) if wants_x else None, None
    if wants_weights:
        outputs, inputs = (x, grad) if transposed else (grad, x)
        grad_weights = outer(inputs, outputs, offsets).mT if stored_transposed else outer(outputs, inputs, offsets)
    return grad_x, None, None, grad_weights


def tangent(inputs: Sequence[Any], tangents: Sequence[Tensor | None]) -> Tensor:
    (x, offsets, transposed, *stack), (tangent_x, _, _, tangent_weights, *others) = inputs, tangents
    refuse_weight_tangents(*others)
    terms = [] if tangent_x is None else [product(tangent_x.to(x.dtype), offsets, transposed, *stack)]
    if tangent_weights is not None:
        terms.append(product(x, offsets, transposed, *Stack.of(tangent_weights.to(x.dtype))))
    return sum(terms[1:], terms[0])


def allocate_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(offsets.shape[0], a.shape[1], b.shape[1])


def compute_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return stacks.outer(a, b, Sorted(offsets))


def outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offsets), (wants_a, wants_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    return (
        product(b, offsets, False, *Stack.of(grad)) if wants_a else None,
        product(a, offsets, True, *Stack.of(grad)) if wants_b else None,
    )


def outer_tangent(inputs: Sequence[Any], tangents: Sequence[Tensor | None]) -> Tensor:
    (a, b, offsets), (tangent_a, tangent_b, _) = inputs, tangents[:3]
    pairs = [
        (left, right) for left, right in ((tangent_a, b), (a, tangent_b)) if left is not None and right is not None
    ]
    first, *others = (outer(left.to(a.dtype), right.to(a.dtype), offsets) for left, right in pairs)
    return sum(others, first)


def flops(x: Tensor, offsets: Tensor, transposed: bool, *fields: Any) -> int:
    """Rows after the last offset count too, since the offsets are on the device."""
    return 2 * x.shape[0] * Stack(*fields).out_features * Stack(*fields).in_features


SCHEMA = f"grouped_matmul(Tensor x, Tensor offsets, bool transposed, {Stack.schema('weight')}) -> Tensor"
product = Operator(SCHEMA, compute, allocate)
product.differentiate(save, backward, tangent)
product.count_flops(flops)
outer = Operator("grouped_outer", compute_outer, allocate_outer)
outer.differentiate(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), outer_backward, outer_tangent)
outer.count_flops(lambda a, b, offsets: 2 * a.numel() * b.shape[1])


def checked_input(input: Tensor, *weights: Sequence[Any]) -> Tensor:
    """Each of `weights` is one tensor, or the fields of a quantized `Stack`."""
    input = cast(input, autocast_dtype(input))
    checks.tensor("input", input, FLOATS if all(len(fields) == 1 for fields in weights) else HALVES)
    checks.shape("input", input, input.ndim == 2, "be a matrix")
    return input


def checked_stack(name: str, fields: Sequence[Any], input: Tensor) -> Stack:
    if len(fields) == 1:
        weights = cast(fields[0], autocast_dtype(input))
        checks.tensor(name, weights, (input.dtype,), input)
        checks.shape(name, weights, weights.ndim == 3, "have three dimensions, the first for the experts")
        stack = Stack.of(weights)
    else:
        stack = Stack(*fields)
        checks.tensor(name, stack.values, (torch.int32,), input)
        if stack.values.ndim != 3:
            raise ValueError(f"{name} is one quantized matrix; it must be quantized from [experts, outputs, inputs]")
    if stack.values.shape[0] > MOST_GROUPS:
        raise ValueError(f"{name} has {stack.values.shape[0]} experts; it must have at most {MOST_GROUPS}")
    return stack


def checked_grouped_matmul(input: Tensor, offsets: Tensor, *other: Any) -> Tensor:
    input = checked_input(input, other)
    stack = checked_stack("other", other, input)
    if stack.scales is None:
        stack = Stack.of(step(torch.transpose, stack.values, 1, 2))
    if stack.in_features != input.shape[1]:
        raise ValueError(f"other takes {stack.in_features} inputs; it must take {input.shape[1]}, input's columns")
    checks.tensor("offsets", offsets, (torch.int32,), input)
    experts = stack.values.shape[0]
    checks.shape("offsets", offsets, offsets.shape == (experts,), f"be [{experts}], with an end for each group")
    return product(input, offsets, False, *stack)
