"""Under `torch.compile` a formula runs on empty tensors, which stand in for its values.

Dynamo does not treat a `Value` as Python does. It cannot invert one, and takes `value == n` to be False as soon as n
has changed between calls. But it hands nearly every operation on a tensor to a function mode. The few that it does not,
such as Python's `abs`, keep a stand-in's peculiar shape, so their results are never mistaken for captured tensors.
"""

import operator
import threading
from typing import Any

import torch
from torch import Tensor

from tir_kernels.ops.tracer import calls
from tir_kernels.ops.tracer.aten import UntraceableError

EMPTY = (0,) * 7  # a stand-in's shape is this and then its number
FOLLOWED = {operator.abs: "abs", operator.neg: "neg", operator.pos: "positive"}  # by Dynamo's target, a tensor's method


class StandIns:
    """Those of one formula, with the texts of their expressions."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.texts: list[str] = []

    def add(self, text: str) -> Tensor:
        shape, dtype = (*EMPTY, len(self.texts)), getattr(torch, calls.dtype_of(text))
        self.tensors.append(torch.zeros(shape, dtype=dtype, device=self.device))
        self.texts.append(text)
        return self.tensors[-1]

    def overwrite(self, target: Tensor, source: Tensor) -> None:
        if target is self.tensors[target.shape[-1]]:
            self.texts[target.shape[-1]] = self.text_of(source)

    def text_of(self, x: Tensor) -> str:
        text = self.texts[x.shape[-1]]
        if x is self.tensors[x.shape[-1]]:
            return text
        from torch._dynamo.comptime import comptime

        comptime(look_back)
        if not (methods := unseen_methods()):
            raise UntraceableError("does something to a value that torch.compile does not let it follow")
        for method in methods:
            text = calls.applied(method, (), text)
        return text


def is_stand_in(x: Any) -> bool:
    """Or the result of an operation on one that no mode saw."""
    return isinstance(x, Tensor) and x.ndim == len(EMPTY) + 1 and x.shape[:-1] == EMPTY


found = threading.local()  # a function that `comptime` runs cannot return anything


def look_back(context: Any) -> None:
    """Finds in Dynamo's graph the methods that lead from a stand-in to the caller's `x`."""
    node, methods = context.get_local("x").as_proxy().node, list[str]()
    while node.target in FOLLOWED:
        node, methods = node.args[0], [FOLLOWED[node.target], *methods]
    found.methods = tuple(methods) if node.target is torch.zeros else ()


def unseen_methods() -> tuple[str, ...]:
    return vars(found).pop("methods", ())


unseen_methods._dynamo_marked_constant = True  # type: ignore[attr-defined]  # torch.compile runs it, and does not trace it
