"""Plans: what a call allocated and launched, recorded so that a later call of the same form can do just that again.

A call's form is all about it but its tensors' addresses and values (see `ops.replay`). A recording sees only the
allocations that are passed to `scratch` and the writes of `logged` functions. A replay leaves out any other write.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

guards: Any = torch._C._dynamo.guards  # what Inductor's code allocates and views with: it leaves out the dispatcher
reinterpret = guards._reinterpret_tensor

MOST_FORMS = 2048  # that are kept at once. Without a limit, a server's ever new lengths would fill the memory.
# By form of call: its `Plan`; for a call that needs a gradient, its `Shortcut` or `Passes`; None if it has no replay.
PLANS: dict[Hashable, Any] = {}

Pick = Callable[[list[Any]], Any]  # takes some of a plan's values


class Plan(NamedTuple):
    """It works on one list of values: the call's arguments, the allocations, the constants, and then the views."""

    allocations: list[Callable[[], Tensor]]
    constants: list[Any]
    views: list[tuple[int, Callable[[Tensor], Tensor]]]  # the value that each is a view of, and how to take it
    launches: list[tuple[Callable[..., object], Pick]]  # each function, and its arguments
    result: Pick

    def run(self, arguments: Sequence[Any]) -> Any:
        allocations, constants, views, launches, result = self
        values = [*arguments]
        for allocate in allocations:
            values.append(allocate())
        values += constants
        for source, view in views:
            values.append(view(values[source]))
        for function, pick in launches:
            function(*pick(values))
        return result(values)


class Log(NamedTuple):
    allocations: list[Tensor]
    launches: list[tuple[Callable[..., object], list[Any]]]


class Current(threading.local):
    log: Log | None = None  # of the call that this thread is recording


current = Current()


def scratch(tensor: Tensor) -> Tensor:
    """Notes a fresh tensor that only `logged` functions will write.

    A call that launches on any other temporary is never replayed, since a plan could not fill it again.
    """
    if current.log is not None:
        current.log.allocations.append(tensor)
    return tensor


def unplanned() -> None:
    """Ends the recording, so that the call gets no plan. For large temporaries, which a plan holds all at once."""
    current.log = None


def logged(function: Callable[..., object]) -> Callable[..., object]:
    """Makes `function` a launch that plans repeat. It is a kernel, or PyTorch calls that write into its arguments."""

    def launch(*arguments: Any) -> object:
        values = [_with_unit_stride(x) if isinstance(x, Tensor) else x for x in arguments]
        if current.log is not None:
            current.log.launches.append((function, values))
        return function(*values)

    return launch


def _with_unit_stride(x: Tensor) -> Tensor:
    """PyTorch gives a dimension of size 1 any stride, but a launcher checks that the stride along a dense row is 1."""
    strides = x.stride()
    if strides and strides[-1] != 1 and x.shape[-1] == 1:
        return x.as_strided(x.shape, (*strides[:-1], 1))
    return x


def keep(key: Hashable, plan: Any) -> None:
    if len(PLANS) >= MOST_FORMS:
        PLANS.clear()
    PLANS[key] = plan


def record(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Plan | None]:
    """Makes the call. Its plan holds only for calls in which arguments that shared an address still do."""
    current.log = log = Log([], [])
    try:
        result = function(*arguments)
        is_complete = current.log is log
    finally:
        current.log = None
    try:
        return result, _plan(log, arguments, result) if is_complete and log.launches else None
    except LookupError:
        return result, None


def _allocator(x: Tensor) -> Callable[[], Tensor]:
    sizes, strides = tuple(x.shape), x.stride()
    # Inductor's allocator is quicker, but takes no device: it allocates on the current one.
    if x.is_cpu or torch.cuda.device_count() == 1:
        return partial(guards._empty_strided_cpu if x.is_cpu else guards._empty_strided_cuda, sizes, strides, x.dtype)
    return partial(torch.empty_strided, sizes, strides, dtype=x.dtype, device=x.device)


def _view_like(x: Tensor, source: Tensor, is_result: bool) -> Callable[[Tensor], Tensor]:
    sizes, strides, dtype = tuple(x.shape), x.stride(), x.dtype
    if dtype != source.dtype:  # the kernels take a boolean mask as uint8
        return lambda tensor: reinterpret(tensor, sizes, strides).view(dtype)
    if is_result:  # `reinterpret` would hide from autograd that the result is a view
        return lambda tensor: tensor.as_strided(sizes, strides)
    return lambda tensor: reinterpret(tensor, sizes, strides)


def tuple_of(places: list[int]) -> Pick:
    """Picks the values at those places. For a single place, `itemgetter` would give the value bare."""
    return itemgetter(*places) if len(places) > 1 else lambda values: tuple([values[place] for place in places])


def _plan(log: Log, arguments: Sequence[Any], result: Any) -> Plan:
    """Raises LookupError for a tensor that is not a view of an argument or of an allocation, from its start."""
    results = result if isinstance(result, tuple) else (result,)
    launched = [x for _, values in log.launches for x in values]
    # An empty tensor has no address to be found by. Nothing writes it, so a fresh one will do.
    empty = {id(x): x for x in (*launched, *results) if isinstance(x, Tensor) and not x.numel()}
    fresh = [*(x for x in log.allocations if x.numel()), *empty.values()]
    constants = {id(x): x for x in (*launched, *results) if not isinstance(x, Tensor)}
    values = [*arguments, *fresh, *constants.values()]
    place_of = {id(x): n for n, x in enumerate(values)}
    owner_of = {(x.data_ptr(), x.itemsize): n for n, x in enumerate(values) if isinstance(x, Tensor)}
    views: list[tuple[int, Callable[[Tensor], Tensor]]] = []

    def place(x: Any, is_result: bool = False) -> int:
        if id(x) in place_of:
            return place_of[id(x)]
        source = values[owner := owner_of[x.data_ptr(), x.itemsize]]
        if (x.shape, x.stride(), x.dtype) == (source.shape, source.stride(), source.dtype):
            return owner
        views.append((owner, _view_like(x, source, is_result)))
        return len(values) + len(views) - 1

    launches = [(function, tuple_of([place(x) for x in launch])) for function, launch in log.launches]
    places = [place(x, is_result=True) for x in results]
    pick = tuple_of(places) if isinstance(result, tuple) else itemgetter(*places)
    return Plan([_allocator(x) for x in fresh], list(constants.values()), views, launches, pick)
