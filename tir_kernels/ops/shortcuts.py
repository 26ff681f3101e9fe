"""The steps of a call that autograd has to see, written down so that a call of the same form can skip all else.

A plan would hide them from autograd. So a shortcut repeats the very calls: views, casts, and the autograd functions of
operators.
"""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tir_kernels.runtime.plans import Pick, tuple_of

Result = TypeVar("Result")


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    outputs: tuple[Tensor, ...]
    versions: list[int]  # of the outputs, when they were made


class Current(threading.local):
    steps: list[Step] | None = None  # of the call that this thread is recording


current = Current()


def step(function: Callable[..., Result], *arguments: Any) -> Result:
    """function(*arguments), as a step that shortcuts repeat. The function may use no tensor but its arguments.

    A call that makes a tensor in any other way, and uses it, gets no shortcut. Its operators still replay their plans.
    """
    if torch.compiler.is_compiling() or (steps := current.steps) is None:
        return function(*arguments)
    current.steps = None  # what the function calls is part of this step
    try:
        outputs: Any = function(*arguments)
    finally:
        current.steps = steps
    steps.append(Step(function, arguments, _as_tuple(outputs), _versions(_as_tuple(outputs))))
    return outputs


class Shortcut(NamedTuple):
    """It works on one list of values: the call's arguments, the constants, and then the outputs of each step."""

    constants: list[Any]
    steps: list[tuple[Callable[..., Any], Pick]]  # each function, and its arguments
    result: Pick

    def run(self, arguments: Sequence[Any]) -> Any:
        constants, steps, result = self
        values = [*arguments, *constants]
        for function, pick in steps:
            outputs = function(*pick(values))
            values += outputs if type(outputs) is tuple else (outputs,)
        return result(values)


def record(function: Callable[..., Result], arguments: Sequence[Any]) -> tuple[Result, Shortcut | None]:
    """Makes the call. Its shortcut holds only for calls in which arguments that were one tensor still are."""
    steps = current.steps = []
    try:
        result = function(*arguments)
    finally:
        current.steps = None
    if any(_versions(each.outputs) != each.versions for each in steps):  # changed in place, which is no step
        return result, None
    try:
        return result, _shortcut(steps, arguments, result)
    except LookupError:
        return result, None


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if type(outputs) is tuple else (outputs,)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]


def _shortcut(steps: list[Step], arguments: Sequence[Any], result: Any) -> Shortcut:
    """Raises LookupError for a tensor that is neither an argument nor the output of a step."""
    constants = [x for each in steps for x in each.arguments if not isinstance(x, Tensor)]
    place_of = {id(x): n for n, x in enumerate((*arguments, *constants))}
    count, picks = len(arguments) + len(constants), []
    for function, inputs, outputs, _ in steps:
        picks.append((function, tuple_of([place_of[id(x)] for x in inputs])))
        for x in outputs:
            place_of[id(x)], count = count, count + 1
    places = [place_of[id(x)] for x in _as_tuple(result)]
    return Shortcut(constants, picks, tuple_of(places) if type(result) is tuple else itemgetter(*places))
