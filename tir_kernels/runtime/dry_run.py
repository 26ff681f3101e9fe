"""Finds out which kernels a program needs, without building or running any."""

from dataclasses import dataclass, field

from tir_kernels.kinds.kind import Sizes
from tir_kernels.runtime.launchers import Module
from tir_kernels.runtime.targets import Target
from tir_kernels.specs import Kernel, Spec

Call = tuple[Spec, Sizes]  # as an operator passed it to `select`. After a detour the kernel has another spec.


@dataclass(frozen=True, eq=False)
class DryRun(Target):
    """Under `using(dry_run)` calls choose their kernels as usual, but each launch is only listed in `launches`.

    Nothing writes the calls' results, so they hold garbage.
    """

    launches: list[tuple[Kernel, Call]] = field(default_factory=list)
    _calls: dict[Kernel, Call] = field(default_factory=dict)  # the latest that led to each kernel

    def choose(self, spec: Spec, sizes: Sizes) -> Kernel:
        kernel = super().choose(spec, sizes)
        self._calls[kernel] = spec, sizes
        return kernel

    def load(self, kernel: Kernel, spec: Spec) -> Module:
        return Module(lambda *arguments: self.launches.append((kernel, self._calls[kernel])))

    @property
    def calls(self) -> list[Call]:
        return [call for _, call in self.launches]
