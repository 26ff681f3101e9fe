"""Runs many searches at once on the local device, so that the cores build while the device measures."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tir_kernels.specs import Kernel
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.lab import Lab
from tir_kernels.tuning.tasks import Task
from tir_kernels.tuning.verdict import run_races

if TYPE_CHECKING:
    from tir_kernels.tuning.search import Search

CORES = len(os.sched_getaffinity(0))
ROUND = 4  # candidates that a search proposes at a time
RACE_SECONDS = 0.3  # of the budget, kept for each workload's final race


@dataclass(frozen=True)
class Limits:
    trials: int = 64  # for each task
    seconds: float = float("inf")
    kernels: int = 4  # that a spec gains
    timeout: float = 10  # seconds, for one candidate
    jobs: int = CORES
    start: float = field(default_factory=time.monotonic)

    def deadline(self, tasks: list[Task]) -> float:
        """Of the search."""
        races = RACE_SECONDS * sum(len(task.workloads) for task in tasks)
        return self.start + max(self.seconds - races, self.seconds / 2)


@contextmanager
def working_in(folder: Path, tasks: list[Task]) -> Iterator[Journal]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise ValueError(
            f"another run is tuning in {folder}: wait for it, or name another folder with --work"
        ) from None
    with lock:
        yield Journal(folder, tasks)


def progress_bar() -> Progress:
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))


class Pool:
    """Searches that start from their seeds and the journal, and each try what the others have built for their spec."""

    def __init__(self, journal: Journal, searches: list["Search"]) -> None:
        self.journal, self.searches = journal, searches
        for search in searches:
            search.asked |= dict.fromkeys([*search.task.seeds, *journal.trials[search.task]])

    def waiting(self, search: "Search") -> list[Kernel]:
        trials = self.journal.trials[search.task]
        return [kernel for kernel in search.asked if kernel not in trials]

    def learn(self, search: "Search") -> None:
        trials = self.journal.trials[search.task]
        search.learn({kernel: trials[kernel] for kernel in search.asked if kernel in trials})

    def propose(self, search: "Search", count: int) -> list[tuple[Task, Kernel]]:
        self.learn(search)
        kernels = search.propose(count)
        shared = [(other, k) for k in kernels for other in self.searches if other.admits(k) and k not in other.asked]
        for other, kernel in shared:
            other.asked[kernel] = None
        return [*((search.task, kernel) for kernel in kernels), *((other.task, kernel) for other, kernel in shared)]


def pool_for(tasks: list[Task], journal: Journal) -> Pool:
    try:
        from tir_kernels.tuning import search
    except ModuleNotFoundError as error:
        raise ValueError(f"searching needs {error.name}, which is not installed; only --measure does not") from None
    return Pool(journal, search.searches_for(tasks, search.open_database(journal.path.parent)))


def tune(tasks: list[Task], lab: Lab, limits: Limits) -> None:
    """Leaves the trials and the final races in the lab's journal."""
    for task in tasks:  # first of all, so that the seeds build while MetaSchedule loads
        for kernel in task.seeds:
            lab.submit(task, kernel)
    search_all(pool_for(tasks, lab.journal), lab, limits)
    run_races(tasks, lab, limits.kernels)


def try_all(candidates: dict[Task, list[Kernel]], lab: Lab, limits: Limits) -> None:
    """The tasks take turns, so that all have their share if the time runs out."""
    turns = [(n, task, kernel) for task, kernels in candidates.items() for n, kernel in enumerate(kernels)]
    for _, task, kernel in sorted(turns, key=lambda turn: turn[0]):
        lab.submit(task, kernel)
    deadline, total = limits.deadline(list(candidates)), len(lab.pending)
    with progress_bar() as progress:
        bar = progress.add_task("Measuring", total=total)
        while lab.pending and time.monotonic() < deadline:
            lab.step(deadline)
            progress.update(bar, completed=total - len(lab.pending))
    lab.drop_pending()


def search_all(pool: Pool, lab: Lab, limits: Limits) -> None:
    deadline, goal = limits.deadline([search.task for search in pool.searches]), limits.trials

    def wants_candidates(search: "Search") -> bool:
        """A search that ran far ahead of its results would learn nothing from them."""
        ahead = max(ROUND, 2 * lab.jobs // len(pool.searches) - ROUND)
        ended = search.exhausted or len(search.asked) >= goal or search.task in lab.abandoned
        return not ended and len(pool.waiting(search)) <= ahead

    with progress_bar() as progress:
        bar = progress.add_task("Tuning", total=goal * len(pool.searches))
        while time.monotonic() < deadline:
            if lab.backlog < 1.5 * lab.jobs and (wanting := list(filter(wants_candidates, pool.searches))):
                search = min(wanting, key=lambda each: len(each.asked))
                for task, kernel in pool.propose(search, min(ROUND, goal - len(search.asked))):
                    lab.submit(task, kernel)
            elif lab.pending:
                lab.step(deadline)
            else:
                break
            done = (min(len(each.asked), len(pool.journal.trials[each.task]), goal) for each in pool.searches)
            progress.update(bar, completed=sum(done))
    lab.drop_pending()
    for search in pool.searches:
        pool.learn(search)
