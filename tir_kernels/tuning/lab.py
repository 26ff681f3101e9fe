"""Takes candidates, builds them in the background, and measures each as soon as it is built."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from tir_kernels.compiler.store import Store
from tir_kernels.specs import CPU, Card, Kernel
from tir_kernels.tuning import measuring
from tir_kernels.tuning.builders import Builders
from tir_kernels.tuning.child import Child, Failure, Result
from tir_kernels.tuning.forcing import companions
from tir_kernels.tuning.journal import Journal, Outcome, Race
from tir_kernels.tuning.tasks import Task

PREPARATION_SECONDS = 300  # for a task's operands and the heuristic's own kernel
# A candidate's timeout grows by this many times the baseline's time. It is called some ten times, so one that is up to
# twenty times slower is still measured.
SLOWEST = 200


def store_in(journal: Journal) -> Store:
    (folder := journal.path.with_name("kernels")).mkdir(exist_ok=True)
    return Store(folder)


def needs(task: Task, kernel: Kernel) -> list[Kernel]:
    """All that must be built before this kernel can be measured, itself last."""
    baseline = [task.untuned(workload) for workload in task.workloads]
    return [*baseline, *(other for each in (*baseline, kernel) for other in companions(task, each)), kernel]


class Lab:
    def __init__(self, journal: Journal, card: Card, jobs: int, timeout: float) -> None:
        self.journal, self.store, self.jobs, self.timeout = journal, store_in(journal), jobs, timeout
        # Spawned, since CUDA cannot be used after a fork. That takes seconds, so a GPU has a second one standing by.
        self.children = deque(Child() for _ in range(1 if card == CPU else 2))
        self.builders = Builders(self.store, card, jobs)
        self.pending: dict[tuple[Task, Kernel], list[Future[int | str]]] = {}
        self.faults: dict[Kernel, str] = {}  # a crash or hang costs a new process, so no other task tries that kernel
        self.abandoned: dict[Task, str] = {}  # not journalled: the cause lies with the machine more often than not

    def close(self) -> None:
        self.builders.close()
        for child in self.children:
            child.close()

    def _call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self.children[0].call(seconds, function, *arguments, self.store)
        except Failure:
            self.children.rotate()
            raise

    @property
    def backlog(self) -> int:
        return len({kernel for _, kernel in self.pending})

    def submit(self, task: Task, kernel: Kernel) -> None:
        for each in (task.baseline, kernel):
            if not (each in self.journal.trials[task] or (task, each) in self.pending or task in self.abandoned):
                self.pending[task, each] = [self.builders.submit(needed) for needed in needs(task, each)]

    def step(self, deadline: float) -> None:
        """Measures one candidate, or else waits for a build."""
        ready = next((pair for pair, builds in self.pending.items() if all(each.done() for each in builds)), None)
        if ready is None:
            building = {each for builds in self.pending.values() for each in builds if not each.done()}
            wait(building, min(max(deadline - time.monotonic(), 0), 1), FIRST_COMPLETED)
            return
        (task, kernel), builds = ready, [each.result() for each in self.pending.pop(ready)]
        try:
            self.journal.add_trial(task, kernel, self._outcome(task, kernel, builds))
        except Failure as failure:
            self.abandoned[task] = str(failure)
            self.pending = {pair: builds for pair, builds in self.pending.items() if pair[0] != task}

    def _limit(self, task: Task) -> float:
        baseline = self.journal.times(task).get(task.baseline)
        return PREPARATION_SECONDS if baseline is None else self.timeout + SLOWEST * baseline * len(task.workloads)

    def _outcome(self, task: Task, kernel: Kernel, builds: list[int | str]) -> Outcome:
        """Raises `Failure` if the fault is not the candidate's."""
        *others, spills = builds
        if failed := [each for each in others if isinstance(each, str)]:
            raise Failure(failed[0])
        if isinstance(spills, str):
            return spills
        if spills > int(others[0]) and kernel not in task.heuristic_kernels:
            return f"spills: {spills} bytes of registers"
        if kernel in self.faults and kernel != task.baseline:
            return self.faults[kernel]
        self._call(PREPARATION_SECONDS, measuring.prepare, task)
        try:
            outcome = self._call(self._limit(task), measuring.trial, task, kernel)
        except Failure as failure:
            outcome = self.faults[kernel] = str(failure)
        if isinstance(outcome, str) and kernel == task.baseline:
            raise Failure(f"the heuristic's own kernel is {outcome}")
        return outcome

    def drop_pending(self) -> None:
        self.pending.clear()
        self.builders.abandon()

    def race(self, task: Task, kernels: list[Kernel]) -> Race | None:
        """None if it fails, and the task is then abandoned."""
        builds = [self.builders.submit(needed) for kernel in kernels for needed in needs(task, kernel)]
        try:
            if failed := [result for each in builds if isinstance(result := each.result(), str)]:
                raise Failure(failed[0])
            self._call(PREPARATION_SECONDS, measuring.prepare, task)
            return self._call(self._limit(task) * (len(kernels) + 1), measuring.race, task, kernels)
        except Failure as failure:
            self.abandoned[task] = f"the final race {failure}"
            return None
