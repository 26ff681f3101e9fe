"""From what a user wrote to a registered kind of kernel, here and in any process to which one of its specs is sent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar

from tir_kernels.compiler import pickling
from tir_kernels.kinds import KINDS, gemm
from tir_kernels.kinds.kind import Backend, Kind, Sizes, Tuning, Workload, register, resolve
from tir_kernels.lang import source
from tir_kernels.lang.signature import Signature
from tir_kernels.lang.tilings import Tiling
from tir_kernels.specs import Card, Spec

# For the tuner's checks: the tiling's sizes, once with several tiles each way and once with few rows, and any other.
RAGGED_SIZES, OTHER_SIZE = ((277, 293, 613), (13, 75, 1661)), 3


@dataclass(frozen=True)
class OwnSpec(Spec):
    declaration: ClassVar["Declaration"]

    tf32: bool = False  # float32 in one TF32 pass, not three

    def shared_bytes(self, config: Any) -> int:
        extra = self.declaration.tiling.extra_shared_bytes
        return super().shared_bytes(config) + (extra(config) if extra else 0)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made at run time, so the declaration travels with it."""
        return restored_spec, (self.declaration.snapshot, self.dtype, self.tf32)


@dataclass(eq=False)
class Declaration:
    name: str
    signature: Signature
    definition: Callable[..., None]
    tiling: Tiling
    reference: Callable[[], Callable[..., Any]] | None  # gives the plain formula, which a compiler need not unpickle
    file: str | None

    @cached_property
    def snapshot(self) -> bytes:
        """The code as it is when it is first needed. Every build takes this, so all agree with the digest."""
        job = partial(
            Declaration, self.name, self.signature, self.definition, self.tiling, self.sent_reference, self.file
        )
        return self.digest.encode() + pickling.dumps(job)

    @property
    def sent_reference(self) -> Any:
        return self.reference and partial(pickling.loads, pickling.dumps(self.reference()))

    @cached_property
    def digest(self) -> str:
        schedules = [backend and backend.schedule for backend in (self.tiling.sm_80, self.tiling.sm_90a)]
        return source.digest(self.signature, self.definition, schedules)

    def source_digest(self) -> str:
        return self.snapshot[: source.DIGITS].decode()

    def tiled(self, sizes: Sizes) -> Sizes:
        """Of the signature's sizes, those that the tiling goes by."""
        return tuple(sizes[self.signature.sizes.index(name)] for name in self.tiling.sizes)

    def backend(self, usual: Backend) -> Backend:
        return replace(usual, regime=lambda spec, sizes, card: usual.regime(spec, self.tiled(sizes), card))

    def tuning(self) -> Tuning | None:
        if (grid := self.tiling.grid) is None:
            return None

        def ragged(spec: Spec) -> list[Workload]:
            named = (dict(zip(self.tiling.sizes, sizes, strict=True)) for sizes in RAGGED_SIZES)
            return [
                Workload(spec, tuple(each.get(name, OTHER_SIZE) for name in self.signature.sizes)) for each in named
            ]

        def obstacle(spec: Spec, sizes: Sizes) -> str | None:
            return None if self.reference else "candidates cannot be checked: give lang.kernel a reference"

        def tiled_grid(config: Any, spec: Spec, sizes: Sizes, card: Card) -> Any:
            return grid(config, spec, self.tiled(sizes), card)

        problem = "tir_kernels.tuning.problems:own_kernel"
        return Tuning(self.signature.sizes, gemm.block, tiled_grid, problem, ragged, obstacle=obstacle)

    @cached_property
    def kind(self) -> Kind:
        tiling, operands = self.tiling, self.tiling.right_operands
        constants = {"operator": self.name, "declaration": self, "right_operands": operands, "accumulators": operands}
        spec_type: Any = type(self.name, (OwnSpec, tiling.spec_type), constants)
        return Kind(
            spec_type,
            lambda spec, config: resolve("tir_kernels.lang.tracing:trace")(self, spec, config),
            cpu=self.backend(tiling.cpu),
            sm_80=self.backend(tiling.sm_80),
            sm_90a=tiling.sm_90a and self.backend(tiling.sm_90a),
            common=lambda dtype, head_dims, arch: [spec_type(dtype)],
            tuning=self.tuning(),
            source_digest=self.source_digest,
            source_file=self.file,
        )


def declare(declaration: Declaration) -> Kind:
    if (taken := KINDS.get(declaration.name)) and not issubclass(taken.spec_type, OwnSpec):
        raise ValueError(f"{declaration.name} is the name of a built-in kernel: choose another")
    return register(declaration.kind)


@cache
def restored(snapshot: bytes) -> Kind:
    """In the process that sent it, the kind itself."""
    for kind in KINDS.values():
        if issubclass(kind.spec_type, OwnSpec) and vars(kind.spec_type.declaration).get("snapshot") == snapshot:
            return kind
    declaration: Any = pickling.loads(snapshot[source.DIGITS :])()
    declaration.snapshot, declaration.digest = snapshot, snapshot[: source.DIGITS].decode()
    return declare(declaration)


def restored_spec(snapshot: bytes, *fields: Any) -> Spec:
    return restored(snapshot).spec_type(*fields)
