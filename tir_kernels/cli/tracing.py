"""Which kernels a call takes, learnt by making the call on CPU tensors with every launch left out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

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
