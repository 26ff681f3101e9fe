"""Ways to measure a contestant. Each sets up once and returns a function that takes one sample."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from tir_kernels.bench.cases import Calls

Sampler = Callable[[], float]

REPLAY_MICROSECONDS = 2000  # a graph holds about this much work, so that its launch and the timer's steps vanish
HOST_CALLS = 200  # too few to fill the launch queue, which would make the host wait for the device
STEPS = 5  # in a row, so that the host runs ahead of the device as it does in a training loop
MIB = 2**20


@dataclass(frozen=True)
class Meter:
    unit: str
    start: Callable[[Calls], Sampler]
    rounds: int = 7


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def capturable(device: torch.device) -> Iterator[None]:
    """Prepare and measure a contest in here. The default stream cannot be captured, and autograd runs a backward pass
    on the stream of its forward pass, so both must be on the stream that is.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.stream(capture_stream(device)):
        yield


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def elapsed(call: Callable[[], object]) -> float:
    """Microseconds on the device."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def graph_time(calls: Calls) -> Sampler:
    """Microseconds a call, with no launch overhead."""
    calls[0]()
    synchronize()
    repeats = len(calls) * math.ceil(REPLAY_MICROSECONDS / (max(elapsed(calls[0]), 1) * len(calls)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for index in range(repeats):
            calls[index % len(calls)]()

    # The graph holds only addresses. The default argument keeps alive the operands that are there.
    def sample(operands: Calls = calls) -> float:
        graph.replay()  # the device is still busy with this one while the timed one is launched
        return elapsed(graph.replay) / repeats

    return sample


def host_time(calls: Calls) -> Sampler:
    """Microseconds until an eager call returns."""
    call = calls[0]
    call()

    def sample() -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        return (time.perf_counter() - start) * 1e6 / HOST_CALLS

    return sample


def wall_time(calls: Calls) -> Sampler:
    """Milliseconds until an eager call's work is done."""
    calls[0]()

    def sample() -> float:
        synchronize()
        start = time.perf_counter()
        calls[0]()
        synchronize()
        return (time.perf_counter() - start) * 1e3

    return sample


def step_time(calls: Calls) -> Sampler:
    """Microseconds for each of several eager calls in a row, until the work of all is done."""

    def sample() -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            calls[0]()
        synchronize()
        return (time.perf_counter() - start) * 1e6 / STEPS

    sample()
    return sample


def requested_bytes(statistic: str) -> int:
    """What was asked for, before the allocator rounded it up."""
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"])


def peak_memory(calls: Calls) -> Sampler:
    """The most MiB that a call holds at once, its results included."""
    calls[0]()

    def sample() -> float:
        torch.cuda.reset_peak_memory_stats()
        before = requested_bytes("current")
        calls[0]()
        return (requested_bytes("peak") - before) / MIB

    return sample


def kept_memory(calls: Calls) -> Sampler:
    """MiB that stay allocated for as long as a call's result lives."""
    calls[0]()

    def sample() -> float:
        before = requested_bytes("current")
        _result = calls[0]()
        return (requested_bytes("current") - before) / MIB

    return sample


GRAPH_TIME = Meter("us", graph_time)
HOST_TIME = Meter("us", host_time)
WALL_TIME = Meter("ms", wall_time)
STEP_TIME = Meter("us", step_time, rounds=21)  # a host's times scatter more than a device's
PEAK_MEMORY = Meter("MiB", peak_memory, rounds=1)
KEPT_MEMORY = Meter("MiB", kept_memory, rounds=1)


def race(samplers: dict[str, Sampler], rounds: int = 7) -> dict[str, float]:
    """Each contestant's median. They take turns, so that a drifting clock hits all alike."""
    samples = [{name: sample() for name, sample in samplers.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in samples) for name in samplers}
