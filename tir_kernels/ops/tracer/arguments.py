"""Captured tensors and numbers, as the arguments that `definitions.expressions.Function` declares."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.tensors import copy_padded
from tir_kernels.runtime import scratch
from tir_kernels.specs.expression import INTEGERS, NUMBER, READ, SMALL, Node, argument_name, parse


def kernel_arguments(texts: Iterable[str | None], tensors: Sequence[Any], numbers: Sequence[Any]) -> dict[str, Any]:
    """By name, for a kernel that has these expressions. It keeps to the rules of replay."""
    named: dict[str, Any] = {}
    for expression in (parse(text) for text in texts if text):
        for node in expression.nodes:
            if node.operation == READ and argument_name(node) not in named:
                named[argument_name(node)] = readable(tensors[node.slot])
            elif node.operation == NUMBER:
                named[argument_name(node)] = (int if node.dtype in INTEGERS else float)(numbers[node.slot])
            elif divisor := expression.number_that_divides(node):
                named |= inverse(divisor, numbers[divisor.slot])
    return named


def readable(x: Tensor) -> Tensor:
    """With at least one dimension and dense rows, and with bytes for booleans."""
    if not x.numel():
        raise IndexError(f"a formula indexes a tensor of shape {list(x.shape)}, which has no elements")
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    if not x.ndim:
        return x[None]
    checks.lengths("the sizes of a tensor that a formula indexes", *x.shape)
    # An index that is out of range gives the last element, so one element can stand for a dimension of repeats.
    x = x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())]
    if x.stride(-1) == 1 or x.shape[-1] == 1:
        return x
    copy = scratch(x.new_empty(x.shape))
    copy_padded(copy, x)
    return copy


def inverse(divisor: Node, value: Any) -> dict[str, Any]:
    """What a kernel multiplies by, in place of dividing."""
    name = argument_name(divisor)
    if divisor.dtype == "float32":
        return {f"{name}_inverse": 1 / value if value else math.copysign(math.inf, value)}
    if not 0 < value <= SMALL:
        raise ValueError(f"a formula divides by {value}, but was traced for a divisor from 1 to {SMALL}")
    shift = (value - 1).bit_length()  # see `definitions.operations.divide_by_inverse`
    multiplier = -(-(2 ** (31 + shift)) // value)  # from 2^31 to 2^32 - 1, and passed as the int32 of the same bits
    return {f"{name}_inverse": multiplier - 2**32, f"{name}_shift": shift}
