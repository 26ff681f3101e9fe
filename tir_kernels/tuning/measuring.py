"""What the measuring process does: checks a kernel, times it, and races the finalists. It keeps its operands."""

import statistics
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tir_kernels.bench import meters
from tir_kernels.bench.accuracy import errors, largest
from tir_kernels.bench.cases.contest import Calls, copies, rotate
from tir_kernels.compiler.store import Store, key
from tir_kernels.kinds.kind import Workload
from tir_kernels.specs import CPU, Kernel
from tir_kernels.tuning.forcing import forcing
from tir_kernels.tuning.problems import problem, ragged
from tir_kernels.tuning.tasks import Task

SAMPLES = 3  # of a trial
ROUNDS = 11  # of a race
AGREEMENT = 2**-5  # of the largest value: far above rounding, far below a lost tile

Laps = list[list[float]]  # seconds, for each workload and round

_prepared: dict[Workload, Calls] = {}
_errors: dict[Kernel, float] = {}


@cache
def device_of(task: Task) -> torch.device:
    return torch.device("cpu") if task.card == CPU else torch.device("cuda", torch.cuda.current_device())


@contextmanager
def running(task: Task, kernel: Kernel, store: Store) -> Iterator[None]:
    with meters.capturable(device_of(task)), forcing(task, kernel, store, device_of(task)) as target:
        yield
    if kernel.spec not in target.asked:
        raise ValueError(f"no call of a public operator has {kernel.spec} at these sizes on {task.card.name}")


def error_of(task: Task, kernel: Kernel, store: Store) -> float:
    """The kernel's largest error, as a multiple of the tolerance.

    Each kernel gets inputs of its own. Otherwise one that wrote nothing could pass, on the results that the kernel
    before it left in reused memory.
    """
    if kernel not in _errors:
        torch.manual_seed(zlib.crc32(key(kernel).encode()))
        with running(task, kernel, store):
            calls = (problem(workload, device_of(task)) for workload in ragged(kernel.spec))
            _errors[kernel] = max(max(errors(call.operator, call.formula, *call.inputs).values()) for call in calls)
    return _errors[kernel]


def _calls(workload: Workload, device: torch.device) -> Calls:
    call = problem(workload, device)
    if leaves := [x for x in call.inputs if isinstance(x, Tensor) and x.requires_grad]:
        output = call.operator(*call.inputs)
        return [partial(torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True)]
    rotated = call.streamed and device.type == "cuda"
    return rotate(call.operator, copies(call.inputs, call.streamed) if rotated else [call.inputs])


def prepare(task: Task, store: Store) -> None:
    """All that may be slow the first time, so that a candidate's own timeout can be short."""
    if all(workload in _prepared for workload in task.workloads):
        return
    device = device_of(task)
    if device.type == "cuda" and torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[1] / 2:
        _prepared.clear()
    error_of(task, task.baseline, store)
    for workload in task.workloads:
        with running(task, task.untuned(workload), store):
            _prepared[workload] = _calls(workload, device)
            _prepared[workload][0]()
    meters.synchronize()


def _sampler(task: Task, workload: Workload, kernel: Kernel, store: Store) -> meters.Sampler:
    """A function that measures the seconds of one call."""
    calls = _prepared[workload]

    def on_cpu() -> float:
        with running(task, kernel, store):
            return meters.wall_time(calls)() * 1e-3

    if task.card == CPU:
        return on_cpu
    with running(task, kernel, store):
        replay = meters.graph_time(calls)
    return lambda: replay() * 1e-6


def trial(task: Task, kernel: Kernel, store: Store) -> float | str:
    """Seconds, as the geometric mean over the workloads, or what is wrong with the kernel."""
    if not (error := error_of(task, kernel, store)) <= 1:
        return f"wrong: the error is {error:.3g} times the tolerance"
    with meters.capturable(device_of(task)):
        samplers = (_sampler(task, workload, kernel, store) for workload in task.workloads)
        return statistics.geometric_mean(statistics.median(sample() for _ in range(SAMPLES)) for sample in samplers)


def _agrees(task: Task, workload: Workload, kernel: Kernel, store: Store) -> bool:
    """Compares with the baseline at full size, where a missing barrier may show that the small checked inputs hide."""
    results = []
    for each in (kernel, task.untuned(workload)):
        with running(task, each, store):
            result = _prepared[workload][0]()
            results.append(result if isinstance(result, tuple) else (result,))
    return all(((x - y).abs() <= AGREEMENT * largest(y)).all() for x, y in zip(*results, strict=True))


def race(task: Task, kernels: list[Kernel], store: Store) -> dict[Kernel | None, Laps]:
    """The heuristic, as None, and those kernels that agree with it. They take turns, so drift hits all alike."""
    with meters.capturable(device_of(task)):
        agreeing = [each for each in kernels if all(_agrees(task, w, each, store) for w in task.workloads)]
        laps: dict[Kernel | None, Laps] = {each: [] for each in [None, *agreeing]}
        for workload in task.workloads:
            samplers = [(each, _sampler(task, workload, each or task.untuned(workload), store)) for each in laps]
            rounds = [{each: sample() for each, sample in samplers[:: (-1) ** n]} for n in range(ROUNDS)]
            for each, times in laps.items():
                times.append([turn[each] for turn in rounds])
    return laps
