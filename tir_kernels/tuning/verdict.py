"""Which candidates are raced against the heuristic, and which of them become records."""

import math
from pathlib import Path
from statistics import geometric_mean, median

from tir_kernels.runtime import records
from tir_kernels.specs import Kernel
from tir_kernels.tuning.journal import Journal, Race
from tir_kernels.tuning.lab import Lab
from tir_kernels.tuning.tasks import Task

MARGIN = 1.02  # the least gain that is worth a record
FINALISTS = 2  # the fastest, and again the fastest of those within the limit of kernels

Gains = dict[Task, dict[Kernel, float]]  # the heuristic's time over the kernel's


def gain(race: Race, kernel: Kernel | None) -> float:
    return microseconds(race, None) / microseconds(race, kernel)


def microseconds(race: Race, kernel: Kernel | None) -> float:
    return geometric_mean(map(median, race[kernel])) * 1e6


def is_faster(race: Race, kernel: Kernel) -> bool:
    """Whether the kernel wins by the margin, is slower on no workload, and is ahead in all rounds but at most one.

    A kernel that is no faster would be ahead so often by chance once in 170 races.
    """
    ours, theirs = race[kernel], race[None]
    rounds = zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    return (
        gain(race, kernel) >= MARGIN
        and all(median(x) <= median(y) for x, y in zip(ours, theirs, strict=True))
        and sum(math.prod(x) >= math.prod(y) for x, y in rounds) <= 1
    )


def within_limit(gains: Gains, limit: int) -> Gains:
    """A spec's first call starts to build all its recorded kernels. So each spec gets at most `limit` new ones.

    The most useful go first. The heuristic's own, and those that other buckets' records keep in use, do not count.
    """
    kept: Gains = {}
    for spec, arch in {(task.baseline.spec, task.baseline.arch) for task in gains}:
        tasks = [task for task in gains if (task.baseline.spec, task.baseline.arch) == (spec, arch)]
        tuned = {records.bucket(task.sizes) for task in tasks}
        recorded = records.replacing(tasks[0].baseline, tasks[0].card).values()
        allowed = {*tasks[0].heuristic_kernels, *(record.kernel for record in recorded if record.bucket not in tuned)}
        for _ in range(limit):
            best = {task: max([1.0, *(g for k, g in gains[task].items() if k in allowed)]) for task in tasks}
            added = {k: math.prod(max(gains[t].get(k, 1) / best[t], 1) for t in tasks) for t in tasks for k in gains[t]}
            if max(added.values(), default=1) <= 1:
                break
            allowed.add(max(added, key=added.__getitem__))
        kept |= {task: {kernel: g for kernel, g in gains[task].items() if kernel in allowed} for task in tasks}
    return kept


def _best(gains: dict[Kernel, float], count: int) -> list[Kernel]:
    return sorted(gains, key=gains.__getitem__, reverse=True)[:count]


def run_races(tasks: list[Task], lab: Lab, limit: int) -> None:
    """The best of many noisy trials is partly luck, so only a fresh race decides."""
    gains: Gains = {}
    for task in tasks:
        if task.baseline in (times := lab.journal.times(task)) and task not in lab.abandoned:
            gains[task] = {kernel: times[task.baseline] / t for kernel, t in times.items() if t < times[task.baseline]}
    for task, allowed in within_limit(gains, limit).items():
        finalists = list(dict.fromkeys([*_best(gains[task], FINALISTS), *_best(allowed, FINALISTS)]))
        current = records.find(task.baseline, task.sizes, task.card)
        if current and current.kernel in lab.journal.times(task) and current.kernel not in finalists:
            finalists.append(current.kernel)
        if not {None, *finalists} <= set(lab.journal.races.get(task, ())) and (race := lab.race(task, finalists)):
            lab.journal.add_race(task, race)


def write_records(tasks: list[Task], journal: Journal, limit: int, path: Path) -> dict[Task, Kernel | None]:
    """Gives each raced task's winner, or None for the heuristic. An earlier record that raced and lost is removed."""
    races = {task: journal.races[task] for task in tasks if task in journal.races}
    gains = {task: {k: gain(race, k) for k in race if k and is_faster(race, k)} for task, race in races.items()}
    winners = {task: next(iter(_best(allowed, 1)), None) for task, allowed in within_limit(gains, limit).items()}
    settled, rows = [], []
    for task, kernel in winners.items():
        current = records.find(task.baseline, task.sizes, task.card)
        if kernel or (current and current.kernel in journal.trials[task]):
            settled.append(task.record(task.baseline))
        if kernel:
            notes = {"measured": [list(sizes) for _, sizes in task.calls], "gain": round(gains[task][kernel], 3)}
            rows.append(task.record(kernel).to_json() | notes)
    records.update(path, settled, rows)
    return winners
