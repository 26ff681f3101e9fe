"""A task is what one record is about: a card, a spec and a bucket, with the calls that stand for it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from tir_kernels.compiler.store import compiler_digest
from tir_kernels.runtime import choice, records
from tir_kernels.runtime.choice.geometry import Sizes, grid_of
from tir_kernels.runtime.choice.spaces import SPACES, Space, space_of
from tir_kernels.specs import CPU, Card, Config, Gemm, Kernel, QuantizedMatmul, Spec

Call = tuple[Spec, Sizes]


class Workload(NamedTuple):
    spec: Any  # as the operator asks for it, before any detour
    sizes: Sizes
    causal: bool = False


@cache
def legal(space: Space, base: Config, spec: Spec, card: Card) -> list[Config]:
    """`base` gives the fields that the space does not name."""
    rest = {name: value for name, value in vars(base).items() if name not in space.values}
    kind: Any = type(base)
    every = (kind(**rest, **dict(zip(space.values, point, strict=True))) for point in product(*space.values.values()))
    ruled = (config for config in every if space.rule(config, spec))
    return [config for config in ruled if card == CPU or config.shared_bytes(spec) <= card.shared_bytes]


@dataclass(frozen=True)
class Task:
    card: Card
    arch: str  # the target's
    calls: tuple[Call, ...]

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{compiler_digest()} {self!r}".encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.usual.spec} at {', '.join('x'.join(map(str, sizes)) for _, sizes in self.calls)}"

    @property
    def sizes(self) -> Sizes:
        return self.calls[0][1]

    def untuned(self, workload: Workload) -> Kernel:
        return choice.choose(workload.spec, workload.sizes, self.card, self.arch)

    @cached_property
    def usual(self) -> Kernel:
        return self.untuned(self.workloads[0])

    @cached_property
    def workloads(self) -> list[Workload]:
        """Causality is a run-time argument, so one record has to serve attention with it and without."""

        def masks(spec: Spec, sizes: Sizes) -> tuple[bool, ...]:
            return (False, True) if getattr(spec, "layout", "") in ("dense", "varlen") and sizes[3] > 16 else (False,)

        return [Workload(*call, causal) for call in self.calls for causal in masks(*call)]

    def kernel(self, config: Config) -> Kernel:
        return replace(self.usual, config=config)

    def record(self, kernel: Kernel) -> records.Record:
        return records.Record(self.card, kernel, records.bucket(self.sizes))

    @cached_property
    def family(self) -> list[Kernel]:
        """The heuristic's kernels for any sizes. They are built in any case, so choosing one costs no compilation."""
        kernels = choice.family(self.usual.spec, self.card, self.arch)
        return [kernel for kernel in kernels if kernel == self.kernel(kernel.config)]

    @cached_property
    def seeds(self) -> list[Kernel]:
        """What is measured before any search: the heuristic's choice first, and the record in use."""
        recorded = records.replacing(self.usual, self.card)
        current = [record.kernel for record in recorded.values() if record.bucket == records.bucket(self.sizes)]
        others = [*self.family, *(record.kernel for record in recorded.values())]
        suited = [kernel for kernel in others if self.suits(kernel.config)]
        return list(dict.fromkeys([*map(self.untuned, self.workloads), *current, *suited]))

    @property
    def space(self) -> Space:
        return space_of(self.usual) or Space({})

    @cached_property
    def configs(self) -> list[Config]:
        """All that the search may propose."""
        base = replace(self.usual.config, **{name: values[0] for name, values in self.space.values.items()})
        own = [self.usual.config, *filter(self.suits, legal(self.space, base, self.usual.spec, self.card))]
        return list(dict.fromkeys(own))

    def suits(self, config: Any) -> bool:
        """Whether a config stands a chance at these sizes, going by how it compares with the heuristic's."""
        grid, usual = (grid_of(each, self.usual.spec, self.sizes, self.card) for each in (config, self.usual.config))
        if self.card == CPU:
            return grid.useful >= 0.5 * usual.useful
        full = self.card.multiprocessors
        if getattr(config, "split", False):
            if not any(getattr(kernel.config, "split", False) for kernel in self.family):
                return False
            whole = grid_of(replace(config, split=False), self.usual.spec, self.sizes, self.card)
            if grid.steps == whole.steps and grid.blocks >= whole.blocks:  # nothing would be split or shared
                return False
        return (
            grid.useful >= 0.55 * usual.useful
            and min(usual.blocks, full) / 3 <= grid.blocks <= max(4 * full, 2.5 * usual.blocks)
            and (getattr(config, "slices", 1) == 1 or grid.blocks <= 8 * full)
            and (getattr(config, "group", 8) == 8 or grid.blocks > 2 * full)  # else all start at once, in any order
        )


def _obstacle(spec: Spec, sizes: Sizes, card: Card, arch: str) -> str | None:
    products = isinstance(spec, Gemm | QuantizedMatmul)
    if len(sizes) != (4 if products else 5):
        raise ValueError(f"{spec} has the sizes {'batches, M, N, K' if products else 'B, H, Hkv, L, S'}, not {sizes}")
    if 0 in sizes:
        return "it is empty"
    if not products and sizes[1] % sizes[2]:
        raise ValueError(f"{spec} has {sizes[1]} heads, which its {sizes[2]} key heads do not divide")
    if getattr(spec, "dropout", False):
        return "no reference can check a kernel with dropout"
    if getattr(spec, "formula", None):
        return "only the program that defines a variant can build it"
    kernel = choice.choose(spec, sizes, card, arch)
    if kernel.spec.operator == spec.operator and space_of(kernel) is None:
        return f"there is no search space for {kernel.arch}"
    return None


def is_tunable(spec: Spec) -> bool:
    return any(operator == spec.operator for operator, _ in SPACES)


def plan(calls: Iterable[Call], card: Card, arch: str) -> tuple[list[Task], dict[Call, str]]:
    """The tasks, and why any call has none. Helper kernels, which have nothing to tune, are left out in silence."""
    groups: dict[tuple, list[Call]] = {}
    skipped = {}
    for spec, sizes in (call for call in dict.fromkeys(calls) if is_tunable(call[0])):
        if obstacle := _obstacle(spec, sizes, card, arch):
            skipped[spec, sizes] = obstacle
        elif is_tunable((kernel := choice.choose(spec, sizes, card, arch)).spec):
            groups.setdefault((kernel.spec, kernel.arch, records.bucket(sizes)), []).append((spec, sizes))
    return [Task(card, arch, tuple(sorted(group, key=repr))) for group in groups.values()], skipped
