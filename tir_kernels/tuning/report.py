"""What a run found, as text."""

from collections import Counter
from collections.abc import Iterator

from tir_kernels.specs import Kernel
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.tasks import Task
from tir_kernels.tuning.verdict import gain, microseconds


def lines(tasks: list[Task], journal: Journal, winners: dict[Task, Kernel | None] | None) -> Iterator[str]:
    for task in tasks:
        trials, race = journal.trials[task], journal.races.get(task)
        dropped = Counter(outcome.partition(":")[0] for outcome in trials.values() if isinstance(outcome, str))
        yield str(task)
        yield "  " + ", ".join([f"{len(trials)} trials", *(f"{count} {why}" for why, count in dropped.items())])
        if race is None or winners is None:
            continue
        if winner := winners[task]:
            times = f"{microseconds(race, None):.1f} -> {microseconds(race, winner):.1f} us"
            yield f"  {times}, {gain(race, winner):.2f}x with {winner.config}"
        else:
            yield f"  {microseconds(race, None):.1f} us: the heuristic's config stays"


def refuse(abandoned: dict[Task, str]) -> None:
    if abandoned:
        raise ValueError("\n".join(f"{task} could not be tuned: {why}" for task, why in abandoned.items()))
