"""`tir-kernels bench`. PyTorch and matplotlib are imported where they are used, so that `--help` is quick."""

import fnmatch
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tir_kernels.bench.results import Report
from tir_kernels.bench.tables import figures_table, suite_table


def select(patterns: list[str] | None, names: Collection[str]) -> list[str]:
    for pattern in patterns or ():
        if not fnmatch.filter(names, pattern):
            raise typer.BadParameter(f"no suite matches {pattern!r}; choose from {', '.join(names)}")
    return list(dict.fromkeys(name for pattern in patterns or ["*"] for name in fnmatch.filter(names, pattern)))


def measured(patterns: list[str] | None, commit: str | None, json: Path | None, console: Console) -> Report:
    import torch

    from tir_kernels.bench.environment import describe
    from tir_kernels.bench.runner import Runner, build_ahead
    from tir_kernels.bench.suites import SUITES

    names = select(patterns, SUITES)
    if not torch.cuda.is_available():
        raise typer.BadParameter("the suites need a CUDA GPU, and PyTorch finds none; --load shows a saved run")
    device = torch.device("cuda", torch.cuda.current_device())
    report, runner = Report(describe(device, commit)), Runner(device)
    build_ahead((case for name in names for case in SUITES[name].cases), device)
    for name in names:
        report.suites[name] = runner.run(SUITES[name])
        if json:
            report.save(json)
        console.print(suite_table(name, report.suites[name]))
    return report


def loaded(patterns: list[str] | None, path: Path, json: Path | None, console: Console) -> Report:
    try:
        report = Report.load(path)
    except (ValueError, KeyError, TypeError) as problem:
        raise typer.BadParameter(f"{path} was not written by --json: {problem!r}") from problem
    report.suites = {name: report.suites[name] for name in select(patterns, report.suites)}
    if json:
        report.save(json)
    for name, suite in report.suites.items():
        console.print(suite_table(name, suite))
    return report


def list_suites(console: Console) -> None:
    from tir_kernels.bench.suites import SUITES

    for name, suite in SUITES.items():
        console.print(f"{name:20} {suite.title}")


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help="Names, or patterns such as 'gemm*'.", show_default="all")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results here, after each suite.", dir_okay=False)] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the ratios in this .png or .svg.", dir_okay=False)] = None,
    load: Annotated[
        Path | None, typer.Option(help="Show a saved run instead; needs no GPU.", exists=True, dir_okay=False)
    ] = None,
    commit: Annotated[str | None, typer.Option(help="The commit to record, where git cannot tell.")] = None,
    list_only: Annotated[bool, typer.Option("--list", help="List the suites and exit.")] = False,
) -> None:
    """Time the operators beside their peers. Exits with 1 if a case failed or a peer refused."""
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # a log need not fold its tables
    if list_only:
        list_suites(console)
        return
    report = loaded(suites, load, json, console) if load else measured(suites, commit, json, console)
    console.print(figures_table(report))
    console.print(", ".join(f"{name} {value}" for name, value in report.environment.items()))
    for problem in report.problems:
        console.print(problem, style="red")
    if plot:
        from tir_kernels.bench.plot import plot as draw

        try:
            draw(report, plot)
        except ValueError as problem:
            raise typer.BadParameter(str(problem), param_hint="--plot") from problem
    if report.problems:
        raise typer.Exit(1)
