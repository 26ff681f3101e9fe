"""Every trial and race, a line each, written as it ends. A run resumes from it, and a batch comes back in it."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from tir_kernels.compiler.listing import record_from_json
from tir_kernels.specs import Kernel
from tir_kernels.tuning.measuring import Laps
from tir_kernels.tuning.tasks import Task

VERSION = 1
NAME = "journal.jsonl"

Outcome = float | str  # seconds, or why the candidate was dropped
Race = dict[Kernel | None, Laps]


def drop_partial_line(path: Path) -> None:
    """Removes the half line that a process leaves if it is killed while it appends."""
    if path.exists() and (content := path.read_bytes()) and not content.endswith(b"\n"):
        with path.open("r+b") as file:
            file.truncate(content.rfind(b"\n") + 1)


class Journal:
    """A task's key covers the compiler's digest, so the times of another release are never taken for this one's."""

    def __init__(self, folder: Path, tasks: list[Task]) -> None:
        self.path = folder / NAME
        self.trials: dict[Task, dict[Kernel, Outcome]] = defaultdict(dict)
        self.races: dict[Task, Race] = {}  # the latest
        drop_partial_line(self.path)
        by_key = {task.key: task for task in tasks}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(LookupError, TypeError, ValueError):  # of other tasks, or damaged and so measured again
                row = json.loads(line)
                if row["version"] == VERSION:
                    self._take(by_key[row["task"]], row)

    def _take(self, task: Task, row: dict[str, Any]) -> None:
        def kernel(values: dict[str, Any]) -> Kernel:
            return task.kernel(record_from_json(task.baseline.spec.config_type, values))

        if "race" in row:
            self.races[task] = {config and kernel(config): laps for config, laps in row["race"]}
        else:
            self.trials[task][kernel(row["config"])] = row["outcome"]

    def _append(self, task: Task, **values: Any) -> None:
        row = {"version": VERSION, "task": task.key, **values}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self._take(task, row)

    def add_trial(self, task: Task, kernel: Kernel, outcome: Outcome) -> None:
        self._append(task, config=kernel.config.changed(), outcome=outcome)

    def add_race(self, task: Task, race: Race) -> None:
        self._append(task, race=[[kernel and kernel.config.changed(), laps] for kernel, laps in race.items()])

    def times(self, task: Task) -> dict[Kernel, float]:
        return {kernel: outcome for kernel, outcome in self.trials[task].items() if not isinstance(outcome, str)}
