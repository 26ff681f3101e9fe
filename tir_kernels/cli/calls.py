"""A call as `info` and `tune` take it: an operator and the shapes of its tensors. No tensor is given any memory."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tir_kernels as tk
from tir_kernels.cli.tracing import with_backward
from tir_kernels.kinds import KINDS
from tir_kernels.lang.declaration import Declaration, OwnSpec
from tir_kernels.lang.operators import operator_for
from tir_kernels.ops.checks import LONGEST
from tir_kernels.specs.formats import NAMED

MOST_ELEMENTS = 2**48  # of one tensor, which is more than any machine can address
FORMAT_HELP = f"For those, in place of integers of so many bits: {', '.join(map(str, NAMED))}."


class Options(NamedTuple):
    bits: int
    causal: bool
    format: str | None

    def quantize(self, weight: Tensor) -> tk.QuantizedWeight:
        return tk.quantize(weight.detach(), bits=... if self.format else self.bits, format=self.format)


class CallSyntax(NamedTuple):
    """How an operator is called from the command line."""

    counts: tuple[int, ...]  # how many shapes it may take
    operands: str  # what they are, for the error message
    call: Callable[[list[Tensor], Options], Any]
    has_backward: bool = True


def _query_key_value(tensors: list[Tensor]) -> list[Tensor]:
    """A query, keys and values, of which the last one given stands for the rest."""
    return [*tensors, tensors[-1], tensors[-1]][:3]


def _kvcache_attention(tensors: list[Tensor], options: Options) -> Any:
    query, key, value = _query_key_value(tensors)
    return tk.kvcache_attention(query, key, value, query.new_zeros(len(query), dtype=torch.int32))


def _quantized_linear(tensors: list[Tensor], options: Options) -> Any:
    input, weight, *bias = tensors
    return tk.quantized_linear(input, options.quantize(weight), *bias)


def _scaled_matmul(tensors: list[Tensor], options: Options) -> Any:
    """The dtype is that of the result and the bias. `other` is stored with K last, as a linear layer's weight is."""
    input, other, input_scale, other_scale, *bias = tensors
    a, b = (x.detach().to(torch.float8_e4m3fn) for x in (input, other))
    b = b.mT.contiguous().mT if b.ndim == 2 else b
    return tk.scaled_matmul(a, b, input_scale.float(), other_scale.float(), *bias, out_dtype=input.dtype)


def _grouped_matmul(tensors: list[Tensor], options: Options) -> Any:
    input, other = tensors
    return tk.grouped_matmul(input, other, other.new_zeros(len(other), dtype=torch.int32))


def _moe(tensors: list[Tensor], options: Options, quantized: bool = False) -> Any:
    input, *stacks, weights = tensors
    gate_up, down = (options.quantize(x) if quantized else x for x in stacks)
    return tk.moe(input, gate_up, down, torch.zeros_like(weights, dtype=torch.int64), weights)


MOE_OPERANDS = "input, gate_up, down and the choices, such as 32x2048 128x1536x2048 128x2048x768 32x8"
BUILT_IN = {
    "linear": CallSyntax(
        (2, 3), "input, weight and perhaps bias, such as 16x4096 14336x4096", lambda tensors, _: tk.linear(*tensors)
    ),
    "matmul": CallSyntax((2,), "input and other, such as 16x4096 4096x14336", lambda tensors, _: tk.matmul(*tensors)),
    "attention": CallSyntax(
        (1, 2, 3),
        "query and, where they differ, key and value, such as 4x32x1x128 4x8x4096x128",
        lambda tensors, options: tk.attention(
            *_query_key_value(tensors), causal="bottom_right" if options.causal else None
        ),
    ),
    "kvcache_attention": CallSyntax(
        (2, 3),
        "query, key cache and perhaps value cache, such as 4x32x1x128 4x8x4096x128",
        _kvcache_attention,
        has_backward=False,
    ),
    "quantized_linear": CallSyntax(
        (2, 3), "input, weight and perhaps bias, such as 1x4096 14336x4096", _quantized_linear
    ),
    "scaled_matmul": CallSyntax(
        (4, 5), "input, other, their scales and perhaps bias, such as 16x4096 4096x14336 16x1 1x14336", _scaled_matmul
    ),
    "grouped_matmul": CallSyntax((2,), "input and other, such as 8192x4096 8x4096x14336", _grouped_matmul),
    "moe": CallSyntax((4,), MOE_OPERANDS, _moe),
    "quantized_moe": CallSyntax((4,), MOE_OPERANDS, partial(_moe, quantized=True)),
}


def _own(declaration: Declaration) -> CallSyntax:
    inputs = declaration.signature.inputs
    names = [argument.name for argument in inputs if argument.axes]

    def call(tensors: list[Tensor], options: Options) -> Any:
        given = dict(zip(names, tensors, strict=True))
        typed = (
            given[each.name].to(getattr(torch, each.dtype) if each.dtype else None) if each.axes else 1
            for each in inputs
        )
        return operator_for(declaration)(*typed)

    return CallSyntax((len(names),), ", ".join(names), call, has_backward=False)


def operators() -> dict[str, CallSyntax]:
    spec_types = (kind.spec_type for kind in KINDS.values())
    return BUILT_IN | {each.operator: _own(each.declaration) for each in spec_types if issubclass(each, OwnSpec)}


def _tensor(shape: str, dtype: torch.dtype) -> Tensor:
    digits = shape.split("x")
    if max(map(len, digits)) > len(str(LONGEST)) or max(sizes := [int(size) for size in digits]) > LONGEST:
        raise ValueError(f"the shape {shape[:80]} has a size above {LONGEST}, the most that a dimension may have")
    if math.prod(size or 1 for size in sizes) > MOST_ELEMENTS:
        raise ValueError(f"the shape {shape[:80]} has more than 2^48 elements, which no machine can address")
    return torch.empty(sizes, dtype=dtype, device="meta")


def parse_call(
    name: str,
    shapes: Sequence[str],
    dtype: str,
    bits: int,
    backward: bool,
    causal: bool = False,
    format: str | None = None,
) -> Callable[[], object]:
    known = operators()
    if name not in known:
        raise ValueError(
            f"the operator is {name!r}, but must be one of {', '.join(known)}. "
            "For a kernel of your own, name the file that defines it with --import"
        )
    operator = known[name]
    if len(shapes) not in operator.counts or not all(re.fullmatch(r"[0-9]+(x[0-9]+)*", shape) for shape in shapes):
        raise ValueError(f"{name} takes the shapes of {operator.operands}; got {' '.join(shapes) or 'none'}")
    backward = backward and operator.has_backward
    tensors = [_tensor(shape, getattr(torch, dtype)).requires_grad_(backward) for shape in shapes]
    forward = partial(operator.call, tensors, Options(bits, causal, format))
    return partial(with_backward, forward) if backward else forward
