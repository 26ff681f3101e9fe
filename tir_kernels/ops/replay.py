"""The fast path of eager calls. Checks and choices cost more than a launch, so they are made once for each form.

A call's form is all about it but its tensors' addresses and values. A call that needs no gradient is replayed from a
plan. One that needs a gradient takes a shortcut to its operators' autograd functions, whose two passes are plans.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _get_fp32_precision_getter,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from tir_kernels.ops import shortcuts
from tir_kernels.ops.checks import PLAIN
from tir_kernels.runtime import plans
from tir_kernels.runtime.plans import PLANS, current
from tir_kernels.specs.kernel import VECTOR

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
    if shortcut is None or shortcuts.current.steps is not None:  # inside a recording, it becomes part of that one
        return function(*arguments)
    if shortcut is not UNSEEN:
        return shortcut.run(arguments)
    result, shortcut = shortcuts.record(function, arguments)
    plans.keep(form, shortcut)
    return result


def by_plan(form: Hashable, function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    """For a call that needs no gradient. Inside one that is being recorded, it becomes part of that one's plan."""
    plan = PLANS.get(form, UNSEEN)
    if plan is None or current.log is not None:
        return function(*arguments)
    if plan is not UNSEEN:
        return plan.run(arguments)
    result, plan = plans.record(function, arguments)
    plans.keep(form, plan)
    return result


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
        self.tensors = [n for n, each in enumerate(types) if each in PLAIN]
        self.sequences = [n for n, each in enumerate(types) if each in (tuple, list)]
        self.is_plain = SCALARS.issuperset(set(types) - {*PLAIN, tuple, list})


signature_of = lru_cache(maxsize=plans.MOST_FORMS)(Signature)
NO_FORM = None, False


def form_of(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Hashable | None, bool]:
    """The call's form, and whether it needs a gradient. It has no form if an argument needs PyTorch's dispatcher."""
    signature = signature_of(tuple(map(type, arguments)))
    if not signature.is_plain:
        return NO_FORM
    form: list[Any] = [*arguments, function, signature, _get_fp32_precision_getter("cuda", "matmul")]
    addresses, recording, training = [], is_grad_enabled(), False
    try:
        for n in signature.tensors:
            x = form[n]
            address = x.data_ptr()
            if not (address and (x.is_cuda or x.is_cpu)) or x.is_neg():  # the kernels cannot read it as it stands
                return NO_FORM
            wants_gradient = recording and x.requires_grad
            training = training or wants_gradient
            addresses.append(address)
            form[n] = x.shape, x.stride(), x.dtype, x.get_device(), address % VECTOR, wants_gradient
    except RuntimeError:  # sparse, nested, or wrapped by a transform
        return NO_FORM
    for n in signature.sequences:
        types = tuple(map(type, form[n]))
        if not SCALARS.issuperset(types):
            return NO_FORM
        form[n] = types, tuple(form[n])
    # A recording finds a tensor by its address or identity. One made for attention(x, x, x) would pass x three times,
    # so which arguments coincide is part of the form.
    if len(set(addresses)) < len(addresses):
        identities = [id(arguments[n]) for n in signature.tensors]
        form += tuple(map(addresses.index, addresses)), tuple(map(identities.index, identities))
    if _is_any_autocast_enabled():
        for device in ("cuda", "cpu"):
            form.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
    return tuple(form), training


class Passes:
    """Runs the forward and the backward pass for one form of an operator's call, each by a plan if it can."""

    def __init__(self, compute: Callable[..., Any], replay: bool = True) -> None:
        self.compute = compute
        self.forward_plan = UNSEEN if replay else None
        self.backward_plans: dict[Hashable, plans.Plan | None] | None = {} if replay else None

    def forward(self, inputs: Sequence[Any]) -> Any:
        plan = self.forward_plan
        if plan is None:
            return self.compute(*inputs)
        if plan is not UNSEEN:
            return plan.run(inputs)
        outputs, self.forward_plan = plans.record(self.compute, inputs)
        return outputs


def replayed_backward(known: dict[Hashable, Any], rule: Callable[..., Any], ctx: Any, grads: Sequence[Any]) -> Any:
    """rule(ctx, *grads). `known` holds the backward plans of one form of forward call.

    That form fixes all options, so these plans differ only by the gradients and the saved tensors. The saved tensors
    count too, since a saved-tensor hook may hand back a copy with other strides or another alignment.
    """
    if is_compiling() or is_grad_enabled() or is_observed():
        return rule(ctx, *grads)
    saved = ctx.saved_tensors
    tensors = (*saved, *grads)
    form, _ = form_of(rule, (*tensors, _get_deterministic_algorithms()))
    plan = known.get(form, UNSEEN)
    if plan is not UNSEEN and plan is not None:
        return plan.run(tensors)
    ctx = Unpacked(ctx, saved)
    if plan is None or form is None:
        return rule(ctx, *grads)
    gradients, known[form] = plans.record(lambda *_: tuple(rule(ctx, *grads)), tensors)
    return gradients


class Unpacked:
    """A context whose saved tensors have been read already. Checkpointing allows that only once."""

    def __init__(self, ctx: Any, saved_tensors: Sequence[Any]) -> None:
        self.ctx, self.saved_tensors = ctx, saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ctx, name)
