"""Checks and measures the cases of a suite. A peer that refuses, or a case that fails, costs only itself."""

import multiprocessing
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress

import torch

from tir_kernels import runtime
from tir_kernels.bench.cases import Case, Contest
from tir_kernels.bench.meters import Meter, capturable, race, synchronize
from tir_kernels.bench.results import FASTEST, OURS, Measurement, SuiteResult
from tir_kernels.bench.suites import Suite
from tir_kernels.compiler.toolkit import BuildError


def summarize(problem: Exception) -> str:
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:400]}"


def call_once(case: Case, device: torch.device) -> None:
    contest = case.prepare(device)
    with contest.setting():
        contest.ours[0]()


def build_ahead(cases: Iterable[Case], device: torch.device) -> None:
    """Builds the cases' kernels side by side. A failure is left for the measurement of its case to meet and report."""
    target = runtime.target_of(device)
    dry_run = runtime.DryRun(target.card, target.arch)
    with runtime.using(dry_run, device.type):
        for case in dict.fromkeys(cases):
            with suppress(Exception):
                call_once(case, device)
    with suppress(BuildError):
        target.build(kernel for kernel, _ in dry_run.launches)


def compete(contest: Contest, meter: Meter, result: Measurement) -> None:
    result.flops, result.notes = contest.flops, contest.check()
    if not result.notes["error"] <= 1:
        result.failure = f"the error is {result.notes['error']:.3g} times the tolerance"
    samplers = {OURS: meter.start(contest.ours)}
    for name, set_up in contest.peers.items():
        try:
            samplers[name] = meter.start(set_up())
        except Exception as refusal:
            result.refusals[name] = summarize(refusal)
    result.values = race(samplers, meter.rounds)


def measure(case: Case, meter: Meter, device: torch.device) -> tuple[Measurement, bool]:
    """The measurement, and whether this process can still use the device: a kernel's fault ends that for good."""
    result = Measurement(case.label)
    try:
        torch.manual_seed(0)
        with capturable(device):
            contest = case.prepare(device)
            with contest.setting():
                compete(contest, meter, result)
    except Exception as failure:
        result.failure = summarize(failure)
    try:
        synchronize()
    except RuntimeError as fault:
        result.failure = result.failure or summarize(fault)
        return result, False
    return result, True


class Runner:
    """Measures in this process and, once a fault has taken the device from it, in a fresh one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.worker: ProcessPoolExecutor | None = None

    def measure(self, case: Case, meter: Meter) -> Measurement:
        if self.worker is None:
            result, usable = measure(case, meter, self.device)
        else:
            try:
                result, usable = self.worker.submit(measure, case, meter, self.device).result()
            except BrokenExecutor as crash:
                result, usable = Measurement(case.label, failure=summarize(crash)), False
        if not usable:
            if self.worker:
                self.worker.shutdown()
            self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return result

    def run(self, suite: Suite) -> SuiteResult:
        measurements = [self.measure(case, suite.meter) for case in suite.cases]
        for case, measurement in zip(suite.cases, measurements, strict=True):
            measurement.groups = [name for name, members in suite.groups.items() if case in members]
            if suite.against_fastest:
                measurement.keep_fastest_peer()
        if suite.against_fastest:  # the worst first
            measurements.sort(key=lambda each: each.ratios.get(FASTEST, 0))
        return SuiteResult(suite.title, suite.meter.unit, measurements)
