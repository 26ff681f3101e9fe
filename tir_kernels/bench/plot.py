"""A report as a picture: a panel for each suite, with a bar for each case and peer."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tir_kernels.bench.results import Report, SuiteResult


def peers(suite: SuiteResult) -> list[str]:
    return list(dict.fromkeys(peer for m in suite.measurements for peer in m.ratios))


def draw(axes: Axes, name: str, suite: SuiteResult, colours: list[str]) -> None:
    """`colours` lists the peers of all panels, so that each keeps its colour."""
    for peer in peers(suite):
        positions, heights, ratios = [], [], []
        for row, m in enumerate(suite.measurements):
            if peer in m.ratios:
                height = 0.8 / len(m.ratios)
                positions.append(row - 0.4 + height * (list(m.ratios).index(peer) + 0.5))
                heights.append(height)
                ratios.append(m.ratios[peer])
        bars = axes.barh(positions, ratios, heights, label=peer, color=colormaps["tab10"](colours.index(peer) % 10))
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(suite.measurements)), [m.label for m in suite.measurements], fontsize=8)
    axes.set_ylim(len(suite.measurements) - 0.5, -0.5)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{name}: {suite.title}", loc="left", fontsize=10)
    axes.legend(title="against", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)


def plot(report: Report, path: Path) -> None:
    suites = {name: suite for name, suite in report.suites.items() if peers(suite)}
    if not suites:
        raise ValueError("there is nothing to plot: no case has a ratio against a peer")
    heights = [0.7 + 0.18 * sum(max(len(m.ratios), 1) for m in suite.measurements) for suite in suites.values()]
    figure = Figure(figsize=(9, sum(heights) + 0.3 * len(suites) + 0.6), layout="constrained")
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    colours = list(dict.fromkeys(peer for suite in suites.values() for peer in peers(suite)))
    for axes, (name, suite) in zip(panels, suites.items(), strict=True):
        draw(axes, name, suite, colours)
    origin = "{card}, PyTorch {torch}, commit {commit}".format_map(report.environment)
    figure.suptitle(f"The peer's time or memory over ours: right of the line, ours is ahead\n{origin}", fontsize=11)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
