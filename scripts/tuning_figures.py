#!/usr/bin/env python3
"""The tuner's two figures, and records for any benchmark suites, from one run within one time budget.

OUT/figures.json and figures.png: ten shapes outside the suites, tuned against untuned; XGBoost against random search.
OUT/records.json: the records of the suites, as schedules/tuned/ holds them.
"""

import json
import math
import shutil
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from typer import Option

from tir_kernels.bench.cases import AttentionCase, Case, DecodeCase, MatmulCase, QuantizedCase
from tir_kernels.bench.environment import describe
from tir_kernels.bench.suites import SUITES
from tir_kernels.cli.bench import select
from tir_kernels.cli.options import parse_target, plain_errors
from tir_kernels.ops.checks import NAMES
from tir_kernels.specs import CPU, Attention, AttentionBackward, Card, Gemm, Kernel, QuantizedMatmul
from tir_kernels.tuning import report, session, verdict
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.lab import Lab
from tir_kernels.tuning.tasks import Call, Task, plan

if TYPE_CHECKING:
    from tir_kernels.tuning.search import Search

HALF = "float16"
UNSEEN: list[Call] = [  # the first is the shape of the curves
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


def small(spec: Any, sizes: tuple[int, ...]) -> Call:
    """For a rehearsal on the CPU, which computes dq apart from dk and dv."""
    if len(sizes) == 4:
        return spec, (1, *(-(-size // 16) * 2 for size in sizes[1:3]), sizes[3] // 64 * 8)
    spec = AttentionBackward(HALF, gradients="kv") if isinstance(spec, AttentionBackward) else spec
    return spec, (1, 2, 1, *(-(-size // 8) for size in sizes[3:]))


def call_of(case: Case) -> Call:
    """What the case's operator asks for."""
    match case:
        case MatmulCase(m, n, k, layout, dtype, tf32, autocast=False):
            a, b = (math.gcd(16, length * dtype.itemsize) for length in (m, n))
            deep, across = math.gcd(16, k * dtype.itemsize), (layout[0] == "T", layout[1] == "N")
            alignments = a if across[0] else deep, b if across[1] else deep
            return Gemm(NAMES[dtype], None, None, *across, None, None, *alignments, tf32), (1, m, n, k)
        case AttentionCase(batch, heads, length, dim, window=None, bias=bias, backward=backward, dtype=dtype):
            spec = (AttentionBackward if backward else Attention)(NAMES[dtype], dim, dim, mask=HALF if bias else None)
            return spec, (batch, heads, heads, length, length)
        case DecodeCase(batch, length, heads, key_heads, dim, dtype):
            return Attention(NAMES[dtype], dim, dim, "cache"), (batch, heads, key_heads, 1, length)
        case QuantizedCase(m, n, k, form):
            name = NAMES[form.dtype]
            return QuantizedMatmul(name, None, None, form.bits, form.group_size, form.zero_points, name), (1, m, n, k)
    raise ValueError(
        f"{case.label} cannot be tuned from its suite: record its calls, and use `tir-kernels tune --list`"
    )


def tasks_for(calls: list[Call], card: Card, archs: list[str]) -> list[Task]:
    """Two architectures may give a call the same kernel, which is then tuned once."""
    calls = [small(*call) if card == CPU else call for call in calls]
    planned = [task for arch in archs for task in plan(calls, card, arch)[0]]
    return list({task.record(task.usual): task for task in planned}.values())


def gains(winners: dict[Task, Kernel | None], lab: Lab) -> list[dict[str, Any]]:
    """From one more race, since the one that chose the winners flatters them. With no record the kernel is the same."""
    rows = []
    for task, winner in winners.items():
        race = lab.race(task, [winner]) if winner else lab.journal.races[task]
        if race and winner in race:
            times = {"untuned_us": verdict.microseconds(race, None), "tuned_us": verdict.microseconds(race, winner)}
            config, trials = winner and str(winner.config), len(lab.journal.trials[task])
            rows.append({"shape": str(task), "trials": trials, **times, "gain": verdict.gain(race, winner)})
            rows[-1]["config"] = config
    return rows


def curves(searches: list["Search"], journal: Journal) -> dict[str, Any]:
    """The best time so far after each trial. A candidate that was dropped is a trial too."""
    task, runs = searches[0].task, {}
    times = {kernel: seconds * 1e6 for kernel, seconds in journal.times(task).items()}
    for search in searches:
        tried = [times.get(kernel, math.inf) for kernel in search.asked if kernel in journal.trials[task]]
        runs.setdefault("xgboost" if search.model else "random", []).append(list(accumulate(tried, min)))
    count = min(len(run) for group in runs.values() for run in group)
    cut = {name: [[None if t == math.inf else t for t in run[:count]] for run in group] for name, group in runs.items()}
    facts = {"shape": str(task), "arch": task.usual.arch, "space": len(task.configs), "measured": len(times)}
    return facts | {"best_us": min(times.values(), default=None), "untuned_us": times.get(task.usual), "runs": cut}


def plot(figures: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.5), layout="constrained")
    (bars, lines), rows, search = figure.subplots(1, 2), figures["unseen"], figures["search"]
    labels = [row["shape"].replace("dtype=float16, ", "").replace("(dtype=float16)", "") for row in rows]
    bars.bar_label(bars.barh(labels, [row["gain"] for row in rows]), fmt="%.2fx", padding=2, fontsize=8)
    bars.axvline(1, color="black", linewidth=0.8)
    bars.invert_yaxis()
    bars.margins(x=0.12)
    bars.tick_params(labelsize=7)
    bars.set_title("Untuned time over tuned", loc="left", fontsize=10)
    for colour, (name, runs) in enumerate(search["runs"].items()):
        for number, run in enumerate(runs):
            excess = [math.nan if t is None else 100 * (t / search["best_us"] - 1) for t in run]
            lines.step(range(1, len(run) + 1), excess, f"C{colour}", where="post", label=None if number else name)
    lines.axhline(2, color="black", linewidth=0.8, linestyle=":", label="2%")
    lines.set_yscale("symlog", linthresh=10)
    lines.set(xlabel="trials", ylabel=f"% slower than the best of {search['measured']} measured", ylim=(-0.5, None))
    lines.set_title(f"{search['shape']}: {search['space']} configs", loc="left", fontsize=10)
    lines.legend(frameon=False)
    figure.suptitle(figures["environment"]["card"])
    figure.savefig(path, dpi=130)


def failures(lab: Lab) -> str:
    return "\n".join(f"{task} could not be tuned: {why}" for task, why in lab.abandoned.items())


def main(
    out: Annotated[Path, typer.Argument(file_okay=False)],
    work: Annotated[Path, Option(help="Keeps candidates and trials, and resumes from them.")] = Path("build/tuning"),
    suite: Annotated[list[str] | None, Option(help="Also tune this suite's shapes, or a pattern's.")] = None,
    arch: Annotated[list[str] | None, Option(help="Of the suites; the figures take the first.")] = None,
    seconds: Annotated[float, Option(help="The time budget.", min=0)] = 600,
    trials: Annotated[int, Option(help="For each shape.", min=1)] = 256,
    curve: Annotated[int, Option(help="Trials of each curve.", min=1)] = 64,
    repeats: Annotated[int, Option(help="Curves of each kind.", min=1)] = 1,
    kernels: Annotated[int, Option(help="The most that the suites' records add to a spec.", min=0)] = 1,
    timeout: Annotated[float, Option(help="Seconds after which a candidate counts as hung.", min=1)] = 3,
    commit: Annotated[str | None, Option(help="The commit to record, where git cannot tell.")] = None,
) -> None:
    with plain_errors():
        target = parse_target(None)
        card, archs = target.card, arch or [target.arch]
        unseen = tasks_for(UNSEEN, card, archs[:1])
        cases = [case for name in (select(suite, SUITES) if suite else ()) for case in SUITES[name].cases]
        shipped = tasks_for([call_of(case) for case in cases], card, archs)
        tasks = list(dict.fromkeys([*unseen, *shipped]))
        limits = session.Limits(trials, seconds - session.RACE_SECONDS * len(unseen), timeout=timeout)
        out.mkdir(parents=True, exist_ok=True)
        with session.working_in(work, tasks) as journal, closing(Lab(journal, card, limits.jobs, timeout)) as lab:
            session.start_seeds(tasks, lab)
            pool = session.pool_for(tasks, journal)
            from tir_kernels.tuning.search import rivals

            pool.apart = {search: curve for seed in range(repeats) for search in rivals(unseen[0], seed + 1)}
            session.search_all(pool, lab, limits)
            if unseen[0] in lab.abandoned or not journal.path.exists():
                raise ValueError(failures(lab) or "the time ran out before any trial")
            winners = {}
            for group, limit, path in ((shipped, kernels, out / "records.json"), (unseen, 4, work / "unseen.json")):
                verdict.run_races(group, lab, limit)
                winners |= verdict.write_records(group, journal, limit, path)
            shutil.copy(journal.path, out)
            typer.echo("\n".join(report.lines(tasks, journal, {task: winners.get(task) for task in tasks})))
            figures = {
                "version": 1,
                "environment": {"card": "cpu"} if card == CPU else describe(torch.device("cuda", 0), commit),
                "unseen": gains({task: winners[task] for task in unseen if task in winners}, lab),
                "search": curves(list(pool.apart), journal),
                "abandoned": {str(task): reason for task, reason in lab.abandoned.items()},
            }
        (out / "figures.json").write_text(json.dumps(figures, indent=1), encoding="utf-8")
        (out / "records.json.lock").unlink(missing_ok=True)
        plot(figures, out / "figures.png")
        if lab.abandoned:
            raise ValueError(failures(lab))


if __name__ == "__main__":
    typer.run(main)
