"""The short way for an eager call. Checks and choices cost more than a launch, so each form of call has them once."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tir_kernels.ops.library import PLAIN, is_observed
from tir_kernels.ops.tensors import VECTOR
from tir_kernels.runtime.plans import PLANS, record

Result = TypeVar("Result")
SCALARS = frozenset((bool, int, float, str))


def replayed(function: Callable[..., Result], *arguments: Any) -> Result:
    """function(*arguments). What it does may depend only on what `form_of` looks at."""
    if is_compiling() or is_observed() or (key := form_of(function, arguments)) is None:
        return function(*arguments)
    plan: Any = PLANS.get(key, False)
    if plan is None:
        return function(*arguments)
    if not plan or (plan.same and any(arguments[a].data_ptr() != arguments[b].data_ptr() for a, b in plan.same)):
        return record(key, function, arguments)
    return plan.run(arguments)


def form_of(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All about a call but its tensors' addresses and values. None for one that has to go the long way."""
    form: list[Any] = [function]
    for x in arguments:
        if x is None:
            form.append(None)
        elif (kind := type(x)) in PLAIN:
            if x.requires_grad and torch.is_grad_enabled():
                return None
            try:
                form += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR, x.is_neg()
            except RuntimeError:  # sparse or nested, which the checks will say
                return None
        elif kind in SCALARS:
            form += kind, x  # True equals 1, but is not accepted wherever 1 is
        elif kind is tuple and all(side is None or type(side) is int for side in x):
            form += kind, x
        else:
            return None
    first = arguments[0]
    if isinstance(first, Tensor) and first.dtype is torch.float32:
        form.append(torch.backends.cuda.matmul.fp32_precision)
    if torch._C._is_any_autocast_enabled():
        form += (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))
    return tuple(form)
