"""A target is where kernels run. It chooses a spec's kernel for its card, and loads it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from tir_kernels.compiler.link import ARCHS, runs_on
from tir_kernels.kinds.kind import kind_of
from tir_kernels.runtime import modules, records, settings
from tir_kernels.runtime.launchers import Module, load_module
from tir_kernels.specs import CPU, Card, Kernel, Spec


@dataclass(frozen=True)
class Target:
    card: Card
    arch: str

    def choose(self, spec: Spec, sizes: tuple[int, ...]) -> Kernel:
        return records.choose(spec, sizes, self.card, self.arch)

    def relatives(self, kernel: Kernel, spec: Spec) -> list[Kernel]:
        """What to build in the background after a missing kernel, so that other sizes need not wait for a compiler.

        Those of other specs come first, because the same call may want them next: the merge of split keys, say.
        """
        kernels = records.kernels_for(spec, self.card, self.arch)
        if kernel not in kernels:
            return []
        kernels = [each for each in kernels if not kind_of(spec).is_seldom(spec, each)]
        own = [each for each in kernels if each.spec == kernel.spec]
        return own if self.arch == "cpu" else [*(each for each in kernels if each not in own), *own]

    def build(self, kernels: Iterable[Kernel]) -> None:
        """Makes sure that `load` will find each."""
        modules.build(kernels, self.card)

    def load(self, kernel: Kernel, spec: Spec) -> Module:
        return load_module(modules.obtain(kernel, self.card, self.relatives(kernel, spec)))


def arch_for(card: Card) -> str:
    """The newest instruction set that the card has and TIR_KERNELS_ARCH allows."""
    forced = settings.forced_arch()
    wanted = [forced] if forced else list(ARCHS)
    if usable := [arch for arch in wanted if runs_on(arch, card.capability)]:
        return usable[-1]
    later = " or later" if runs_on(wanted[0], ARCHS[wanted[0]] + 1) else ""
    raise ValueError(
        f"{card.name} has compute capability {card.capability / 10}, "
        f"but the {wanted[0]} kernels need {ARCHS[wanted[0]] / 10}{later}"
    )


def native_target(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(CPU, "cpu")
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"the tensors are on {device}, but tir-kernels runs only on NVIDIA GPUs and on the CPU")
    properties = torch.cuda.get_device_properties(device)
    card = Card(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)
    return Target(card, arch_for(card))
