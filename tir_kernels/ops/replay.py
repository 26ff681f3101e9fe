"""The short way for an eager call. Checks and choices cost more than a launch, so each form of call has them once.

A call's form is all about it but its tensors' addresses and values. A call that needs no gradient is replayed from a
plan. One that needs a gradient goes straight to its operator's autograd function, whose forward pass is a plan.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_fp32_precision_getter,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from tir_kernels.ops.checks import PLAIN
from tir_kernels.ops.tensors import VECTOR
from tir_kernels.runtime import plans
from tir_kernels.runtime.plans import PLANS, current

Result = TypeVar("Result")
SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.Size))
UNSEEN: Any = object()


def replayed(function: Callable[..., Result], *arguments: Any) -> Result:
    """function(*arguments). It may have no effect but its result, and may depend only on what `form_of` looks at."""
    if is_compiling():
        return function(*arguments)
    if is_observed():
        if has_only_default_device():
            return without_default_device(replayed, function, *arguments)
        return function(*arguments)
    form, training = form_of(function, arguments)
    if form is None:
        return function(*arguments)
    if not training:
        return by_plan(form, function, arguments)
    shortcut = PLANS.get(form, UNSEEN)
    if shortcut is UNSEEN:
        return record_shortcut(form, function, arguments)
    return function(*arguments) if shortcut is None else shortcut.run(arguments)


def by_plan(form: Hashable, function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    """For a call that needs no gradient. Inside one that is being recorded, it becomes part of that one's plan."""
    plan = PLANS.get(form, UNSEEN)
    if plan is None or current.log is not None:
        return function(*arguments)
    return plans.record(form, function, arguments) if plan is UNSEEN else plan.run(arguments)


def is_observed() -> bool:
    """Whether something in PyTorch is looking at every call: a mode, a transform, a tracer or the profiler."""
    return bool(
        _len_torch_dispatch_stack()
        or _len_torch_function_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def has_only_default_device() -> bool:
    """`torch.set_default_device` and `with torch.device(...)` work by a function mode. Is that the only one?"""
    return _len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext


def without_default_device(function: Callable[..., Result], *arguments: Any) -> Result:
    """The operators name the device of all that they allocate, so the mode would only slow each look at a tensor."""
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*arguments)
    finally:
        torch._C._push_on_torch_function_stack(mode)


class Signature:
    """Where the tensors and the sequences are among arguments of some types.

    In a form it stands for those types, which the values cannot: True equals 1, but is not accepted wherever 1 is.
    """

    def __init__(self, types: tuple[type, ...]) -> None:
        self.tensors = [n for n, kind in enumerate(types) if kind in PLAIN]
        self.sequences = [n for n, kind in enumerate(types) if kind in (tuple, list)]
        self.is_plain = SCALARS.issuperset(set(types) - {*PLAIN, tuple, list})


signature_of = lru_cache(maxsize=plans.MOST)(Signature)
NO_FORM = None, False


def form_of(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Hashable | None, bool]:
    """The call's form, and whether it needs a gradient. It has no form if an argument needs PyTorch's dispatcher."""
    signature = signature_of(tuple(map(type, arguments)))
    if not signature.is_plain:
        return NO_FORM
    form = [*arguments, function, signature, _get_fp32_precision_getter("cuda", "matmul")]
    addresses, recording, training = [], is_grad_enabled(), False
    try:
        for n in signature.tensors:
            x = form[n]
            address = x.data_ptr()
            if not address or x.is_meta or x.is_neg():  # its values are not in memory as they stand
                return NO_FORM
            wants_gradient = recording and x.requires_grad
            training = training or wants_gradient
            addresses.append(address)
            form[n] = x.shape, x.stride(), x.dtype, x.device, address % VECTOR, wants_gradient
    except RuntimeError:  # sparse, nested, or wrapped by a transform
        return NO_FORM
    for n in signature.sequences:
        types = tuple(map(type, form[n]))
        if not SCALARS.issuperset(types):
            return NO_FORM
        form[n] = types, tuple(form[n])
    if len(set(addresses)) < len(addresses):  # a recording cannot tell such arguments apart
        identities = [id(arguments[n]) for n in signature.tensors]
        form += tuple(map(addresses.index, addresses)), tuple(map(identities.index, identities))
    if _is_any_autocast_enabled():
        for device in ("cuda", "cpu"):
            form.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
    return tuple(form), training


class AutogradCall(NamedTuple):
    """A call of an operator that needed a gradient: `apply(*arguments, run)` gave `outputs`."""

    apply: Callable[..., Any]
    compute: Callable[..., Any]  # what `run(arguments)` has to do
    arguments: Sequence[Any]
    outputs: Any


class Trace(threading.local):
    calls: list[AutogradCall] | None = None  # made so far by the function for which this thread is seeking a shortcut


trace = Trace()


class Shortcut(NamedTuple):
    """For a function that only checks its arguments, hands them to one operator, and returns outputs of that."""

    apply: Callable[..., Any]
    constants: list[Any]  # the arguments of `apply`, with None in place of each tensor
    tensors: list[tuple[int, int]]  # each one's position there, and among the function's arguments
    pick: Callable[[Any], Any] | None  # the function's result from the operator's outputs, unless it is all of them

    def run(self, arguments: Sequence[Any]) -> Any:
        apply, constants, tensors, pick = self
        values = constants.copy()
        for position, source in tensors:
            values[position] = arguments[source]
        return pick(apply(*values)) if pick else apply(*values)


def record_shortcut(form: Hashable, function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    """A function that does more, such as a cast or a view, gets no shortcut. Its operators still replay their plans."""
    if trace.calls is not None:
        return function(*arguments)
    calls = trace.calls = []
    try:
        result = function(*arguments)
    finally:
        trace.calls = None
    try:
        shortcut = shortcut_to(calls[0], arguments, result) if len(calls) == 1 else None
    except LookupError:
        shortcut = None
    plans.keep(form, shortcut)
    return result


def shortcut_to(call: AutogradCall, arguments: Sequence[Any], result: Any) -> Shortcut:
    """Raises LookupError unless the very same tensors went in and came out: autograd has to see even a view."""
    sources = {id(x): n for n, x in enumerate(arguments)}
    tensors = [(n, sources[id(x)]) for n, x in enumerate(call.arguments) if isinstance(x, Tensor)]
    pick = None
    if result is not call.outputs:
        outputs = {id(x): n for n, x in enumerate(call.outputs)} if isinstance(call.outputs, tuple) else {}
        picked = result if isinstance(result, tuple) and len(result) > 1 else (result,)
        pick = itemgetter(*(outputs[id(x)] for x in picked))
    with torch.no_grad():  # as it was in the forward pass
        plan = PLANS.get(form_of(call.compute, call.arguments)[0])
    compute = call.compute
    run = plan.run if plan else lambda values: compute(*values)
    constants = [None if isinstance(x, Tensor) else x for x in call.arguments]
    return Shortcut(call.apply, [*constants, run], tensors, pick)
