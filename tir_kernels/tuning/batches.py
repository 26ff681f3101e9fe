"""A round of candidates as source files, to be linked and measured on a machine that has the card but no TVM."""

import json
import warnings
from contextlib import closing
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path

from tir_kernels.compiler import listing
from tir_kernels.compiler.batch import Outputs, build_all
from tir_kernels.compiler.store import compiler_digest, replace_file
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.specs import Card, Kernel
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.lab import Lab, needs, store_in
from tir_kernels.tuning.session import ROUND, Limits, Pool, try_all, working_in
from tir_kernels.tuning.tasks import Task
from tir_kernels.tuning.verdict import run_races

VERSION = 1
NAME = "batch.json"

Batch = dict[Task, list[Kernel]]


def export(pool: Pool, size: int, limits: Limits) -> int:
    """Emits up to `size` more candidates for each task. Gives the number of trials that await measuring."""
    journal = pool.journal
    goals = {search: min(len(journal.trials[search.task]) + size, limits.trials) for search in pool.searches}
    for search in pool.searches:
        pool.learn(search)
    while wanting := [search for search, goal in goals.items() if len(search.asked) < goal and not search.exhausted]:
        search = min(wanting, key=lambda each: len(each.asked))
        pool.propose(search, min(ROUND, goals[search] - len(search.asked)))
    batch = {search.task: pool.waiting(search) for search in pool.searches}
    outputs = Outputs(store_in(journal), frozenset({"cuda"}))
    wanted = {needed for task, kernels in batch.items() for kernel in kernels for needed in needs(task, kernel)}
    failures = build_all(outputs, [kernel for kernel in wanted if outputs.lacking(kernel)], limits.jobs)
    for task, kernel in [(task, kernel) for task, kernels in batch.items() for kernel in kernels]:
        if failed := [failures[needed] for needed in needs(task, kernel)[:-1] if needed in failures]:
            raise BuildError(failed[0])
        if kernel in failures:
            journal.add_trial(task, kernel, f"unbuilt: {failures[kernel][:600]}")
            batch[task].remove(kernel)
    _write(journal.path.with_name(NAME), batch)
    return sum(map(len, batch.values()))


def _write(path: Path, batch: Batch) -> None:
    rows = [
        {
            "card": astuple(task.card),
            "arch": task.arch,
            "calls": [listing.call_to_json(*call) for call in task.calls],
            "configs": [kernel.config.changed() for kernel in kernels],
        }
        for task, kernels in batch.items()
    ]
    replace_file(path, json.dumps({"version": VERSION, "compiler": compiler_digest(), "tasks": rows}).encode())


def _read(path: Path) -> Batch:
    if not path.is_file():
        raise ValueError(f"{path.parent} holds no batch: write one with --export, and copy the whole folder")
    try:
        document, batch = json.loads(path.read_bytes()), {}
        if document["version"] != VERSION:
            raise ValueError(f"it has version {document['version']}, and this release reads version {VERSION}")
        if document["compiler"] != compiler_digest():
            if not find_spec("tvm"):
                raise ValueError("another release of tir-kernels emitted its kernels, and there is no TVM here")
            warnings.warn(f"another release emitted the kernels of {path}: they are emitted again", stacklevel=1)
        for row in document["tasks"]:
            task = Task(Card(*row["card"]), row["arch"], tuple(map(listing.call_from_json, row["calls"])))
            config_type = task.baseline.spec.config_type
            batch[task] = [task.kernel(listing.record_from_json(config_type, values)) for values in row["configs"]]
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be measured ({error}): export it again") from None
    return batch


def measure(folder: Path, card: Card, limits: Limits) -> tuple[list[Task], Journal, dict[Task, str]]:
    """Gives the tasks, their journal, and why any was abandoned."""
    batch = _read(folder / NAME)
    tasks = list(batch)
    if foreign := [task.card for task in tasks if task.card != card]:
        described = ":".join(map(str, astuple(card)))
        raise ValueError(f"the batch is for {foreign[0].name}, not this card: export it with --card '{described}'")
    with working_in(folder, tasks) as journal, closing(Lab(journal, card, limits.jobs, limits.timeout)) as lab:
        try_all(batch, lab, limits)
        run_races(tasks, lab, limits.kernels)
        return tasks, journal, lab.abandoned
