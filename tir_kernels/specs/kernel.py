"""A kernel's identity. It names the cache entry, the manifest row, the tuning record and the error message."""

from dataclasses import MISSING, dataclass, fields
from typing import ClassVar

BYTES = {"bool": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}
ROUNDING = 256  # bytes of shared memory that a kernel's small tiles may lose to alignment


@dataclass(frozen=True)
class Record:
    """Fields are booleans, integers, strings or None. A new field gets a default, so stored records stay valid."""

    def changed(self) -> dict[str, bool | int | str | None]:
        """The fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if field.default is MISSING or value != field.default}

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self.changed().items())})"


@dataclass(frozen=True)
class Config(Record):
    """How a kernel is tiled. It changes the speed, and the result only by rounding."""


@dataclass(frozen=True, kw_only=True)
class TensorCoreConfig(Config):
    specialized: bool = False  # sm_90a: a producer loads by TMA, and groups of four warps multiply by wgmma
    outgoing: int = 1  # if specialized: how many panels of its result a warp may have on their way out

    def specialized_bytes(self, warps: int, *tiles: int) -> int:
        """Each tile starts at a multiple of 1 KiB, and the barriers take one."""
        return sum(size + -size % 1024 for size in (*tiles, warps * self.outgoing * 16 * 128, 1024))


@dataclass(frozen=True)
class Spec(Record):
    """What a kernel computes. Sizes are not part of it: they are run-time arguments."""

    operator: ClassVar[str]
    config_type: ClassVar[type[Config]]
    by_operator: ClassVar[dict[str, type["Spec"]]] = {}

    dtype: str

    def __init_subclass__(cls) -> None:
        if "operator" in vars(cls):
            Spec.by_operator[cls.operator] = cls


@dataclass(frozen=True)
class Kernel:
    spec: Spec
    config: Config
    arch: str  # whose schedule it takes: "sm_80", "sm_90a" or "cpu"

    def __str__(self) -> str:
        return f"{self.spec} as {self.config} for {self.arch}"
