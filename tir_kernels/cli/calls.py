"""A call as `info` and `tune` take it: an operator and the shapes of its tensors."""

import re
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Any

import torch

import tir_kernels as tk
from tir_kernels.cli.tracing import Call, with_backward


class Operator(StrEnum):
    linear = "linear"
    matmul = "matmul"
    attention = "attention"
    kvcache_attention = "kvcache_attention"
    quantized_linear = "quantized_linear"


OPERANDS = {  # how many shapes each takes, and which
    Operator.linear: ((2, 3), "input, weight and perhaps bias, such as 16x4096 14336x4096"),
    Operator.matmul: ((2,), "input and other, such as 16x4096 4096x14336"),
    Operator.attention: ((1, 2, 3), "query and, where they differ, key and value, such as 4x32x1x128 4x8x4096x128"),
    Operator.kvcache_attention: ((2, 3), "query, key cache and perhaps value cache, such as 4x32x1x128 4x8x4096x128"),
    Operator.quantized_linear: ((2, 3), "input, weight and perhaps bias, such as 1x4096 14336x4096"),
}


def _operands(operator: Operator, shapes: list[str], dtype: torch.dtype) -> list[torch.Tensor]:
    counts, wanted = OPERANDS[operator]
    if len(shapes) not in counts or not all(re.fullmatch(r"\d+(x\d+)*", shape) for shape in shapes):
        raise ValueError(f"{operator} takes the shapes of {wanted}; got {' '.join(shapes) or 'none'}")
    try:
        return [torch.empty(*map(int, shape.split("x")), dtype=dtype) for shape in shapes]  # pages stay untouched
    except RuntimeError:
        raise ValueError(f"tensors of shapes {' '.join(shapes)} do not fit in this machine's memory") from None


def _forward(operator: Operator, tensors: list[torch.Tensor], bits: int, causal: bool) -> Callable[[], Any]:
    query, key, value = [*tensors, tensors[-1], tensors[-1]][:3]
    if operator == Operator.attention:
        return partial(tk.attention, query, key, value, causal="bottom_right" if causal else None)
    if operator == Operator.kvcache_attention:
        return partial(tk.kvcache_attention, query, key, value, torch.zeros(len(query), dtype=torch.int32))
    if operator == Operator.quantized_linear:
        weight = tk.quantize(torch.zeros_like(tensors[1]), bits=bits)
        return partial(tk.quantized_linear, tensors[0], weight, *tensors[2:])
    return partial(getattr(tk, operator), *tensors)


def parse_call(
    operator: Operator, shapes: list[str], dtype: str, bits: int, backward: bool, causal: bool = False
) -> Call:
    backward = backward and operator != Operator.kvcache_attention  # it has none
    tensors = [each.requires_grad_(backward) for each in _operands(operator, shapes, getattr(torch, dtype))]
    forward = _forward(operator, tensors, bits, causal)
    return partial(with_backward, forward) if backward else forward
