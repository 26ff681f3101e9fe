"""What a call allocated and launched, written down so that a call of the same form can do just that again."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

guards: Any = torch._C._dynamo.guards  # what Inductor's code allocates and views with: it leaves out the dispatcher
reinterpret = guards._reinterpret_tensor


class Replayable(Protocol):
    def run(self, arguments: Sequence[Any]) -> Any: ...


MOST = 2048  # plans that are kept: a server sees ever new sequence lengths
PLANS: dict[Hashable, Replayable | None] = {}  # None for a form of call that cannot be replayed

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides
View = Callable[[Tensor], Tensor] | None  # None for the tensor itself


class Launch(NamedTuple):
    function: Callable[..., object]
    constants: list[Any]  # its arguments, with None in place of each tensor
    tensors: list[tuple[int, int, View]]  # each one's position in the arguments, its source, and how that is viewed


class Plan(NamedTuple):
    """A source is an index into the call's arguments followed by the allocations."""

    allocations: list[Callable[[], Tensor | None]]
    launches: list[Launch]
    results: list[tuple[int, Geometry | None]]  # each one's source, and its geometry if that is not the source's
    returns_tuple: bool

    def run(self, arguments: Sequence[Any]) -> Any:
        allocations, launches, results, returns_tuple = self
        sources = [*arguments]
        for allocate in allocations:
            sources.append(allocate())
        for function, constants, tensors in launches:
            values = constants.copy()
            for position, source, view in tensors:
                values[position] = view(sources[source]) if view else sources[source]
            function(*values)
        made = []
        for source, geometry in results:
            made.append(sources[source].as_strided(*geometry) if geometry else sources[source])
        return tuple(made) if returns_tuple else made[0]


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
    """For a call whose temporaries are large: a log would keep them all alive."""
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


def keep(key: Hashable, plan: Replayable | None) -> None:
    if len(PLANS) >= MOST:
        PLANS.clear()
    PLANS[key] = plan


def record(key: Hashable, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Makes the call, and keeps its plan under `key`, which must tell which of the arguments share an address."""
    current.log = log = Log([], [])
    try:
        result = function(*arguments)
        is_complete = current.log is log
    finally:
        current.log = None
    try:
        plan = _plan(log, arguments, result) if is_complete and log.launches else None
    except LookupError:
        plan = None
    keep(key, plan)
    return result


def _allocator(x: Tensor) -> Callable[[], Tensor]:
    sizes, strides = tuple(x.shape), x.stride()
    if x.is_cpu or torch.cuda.device_count() == 1:  # the quick way knows only the current device
        return partial(guards._empty_strided_cpu if x.is_cpu else guards._empty_strided_cuda, sizes, strides, x.dtype)
    return partial(torch.empty_strided, sizes, strides, dtype=x.dtype, device=x.device)


def _geometry_if_other(x: Tensor, source: Tensor) -> Geometry | None:
    if x is source or (x.shape == source.shape and x.stride() == source.stride()):
        return None
    return tuple(x.shape), x.stride()


def _view(x: Tensor, source: Tensor) -> View:
    if (dtype := x.dtype) != source.dtype:  # a boolean mask goes as bytes
        sizes, strides = tuple(x.shape), x.stride()
        return lambda tensor: reinterpret(tensor, sizes, strides).view(dtype)
    if (geometry := _geometry_if_other(x, source)) is None:
        return None
    sizes, strides = geometry
    return lambda tensor: reinterpret(tensor, sizes, strides)


def _plan(log: Log, arguments: Sequence[Any], result: Any) -> Plan:
    """Raises LookupError for a tensor that is not a view of an argument or of an allocation, from its start."""
    fresh = [x for x in log.allocations if x.numel()]
    sources = [*arguments, *fresh]
    allocations: list[Callable[[], Tensor | None]] = [_allocator(x) for x in fresh]
    source_at = {(x.data_ptr(), x.itemsize): n for n, x in enumerate(sources) if isinstance(x, Tensor)}

    launches = []
    for function, values in log.launches:
        constants, tensors = values.copy(), []
        for position, x in enumerate(values):
            if not isinstance(x, Tensor):
                continue
            if x.numel():
                source = source_at[x.data_ptr(), x.itemsize]
                constants[position] = None
                tensors.append((position, source, _view(x, sources[source])))
            else:
                with torch.inference_mode(False):  # the plan will run outside that mode too
                    constants[position] = _allocator(x)()
        launches.append(Launch(function, constants, tensors))

    results = []
    for x in result if isinstance(result, tuple) else (result,):
        if x is None or not x.numel():  # it has no address to be found by, and nothing writes it
            results.append((len(arguments) + len(allocations), None))
            allocations.append((lambda: None) if x is None else _allocator(x))
            continue
        source = source_at[x.data_ptr(), x.itemsize]
        results.append((source, _geometry_if_other(x, sources[source])))
    return Plan(allocations, launches, results, isinstance(result, tuple))
