#!/usr/bin/env python3
"""XGBoost's search against random search, on the spaces that `tuning_figures.py` timed. It needs no GPU.

Both start from nothing. A trial looks up the config's measured time, so many searches can be run on one measurement.
"""

import json
import math
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from matplotlib.figure import Figure
from rich.progress import track
from typer import Option

from tir_kernels.cli.options import plain_errors
from tir_kernels.compiler.listing import call_from_json
from tir_kernels.specs import Card, Kernel
from tir_kernels.tuning.search import Search, rivals
from tir_kernels.tuning.session import ROUND
from tir_kernels.tuning.tasks import Task

NAMES = "XGBoost", "random"
NEAR = 2  # percent


def read_space(space: dict[str, Any]) -> tuple[Task, dict[Kernel, float]]:
    """Seconds, or infinity for a config that was dropped."""
    task = Task(Card(*space["card"]), space["arch"], (call_from_json(space["call"]),))
    rows = {tuple(row[:-1]): row[-1] for row in (list(map(json.loads, line.split())) for line in space["rows"])}
    points = {task.kernel(c): tuple(getattr(c, name) for name in space["columns"][:-1]) for c in task.configs}
    if missing := sum(point not in rows for point in points.values()):
        raise ValueError(f"{missing} configs of {task} have no time: run tuning_figures.py again, for longer")
    return task, {kernel: (rows[point] or math.inf) * 1e-6 for kernel, point in points.items()}


def curve(search: Search, times: dict[Kernel, float], trials: int) -> list[float]:
    """After each trial, by how many percent the best so far is slower than the best of all."""
    while len(search.asked) < trials and (kernels := search.propose(ROUND)):
        search.learn({kernel: times[kernel] if times[kernel] < math.inf else "dropped" for kernel in kernels})
    tried = [times[kernel] for kernel in search.asked] + [math.inf] * trials
    return [100 * (best / min(times.values()) - 1) for best in accumulate(tried[:trials], min)]


def main(
    figures: Annotated[Path, typer.Argument(help="From tuning_figures.py.", exists=True, dir_okay=False)],
    plot: Annotated[Path | None, Option(help="The image to write.", dir_okay=False)] = None,
    trials: Annotated[int, Option(help="Of a search.", min=1)] = 64,
    repeats: Annotated[int, Option(help="Searches of each kind, each with its own seed.", min=1)] = 20,
) -> None:
    with plain_errors():
        spaces = [read_space(space) for space in json.loads(figures.read_bytes())["spaces"]]
    figure, steps = Figure(figsize=(11, 4), layout="constrained"), np.arange(1, trials + 1)
    for axes, (task, times) in zip(figure.subplots(1, len(spaces), squeeze=False)[0], spaces, strict=True):
        runs = []
        for seed in track(range(1, repeats + 1), "Searching", transient=True):
            np.random.seed(seed)  # the cost model's first guesses come from here
            runs.append([curve(search, times, trials) for search in rivals(task, seed)])
        typer.echo(f"{task}: {len(times)} configs, the best {min(times.values()) * 1e6:.1f} us")
        for name, curves in zip(NAMES, np.array(runs).swapaxes(0, 1), strict=True):
            low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0, method="higher")
            shown = ", ".join(f"{n}: {median[n - 1]:.1f}%" for n in steps if n.bit_count() == 1 and n >= 4)
            typer.echo(f"  {name}: {shown}; {(curves[:, -1] <= NEAR).sum()} of {repeats} end within {NEAR}%")
            axes.step(steps, median, where="post", label=f"{name}: median and quartiles")
            axes.fill_between(steps, low, high, step="post", alpha=0.2)
        axes.axhline(NEAR, color="black", linewidth=0.8, linestyle=":", label=f"{NEAR}%")
        axes.set(xlabel="trials", ylabel=f"% slower than the best of {len(times)} configs", ylim=(-0.5, 40))
        axes.set_title(f"{task}\n{task.card.name}, {task.arch}", loc="left", fontsize=10)
        axes.legend(frameon=False)
    if plot:
        figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    typer.run(main)
