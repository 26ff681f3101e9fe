"""Registers operators with PyTorch, and calls them by the shortest way that is right."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("tir_kernels", "DEF")
PLAIN = (Tensor, torch.nn.Parameter)


class Operator:
    """`torch.ops.tir_kernels.<name>`. A bare name gets the schema of the function's annotations."""

    def __init__(self, schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
        schema += "" if "(" in schema else torch.library.infer_schema(function, mutates_args=())
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        self.function, self.overload = function, getattr(torch.ops.tir_kernels, name).default
        torch.library.register_fake(self.overload, fake, lib=LIBRARY)

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        torch.library.register_autograd(self.overload, backward, setup_context=save, lib=LIBRARY)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched(arguments):
            may_be_sharded()
            return self.overload(*arguments)
        return self.function(*arguments)  # the dispatcher would cost more than the launch


def may_be_sharded() -> bool:
    """Whether the program uses DTensor, which then learns our rules. Importing it for all would slow every start."""
    if used := "torch.distributed.tensor" in sys.modules:
        importlib.import_module("tir_kernels.ops.sharding")
    return used


# What `torch.compiler.assume_constant_result` does, but for importing the compiler: run it, do not trace it.
may_be_sharded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_watched(arguments: tuple[Any, ...]) -> bool:
    """Whether anything in PyTorch has to see this call: autograd, a mode, a subclass, a tracer or the profiler."""
    recording = torch.is_grad_enabled()
    for x in arguments:
        if isinstance(x, Tensor) and (
            type(x) not in PLAIN or x.is_meta or x.is_neg() or (recording and x.requires_grad)
        ):
            return True
    return is_observed()


def is_observed() -> bool:
    """Whether something is looking at every call, whatever its tensors."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
        or torch.autograd.forward_ad._current_level >= 0
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
