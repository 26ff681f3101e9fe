"""Which kernels a call takes, learnt by making the call on CPU tensors with every launch left out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import tir_kernels as tk
from tir_kernels import runtime
from tir_kernels.runtime.targets import Function
from tir_kernels.specs import Kernel, Spec

Call = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Tracer(runtime.Target):
    launches: list[tuple[Kernel, tuple[Spec, tuple[int, ...]]]] = field(default_factory=list)  # with what was asked
    asked: dict[Kernel, tuple[Spec, tuple[int, ...]]] = field(default_factory=dict)

    def choose(self, spec: Spec, sizes: tuple[int, ...]) -> Kernel:
        kernel = super().choose(spec, sizes)
        self.asked[kernel] = spec, sizes
        return kernel

    def load(self, kernel: Kernel, spec: Spec) -> Function:
        return lambda *arguments: self.launches.append((kernel, self.asked[kernel]))


def traced(call: Call, target: runtime.Target) -> Tracer:
    tracer = Tracer(target.card, target.arch)
    with runtime.using(tracer):
        call()
    return tracer


def trace(call: Call, target: runtime.Target) -> list[Kernel]:
    return [kernel for kernel, _ in traced(call, target).launches]


def with_backward(call: Callable[[], Any]) -> None:
    output = call()
    output.backward(torch.empty_like(output))


def common_calls(operator: str, dtype: torch.dtype, head_dims: list[int]) -> Iterator[Call]:
    """What a model usually asks of one operator. A kernel serves all sizes, so any aligned ones will do."""
    matrix, bias = torch.zeros(256, 256, dtype=dtype), torch.zeros(256, dtype=dtype)
    heads = [torch.zeros(1, 1, 256, dim, dtype=dtype) for dim in head_dims]
    match operator:
        case "gemm":
            yield partial(tk.linear, matrix, matrix)
            yield partial(tk.linear, matrix, matrix, bias)
            yield partial(tk.matmul, matrix, matrix)
        case "quantized_matmul" if dtype != torch.float32:
            yield partial(tk.quantized_linear, matrix, tk.quantize(matrix))
        case "attention":
            yield from (partial(tk.attention, head, head, head) for head in heads)
        case "attention_backward":
            yield from (partial(with_backward, partial(tk.attention, *[head.requires_grad_()] * 3)) for head in heads)
        case "merge":
            yield from (partial(tk.merge_attention, [head] * 2, [torch.zeros(1, 1, 256)] * 2) for head in heads)
