"""Makes the public operators run one given kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch

from tir_kernels import kinds, runtime
from tir_kernels.bench.accuracy import evaluate
from tir_kernels.bench.cases.products import matmul_precision
from tir_kernels.compiler.store import Store
from tir_kernels.runtime.launchers import Module, load_module
from tir_kernels.specs import Kernel, Spec
from tir_kernels.tuning.problems import problem, ragged
from tir_kernels.tuning.tasks import Task, is_tunable

_load = cache(load_module)  # for good: a captured graph may still launch it


@dataclass(frozen=True)
class Forced(runtime.Target):
    """Takes modules from the tuner's own store alone. With no store, launches are left out."""

    kernel: Kernel
    store: Store | None
    asked: list[Spec] = field(default_factory=list, compare=False)

    def options(self, spec: Spec) -> list[Kernel]:
        """For a spec that the call needs besides. One kernel will do for a backward pass's forward pass."""
        return kinds.kernels_for(spec, self.card, self.arch)[: 1 if is_tunable(spec) else None]

    def choose(self, spec: Spec, sizes: tuple[int, ...]) -> Kernel:
        usual = kinds.choose(spec, sizes, self.card, self.arch)
        if self.kernel.spec in (spec, usual.spec):
            chosen = self.kernel
        else:
            chosen = self.options(spec)[0] if is_tunable(spec) else usual
        self.asked.append(chosen.spec)
        return chosen

    def load(self, kernel: Kernel, spec: Spec) -> Module:
        return Module(lambda *arguments: None) if self.store is None else _load(self.store.path(kernel))


@contextmanager
def forcing(task: Task, kernel: Kernel, store: Store | None, device: torch.device) -> Iterator[Forced]:
    target = Forced(task.card, task.arch, kernel, store)
    precision = "high" if getattr(kernel.spec, "tf32", False) else "highest"
    with runtime.using(target, device.type), matmul_precision(precision):
        yield target


_companions: dict[tuple, list[Kernel]] = {}


def companions(task: Task, kernel: Kernel) -> list[Kernel]:
    """The other kernels that a call with this one launches."""
    key = task.card, task.arch, kernel.spec, kernel.arch, kernel.config.split
    if key not in _companions:
        with forcing(task, kernel, None, cpu := torch.device("cpu")) as target:
            call = problem(ragged(kernel.spec)[0], cpu)
            evaluate(call.operator, call.inputs, {})
        _companions[key] = [other for spec in target.asked if spec != kernel.spec for other in target.options(spec)]
    return _companions[key]
