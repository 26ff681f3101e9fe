"""What a run measured, the figures that follow from it, and its JSON form."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS, FASTEST = "ours", "fastest"


@dataclass
class Measurement:
    label: str
    groups: list[str] = field(default_factory=list)
    values: dict[str, float] = field(default_factory=dict)  # by contestant, in the suite's unit: less is better
    flops: float | None = None
    notes: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why each missing peer is missing
    failure: str | None = None

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's value over ours. A case that failed has none, however fast it was."""
        if self.failure:
            return {}
        return {name: value / self.values[OURS] for name, value in self.values.items() if name != OURS}

    def keep_fastest_peer(self) -> None:
        """Leaves one peer, FASTEST. The label says which it was, and refusals matter only if all refused."""
        if peers := [name for name in self.values if name != OURS]:
            winner = min(peers, key=self.values.__getitem__)
            self.values = {OURS: self.values[OURS], FASTEST: self.values[winner]}
            self.label, self.refusals = f"{self.label} ({winner})", {}


@dataclass(frozen=True)
class Figure:
    group: str
    peer: str
    ratio: float  # the geometric mean
    worst_ratio: float
    worst_case: str
    cases: int  # that have a ratio
    out_of: int


@dataclass
class SuiteResult:
    title: str
    unit: str
    measurements: list[Measurement]

    @property
    def contestants(self) -> list[str]:
        return list(dict.fromkeys([OURS, *(name for m in self.measurements for name in (*m.values, *m.refusals))]))

    @property
    def figures(self) -> list[Figure]:
        figures = []
        for group in dict.fromkeys(group for m in self.measurements for group in m.groups):
            members = [m for m in self.measurements if group in m.groups]
            for peer in self.contestants:
                if ratios := [(m.ratios[peer], m.label) for m in members if peer in m.ratios]:
                    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
                    figures.append(Figure(group, peer, mean, *min(ratios), len(ratios), len(members)))
        return figures


@dataclass
class Report:
    environment: dict[str, str]
    suites: dict[str, SuiteResult] = field(default_factory=dict)

    @property
    def problems(self) -> list[str]:
        """Each case that failed and each peer that refused."""
        problems = []
        for name, suite in self.suites.items():
            for m in suite.measurements:
                problems += [f"{name}, {m.label}: {peer} refused: {reason}" for peer, reason in m.refusals.items()]
                problems += [f"{name}, {m.label}: failed: {m.failure}"] if m.failure else []
        return problems

    def save(self, path: Path) -> None:
        data = asdict(self)
        for name, suite in self.suites.items():
            data["suites"][name]["figures"] = [asdict(figure) for figure in suite.figures]
            for m in data["suites"][name]["measurements"]:  # JSON has no infinity; `failure` tells of it
                m["notes"] = {key: value for key, value in m["notes"].items() if math.isfinite(value)}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(data, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Report":
        data = json.loads(path.read_text())
        suites = {
            name: SuiteResult(suite["title"], suite["unit"], [Measurement(**m) for m in suite["measurements"]])
            for name, suite in data["suites"].items()
        }
        return cls(data["environment"], suites)
