"""What a kind of kernel is made of, and the registry of kinds."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tir_kernels.specs import Card, Config, Kernel, Spec

Sizes = tuple[int, ...]  # of a call, as far as the choice of its kernel goes by them
# A function, or its name as "module:function" where importing it would import TVM or PyTorch before they are needed.
Code = Callable[..., Any] | str

CPU_SCHEDULE = "tir_kernels.schedules.cpu:schedule"


def resolve(code: Code) -> Callable[..., Any]:
    return pkgutil.resolve_name(code) if isinstance(code, str) else code


@dataclass(frozen=True, eq=False)
class Space:
    """The configs that the tuner may try: the values of each field, and a rule for which go together.

    A field that is not named keeps the heuristic's value. The rule only saves builds: whatever it lets through still
    has to compile, spill no registers and match the reference. A stored record may name only what the space holds, so
    a space may grow from release to release, but never shrink.
    """

    values: dict[str, tuple[int, ...]]
    rule: Callable[[Any, Any], bool] = lambda config, spec: True

    def holds(self, config: Any, usual: Kernel) -> bool:
        named = {name: getattr(config, name) for name in self.values}
        inside = all(value in self.values[name] for name, value in named.items())
        return inside and config == replace(usual.config, **named) and self.rule(config, usual.spec)


@dataclass(frozen=True)
class Backend:
    """A kind on one architecture. Sizes put a call into one of a few regimes, and each has one config for a card."""

    schedule: Code  # of (sch, spec, config)
    configs: Callable[[Any, Card], dict[str, Any]]  # by regime
    regime: Callable[[Any, Sizes, Card], str] = lambda spec, sizes, card: ""  # a name not in `configs` means the first
    space: Space | None = None


def fixed(config: Config) -> Callable[[Any, Card], dict[str, Any]]:
    """The `configs` of a back end that has one for all specs, cards and sizes."""
    return lambda spec, card: {"any": config}


class Block(NamedTuple):
    """What a config asks of one thread block."""

    threads: int
    held: float  # registers of a thread that hold accumulators, or an operand throughout the main loop
    warp_rows: float  # a warp's share of the first product
    warp_cols: float


class Grid(NamedTuple):
    """What a config asks of the card at given sizes."""

    blocks: int
    steps: int  # of a block's main loop
    useful: float  # the share of the work that is not padding


class Workload(NamedTuple):
    """A call that the tuner checks or times."""

    spec: Any  # as the operator asks for it, before any detour
    sizes: Sizes
    causal: bool = False


@dataclass(frozen=True)
class Tuning:
    """What the tuner needs to know of a kind, beside its spaces."""

    sizes: tuple[str, ...]  # their names
    block: Callable[[Any, Any], Block]  # of (config, spec)
    grid: Callable[[Any, Any, Sizes, Card], Grid]
    problem: Code  # (workload, device) -> a `tuning.problems.Problem`: a public operator's call, and its reference
    ragged: Callable[[Any], list[Workload]]  # small calls that no tile divides, on which a candidate has to be right
    # The calls that one tuning record has to serve, all of which are timed.
    workloads: Callable[[Any, Sizes], list[Workload]] = lambda spec, sizes: [Workload(spec, sizes)]
    obstacle: Callable[[Any, Sizes], str | None] = lambda spec, sizes: None  # why this call cannot be tuned


@dataclass(frozen=True, eq=False)
class Kind:
    spec_type: type[Spec]  # it names the kind and its type of config
    definition: Code  # (spec, config) -> a PrimFunc
    cpu: Backend
    sm_80: Backend
    # Its schedule takes the warp-specialized configs. Its other configs, and all of a kind with no such back end, take
    # sm_80's schedule, compiled for sm_90a with programmatic dependent launch. A spec for which it has no configs
    # takes the sm_80 kernels as they are.
    sm_90a: Backend | None = None
    # The spec to run, which is another one where that is faster at these sizes: a GEMM on padded copies, say. The
    # operator sees that its launcher has another spec, and prepares the operands for it.
    detour: Callable[[Any, Sizes, Card, str], Spec] = lambda spec, sizes, card, arch: spec
    # The other specs that a call can launch, given the spec, its own configs and the architecture.
    companions: Callable[[Any, list[Any], str], list[Spec]] = lambda spec, configs, arch: []
    # Whether only very large calls of the spec launch this kernel. Most programs never do, so it is not built in the
    # background. `build` and `warm_up` do build it.
    is_seldom: Callable[[Any, Kernel], bool] = lambda spec, kernel: False
    # What a GPU launches besides, for a program that launched this spec and the listed ones on the CPU.
    on_gpu: Callable[[Any, Sequence[Spec]], list[Spec]] = lambda spec, listed: []
    # What a build of a list adds for this spec, given the listed ones: what calls that an earlier release listed under
    # it take now, or what the same calls take at other sizes where the spec alone does not tell.
    successors: Callable[[Any, Sequence[Spec]], list[Spec]] = lambda spec, listed: []
    # What a model usually asks for, given a dtype, head dimensions and the architecture: `build` with no list.
    common: Callable[[str, Sequence[int], str], list[Spec]] = lambda dtype, head_dims, arch: []
    built_by_default: bool = False  # `build` takes its common specs when no operator is named
    tuning: Tuning | None = None
    # For a user's kernel: a digest of the code outside this package that decides its modules, and where it is defined.
    source_digest: Callable[[], str] = lambda: ""
    source_file: str | None = None

    @property
    def name(self) -> str:
        return self.spec_type.operator

    def backend(self, arch: str) -> Backend:
        return {"cpu": self.cpu, "sm_80": self.sm_80, "sm_90a": self.sm_90a or self.sm_80}[arch]

    def backend_of(self, kernel: Kernel) -> Backend:
        """The back end whose schedule and search space the kernel takes."""
        return self.sm_80 if kernel.arch == "sm_90a" and not kernel.config.specialized else self.backend(kernel.arch)


KINDS: dict[str, Kind] = {}  # by name
_by_spec_type: dict[type[Spec], Kind] = {}


def register(kind: Kind) -> Kind:
    """It replaces any earlier kind of its name. Specs of that one go on working, as `kind_of` goes by their type."""
    KINDS[kind.name] = _by_spec_type[kind.spec_type] = kind
    return kind


def kind_of(spec: Spec) -> Kind:
    return _by_spec_type[type(spec)]


def tuning_of(spec: Spec) -> Tuning:
    if (tuning := kind_of(spec).tuning) is None:
        raise ValueError(f"{spec} has nothing to tune")
    return tuning


def helper(spec_type: type[Spec], definition: Code, schedule: Code, config: Config) -> Kind:
    """A small kernel that only streams memory, and has one config everywhere."""
    return Kind(spec_type, definition, cpu=Backend(CPU_SCHEDULE, fixed(config)), sm_80=Backend(schedule, fixed(config)))
