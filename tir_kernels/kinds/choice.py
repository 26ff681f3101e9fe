"""Which kernel a call takes, by the heuristic of its kind."""

from functools import cache

from tir_kernels.kinds.kind import Sizes, Space, kind_of
from tir_kernels.specs import Card, Kernel, Spec


@cache
def regimes(spec: Spec, card: Card, arch: str) -> dict[str, Kernel]:
    """All are of one architecture: `arch`, or sm_80 where that has nothing of its own for the spec.

    There are none if every call takes a detour.
    """
    configs = kind_of(spec).backend(arch).configs(spec, card)
    if not configs and arch != "sm_80":
        return regimes(spec, card, "sm_80")
    return {name: Kernel(spec, config, arch) for name, config in configs.items()}


def choose(spec: Spec, sizes: Sizes, card: Card, arch: str) -> Kernel:
    """The kernel may be of another spec, where a detour is faster."""
    spec = kind_of(spec).detour(spec, sizes, card, arch)
    available = regimes(spec, card, arch)
    first, *others = available.values()
    if not others:
        return first
    return available.get(kind_of(spec).backend(first.arch).regime(spec, sizes, card), first)


def kernels_for(spec: Spec, card: Card, arch: str) -> list[Kernel]:
    """Every kernel that a call with this spec can launch, whatever its sizes."""
    found: dict[Spec, list[Kernel]] = {}

    def visit(spec: Spec) -> None:
        if spec not in found:  # two specs may be each other's companions
            found[spec] = list(regimes(spec, card, arch).values())
            for other in kind_of(spec).companions(spec, [kernel.config for kernel in found[spec]], arch):
                visit(other)

    visit(spec)
    return list(dict.fromkeys(kernel for kernels in found.values() for kernel in kernels))


def space_of(kernel: Kernel) -> Space | None:
    return kind_of(kernel.spec).backend_of(kernel).space
