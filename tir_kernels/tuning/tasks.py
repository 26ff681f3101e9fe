"""A task is what one record is about: a card, a spec and a bucket, with the calls that stand for it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

from tir_kernels import kinds
from tir_kernels.compiler.store import code_digest
from tir_kernels.kinds.kind import Grid, Sizes, Space, Workload, kind_of, tuning_of
from tir_kernels.runtime import records
from tir_kernels.runtime.dry_run import Call
from tir_kernels.specs import CPU, Card, Config, Kernel, Spec


@cache
def legal(space: Space, base: Config, spec: Spec, card: Card) -> list[Config]:
    """All configs of the space that keep its rule and fit the card. `base` gives the fields that it does not name."""
    rest = {name: value for name, value in vars(base).items() if name not in space.values}
    config_type: Any = type(base)
    points = product(*space.values.values())
    every = (config_type(**rest, **dict(zip(space.values, point, strict=True))) for point in points)
    ruled = (config for config in every if space.rule(config, spec))
    return [config for config in ruled if card == CPU or config.shared_bytes(spec) <= card.shared_bytes]


@dataclass(frozen=True)
class Task:
    card: Card
    arch: str  # of the target. On sm_90a, the baseline may still be an sm_80 kernel.
    calls: tuple[Call, ...]

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{code_digest(self.baseline.spec)} {self!r}".encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.baseline.spec} at {', '.join('x'.join(map(str, sizes)) for _, sizes in self.calls)}"

    @property
    def sizes(self) -> Sizes:
        return self.calls[0][1]

    def untuned(self, workload: Workload) -> Kernel:
        return kinds.choose(workload.spec, workload.sizes, self.card, self.arch)

    @cached_property
    def baseline(self) -> Kernel:
        """The kernel that the heuristic chooses, which a candidate has to beat."""
        return self.untuned(self.workloads[0])

    @cached_property
    def workloads(self) -> list[Workload]:
        return [workload for spec, sizes in self.calls for workload in tuning_of(spec).workloads(spec, sizes)]

    def kernel(self, config: Config) -> Kernel:
        return replace(self.baseline, config=config)

    def record(self, kernel: Kernel) -> records.Record:
        return records.Record(self.card, kernel, records.bucket(self.sizes))

    @cached_property
    def heuristic_kernels(self) -> list[Kernel]:
        """The heuristic's kernels for any sizes. They are built in any case, so choosing one costs no compilation."""
        kernels = kinds.kernels_for(self.baseline.spec, self.card, self.arch)
        return [kernel for kernel in kernels if kernel == self.kernel(kernel.config)]

    @cached_property
    def seeds(self) -> list[Kernel]:
        """What is measured before any search: the heuristic's choice first, and the record in use."""
        recorded = records.replacing(self.baseline, self.card)
        current = [record.kernel for record in recorded.values() if record.bucket == records.bucket(self.sizes)]
        others = [*self.heuristic_kernels, *(record.kernel for record in recorded.values())]
        suited = [kernel for kernel in others if self.suits(kernel.config)]
        return list(dict.fromkeys([*map(self.untuned, self.workloads), *current, *suited]))

    @property
    def space(self) -> Space:
        return kinds.space_of(self.baseline) or Space({})

    @cached_property
    def configs(self) -> list[Config]:
        """All that the search may propose."""
        base = replace(self.baseline.config, **{name: values[0] for name, values in self.space.values.items()})
        own = [self.baseline.config, *filter(self.suits, legal(self.space, base, self.baseline.spec, self.card))]
        return list(dict.fromkeys(own))

    def grid(self, config: Config) -> Grid:
        return tuning_of(self.baseline.spec).grid(config, self.baseline.spec, self.sizes, self.card)

    def suits(self, config: Any) -> bool:
        """Whether a config stands a chance at these sizes, going by how it compares with the heuristic's."""
        grid, baseline = self.grid(config), self.grid(self.baseline.config)
        if self.card == CPU:
            return grid.useful >= 0.5 * baseline.useful
        full = self.card.multiprocessors
        if config.split:
            if not any(kernel.config.split for kernel in self.heuristic_kernels):
                return False
            whole = self.grid(replace(config, split=False))
            if grid.steps == whole.steps and grid.blocks >= whole.blocks:  # nothing would be split or shared
                return False
        return (
            grid.useful >= 0.55 * baseline.useful
            and min(baseline.blocks, full) / 3 <= grid.blocks <= max(4 * full, 2.5 * baseline.blocks)
            and (getattr(config, "slices", 1) == 1 or grid.blocks <= 8 * full)
            and (getattr(config, "group", 8) == 8 or grid.blocks > 2 * full)  # else all start at once, in any order
        )


def _obstacle(spec: Spec, sizes: Sizes, card: Card, arch: str) -> str | None:
    tuning = tuning_of(spec)
    if len(sizes) != len(tuning.sizes):
        raise ValueError(f"{spec} has the sizes {', '.join(tuning.sizes)}, not {sizes}")
    if 0 in sizes:
        return "it is empty"
    if obstacle := tuning.obstacle(spec, sizes):
        return obstacle
    kernel = kinds.choose(spec, sizes, card, arch)
    if kernel.spec.operator == spec.operator and kinds.space_of(kernel) is None:
        return f"there is no search space for {kernel.arch}"
    return None


def is_tunable(spec: Spec) -> bool:
    return kind_of(spec).tuning is not None


def tasks_for(calls: Iterable[Call], card: Card, arch: str) -> tuple[list[Task], dict[Call, str]]:
    """The tasks, and why any call has none. Helper kernels, which have nothing to tune, are left out in silence."""
    groups: dict[tuple, list[Call]] = {}
    skipped = {}
    for spec, sizes in (call for call in dict.fromkeys(calls) if is_tunable(call[0])):
        if obstacle := _obstacle(spec, sizes, card, arch):
            skipped[spec, sizes] = obstacle
        elif is_tunable((kernel := kinds.choose(spec, sizes, card, arch)).spec):
            groups.setdefault((kernel.spec, kernel.arch, records.bucket(sizes)), []).append((spec, sizes))
    return [Task(card, arch, tuple(sorted(group, key=repr))) for group in groups.values()], skipped
