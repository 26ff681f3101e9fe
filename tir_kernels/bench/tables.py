"""A report as tables for the terminal."""

from rich import box
from rich.table import Table

from tir_kernels.bench.results import Measurement, Report, SuiteResult


def cell(measurement: Measurement, contestant: str, *, rate: bool) -> str:
    if contestant not in measurement.values:
        return "refuses" if contestant in measurement.refusals else ""
    value, ratios = measurement.values[contestant], measurement.ratios
    flops = f" ({measurement.flops / value / 1e6:.0f})" if rate and measurement.flops else ""
    return f"{value:.1f}{flops}" + (f" {ratios[contestant]:.2f}x" if contestant in ratios else "")


def suite_table(name: str, suite: SuiteResult) -> Table:
    """The error is a share of the tolerance. A ratio is the peer's value over ours."""
    rate = suite.unit == "us" and any(m.flops for m in suite.measurements)
    title = f"{name}: {suite.title}. {suite.unit}{' (TFLOP/s)' * rate}"
    table = Table("case", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    notes = list(dict.fromkeys(note for m in suite.measurements for note in m.notes))
    for column in (*suite.contestants, *notes):
        table.add_column(column, justify="right")
    for m in suite.measurements:
        values = (cell(m, contestant, rate=rate) for contestant in suite.contestants)
        noted = (f"{m.notes[note]:.2f}" if note in m.notes else "" for note in notes)
        table.add_row(m.label + " FAILED" * bool(m.failure), *values, *noted, style="red" if m.failure else None)
    return table


def figures_table(report: Report) -> Table:
    title = "The peer's value over ours: above 1, ours is ahead"
    table = Table("suite", "cases", "peer", "geometric mean", "worst", title=title, box=box.SIMPLE_HEAD)
    for name, suite in report.suites.items():
        for figure in suite.figures:
            cases = figure.group + f" ({figure.cases} of {figure.out_of})" * (figure.cases < figure.out_of)
            worst = f"{figure.worst_ratio:.2f}x {figure.worst_case}"
            table.add_row(name, cases, figure.peer, f"{figure.ratio:.2f}x", worst)
    return table
