#!/usr/bin/env python3
"""Tunes ten shapes outside the benchmark suites, and races each one's winner against its untuned kernel.

Then it times every config of two of them, for `search_curves.py`. With no GPU it rehearses on small shapes.
"""

import json
from contextlib import closing
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Option

from tir_kernels.bench.environment import describe
from tir_kernels.cli.options import parse_target, plain_errors
from tir_kernels.compiler.listing import call_to_json
from tir_kernels.specs import CPU, Attention, AttentionBackward, Gemm, Kernel, QuantizedMatmul
from tir_kernels.tuning import report, session, verdict
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.lab import Lab
from tir_kernels.tuning.tasks import Call, Task, tasks_for

HALF = "float16"
UNSEEN: list[Call] = [
    (Gemm(HALF), (1, 1536, 2560, 2048)),
    (Gemm(HALF), (1, 384, 11008, 4096)),
    (Gemm(HALF), (1, 96, 5120, 5120)),
    (Gemm(HALF), (1, 6000, 768, 3072)),
    (QuantizedMatmul(HALF), (1, 4, 5120, 13824)),
    (QuantizedMatmul(HALF), (1, 40, 11008, 4096)),
    (Attention(HALF, 64, 64), (8, 12, 12, 1500, 1500)),
    (Attention(HALF, 128, 128), (1, 28, 4, 700, 700)),
    (Attention(HALF, 128, 128, "cache"), (6, 28, 4, 1, 3000)),
    (AttentionBackward(HALF, 64, 64), (8, 12, 12, 1000, 1000)),
]
WHOLE = (0, 5)  # of those, the ones whose every config is timed


def small(spec: Any, sizes: tuple[int, ...]) -> Call:
    """For the CPU, which computes dq apart from dk and dv."""
    if len(sizes) == 4:
        return spec, (1, *(-(-size // 16) * 2 for size in sizes[1:3]), sizes[3] // 64 * 8)
    spec = AttentionBackward(HALF, gradients="kv") if isinstance(spec, AttentionBackward) else spec
    return spec, (1, 2, 1, *(-(-size // 8) for size in sizes[3:]))


def gain(task: Task, winner: Kernel | None, lab: Lab) -> dict[str, Any]:
    """From one more race, since the one that chose the winner flatters it. With no winner the kernel is the same."""
    race = lab.race(task, [winner]) if winner else lab.journal.races.get(task)
    row = {"shape": str(task), "trials": len(lab.journal.trials[task]), "config": winner and winner.config.changed()}
    if not race or winner not in race:
        lab.abandoned.setdefault(task, "it has no final race")
        return row
    return row | {"untuned_us": verdict.microseconds(race, None), "tuned_us": verdict.microseconds(race, winner)}


def space(task: Task, journal: Journal) -> dict[str, Any]:
    """Microseconds for each config, or null for one that was dropped."""
    times, kernels = journal.times(task), [task.kernel(config) for config in task.configs]
    fields = list(task.space.values)
    rows = [
        [*(int(getattr(k.config, name)) for name in fields), round(times[k] * 1e6, 2) if k in times else None]
        for k in kernels
        if k in journal.trials[task]
    ]
    facts = {"card": astuple(task.card), "arch": task.arch, "call": call_to_json(*task.calls[0])}
    return facts | {"columns": [*fields, "us"], "rows": [" ".join(map(json.dumps, row)) for row in rows]}


def main(
    out: Annotated[Path, typer.Argument(help="The JSON file to write.", dir_okay=False)],
    work: Annotated[Path, Option(help="Keeps candidates and trials, and resumes from them.")] = Path("build/tuning"),
    trials: Annotated[int, Option(help="For each shape.", min=1)] = 64,
    seconds: Annotated[float, Option(help="The time budget of the search, and again of the spaces.", min=0)] = 900,
    commit: Annotated[str | None, Option(help="The commit to record, where git cannot tell.")] = None,
) -> None:
    with plain_errors():
        target, limits = parse_target(None), session.Limits(trials, seconds)
        card = target.card
        tasks, _ = tasks_for([small(*call) if card == CPU else call for call in UNSEEN], card, target.arch)
        environment = {"card": "cpu"} if card == CPU else describe(torch.device("cuda", 0), commit)
        figures: dict[str, Any] = {"version": 1, "environment": environment}
        with session.working_in(work, tasks) as journal, closing(Lab(journal, card, limits.jobs, 3)) as lab:
            session.tune(tasks, lab, limits)
            winners = verdict.write_records(tasks, journal, limits.kernels, work / "records.json")
            typer.echo("\n".join(report.lines(tasks, journal, winners)))
            figures["unseen"] = [gain(task, winners.get(task), lab) for task in tasks]
            out.write_text(json.dumps(figures, indent=1), encoding="utf-8")
            whole = {tasks[n]: [tasks[n].kernel(config) for config in tasks[n].configs] for n in WHOLE}
            (work / "spaces").mkdir(exist_ok=True)
            lab.journal = Journal(work / "spaces", tasks)  # apart, or a resumed search would know every time
            session.try_all(whole, lab, session.Limits(seconds=seconds))
            figures["spaces"] = [space(task, lab.journal) for task in whole]
            out.write_text(json.dumps(figures, indent=1), encoding="utf-8")
        report.refuse(lab.abandoned)


if __name__ == "__main__":
    typer.run(main)
