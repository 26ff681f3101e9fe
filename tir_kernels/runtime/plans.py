"""What a call allocated and launched, written down so that a call of the same form can do just that again."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

guards: Any = torch._C._dynamo.guards  # what Inductor's code allocates and views with: it leaves out the dispatcher

MOST = 2048  # plans that are kept: a server sees ever new sequence lengths
PLANS: dict[tuple[Any, ...], "Plan | None"] = {}  # None for a form of call that cannot be replayed

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides
View = Callable[[Tensor], Tensor] | None  # None for the tensor itself


class Plan(NamedTuple):
    same: list[tuple[int, int]]  # arguments that had one address, so that their views could not be told apart
    allocations: list[Callable[[], Tensor]]
    # A function, its arguments, and for each tensor among them: its position, its source and how that is viewed.
    launches: list[tuple[Callable[..., object], list[Any], list[tuple[int, int, View]]]]
    results: list[tuple[int, Geometry | None]]  # sources count the call's arguments, then the allocations

    def run(self, arguments: Sequence[Any]) -> Any:
        """One result is returned bare, and more as a tuple."""
        _, allocations, launches, results = self
        tensors = [*arguments]
        for allocate in allocations:
            tensors.append(allocate())
        for function, constants, slots in launches:
            values = constants.copy()
            for position, source, view in slots:
                values[position] = view(tensors[source]) if view else tensors[source]
            function(*values)
        if len(results) == 1 and not results[0][1]:
            return tensors[results[0][0]]
        made = tuple(tensors[source].as_strided(*view) if view else tensors[source] for source, view in results)
        return made if len(made) > 1 else made[0]


@dataclass
class Log:
    allocations: list[Tensor] = field(default_factory=list)
    launches: list[tuple[Callable[..., object], tuple[Any, ...]]] = field(default_factory=list)


class Current(threading.local):
    log: Log | None = None


_current = Current()


def scratch(tensor: Tensor) -> Tensor:
    """Notes a fresh tensor that only kernels will write. A call that launches on any other copy is never replayed."""
    if _current.log is not None:
        _current.log.allocations.append(tensor)
    return tensor


def unplanned() -> None:
    """For a call whose temporaries are large: a log would keep them all alive."""
    _current.log = None


def logged(function: Callable[..., object]) -> Callable[..., object]:
    def launch(*arguments: Any) -> object:
        if _current.log is not None:
            _current.log.launches.append((function, arguments))
        return function(*arguments)

    return launch


def record(key: tuple[Any, ...], function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Makes the call, and keeps its plan under `key`."""
    outer, log = _current.log, Log()
    _current.log = log
    try:
        result, whole = function(*arguments), _current.log is log
    finally:
        _current.log = outer
    if len(PLANS) >= MOST:
        PLANS.clear()
    try:
        PLANS[key] = _plan(log, arguments, result if isinstance(result, tuple) else (result,)) if whole else None
    except LookupError:
        PLANS[key] = None
    return result


def _geometry(x: Tensor) -> Geometry:
    return tuple(x.shape), x.stride()


def _allocator(x: Tensor) -> Callable[[], Tensor]:
    if x.is_cpu or torch.cuda.device_count() == 1:  # the quick way knows only the current device
        return partial(guards._empty_strided_cpu if x.is_cpu else guards._empty_strided_cuda, *_geometry(x), x.dtype)
    return partial(torch.empty_strided, *_geometry(x), dtype=x.dtype, device=x.device)


def _view(x: Tensor, source: Tensor) -> View:
    (sizes, strides), dtype, reinterpret = _geometry(x), x.dtype, guards._reinterpret_tensor
    if dtype != source.dtype:  # a boolean mask goes as bytes
        return lambda tensor: reinterpret(tensor, sizes, strides).view(dtype)
    return None if (sizes, strides) == _geometry(source) else lambda tensor: reinterpret(tensor, sizes, strides)


def _plan(log: Log, arguments: Sequence[Any], results: tuple[Tensor, ...]) -> Plan:
    """Raises LookupError for a tensor that is not a view of an argument or of an allocation, from its start."""
    allocations = [x for x in log.allocations if x.numel()]
    tensors = [*arguments, *allocations]
    places = {n: (x.data_ptr(), x.itemsize) for n, x in enumerate(tensors) if isinstance(x, Tensor) and x.numel()}
    owners = {place: n for n, place in places.items()}

    def argument(x: Tensor) -> tuple[int, View]:
        n = owners[x.data_ptr(), x.itemsize]
        return n, _view(x, tensors[n])

    def result(x: Tensor) -> tuple[int, Geometry | None]:
        n = owners[x.data_ptr(), x.itemsize]
        return n, None if _geometry(x) == _geometry(tensors[n]) else _geometry(x)

    if not log.launches:
        raise LookupError
    launches = []
    for function, values in log.launches:
        slots = [(n, *argument(x)) for n, x in enumerate(values) if isinstance(x, Tensor) and x.numel()]
        constants = [(None if x.numel() else _allocator(x)()) if isinstance(x, Tensor) else x for x in values]
        launches.append((function, constants, slots))
    same = [(n, owners[place]) for n, place in places.items() if owners[place] != n]
    return Plan(same, [_allocator(x) for x in allocations], launches, [result(x) for x in results])
