"""Which kernels a call takes, learnt by making the call on CPU or meta tensors, with every launch left out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tir_kernels import runtime
from tir_kernels.specs import Kernel


class ComputedOnMeta(TorchDispatchMode):
    """An operator only allocates when its tensors are on the meta device. Under this mode it also chooses kernels."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator.namespace == "tir_kernels":
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **options or {})
        return operator(*arguments, **options or {})


def traced(call: Callable[[], object], target: runtime.Target) -> runtime.DryRun:
    dry_run = runtime.DryRun(target.card, target.arch)
    with runtime.using(dry_run):
        call()
    return dry_run


def traced_on_meta(call: Callable[[], object], target: runtime.Target) -> runtime.DryRun:
    dry_run = runtime.DryRun(target.card, target.arch)
    try:
        with runtime.using(dry_run, "meta"), ComputedOnMeta():
            call()
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise ValueError("the result of that call has more elements than 64 bits can count") from None
    return dry_run


def trace(call: Callable[[], object], target: runtime.Target) -> list[Kernel]:
    return [kernel for kernel, _ in traced(call, target).launches]


def with_backward(call: Callable[[], Any]) -> None:
    output = call()
    output.backward(torch.empty_like(output))
