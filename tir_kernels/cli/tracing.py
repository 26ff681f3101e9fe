"""Which kernels a call takes, learnt by making the call on CPU or meta tensors, with every launch left out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tir_kernels import runtime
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

    def load(self, kernel: Kernel, spec: Spec) -> runtime.Module:
        return runtime.Module(lambda *arguments: self.launches.append((kernel, self.asked[kernel])))


class ComputedOnMeta(TorchDispatchMode):
    """An operator only allocates when its tensors are on the meta device. Under this mode it also chooses kernels."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator.namespace == "tir_kernels":
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **options or {})
        return operator(*arguments, **options or {})


def traced(call: Call, target: runtime.Target) -> Tracer:
    tracer = Tracer(target.card, target.arch)
    with runtime.using(tracer):
        call()
    return tracer


def traced_on_meta(call: Call, target: runtime.Target) -> Tracer:
    tracer = Tracer(target.card, target.arch)
    try:
        with runtime.using(tracer, "meta"), ComputedOnMeta():
            call()
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise ValueError("the result of that call has more elements than 64 bits can count") from None
    return tracer


def trace(call: Call, target: runtime.Target) -> list[Kernel]:
    return [kernel for kernel, _ in traced(call, target).launches]


def with_backward(call: Callable[[], Any]) -> None:
    output = call()
    output.backward(torch.empty_like(output))
