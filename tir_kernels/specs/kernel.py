"""A kernel's identity. It names the cache entry, the manifest row, the tuning record and the error message."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar

BYTES = {"bool": 1, "uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}
BYTES |= {"int16": 2, "float64": 8}  # only of tensors that a formula reads
E4M3, E5M2 = FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
BYTES |= dict.fromkeys(FLOAT8, 1)
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")
VECTOR = 16  # bytes: the most that a thread moves with one instruction
LINE = 128  # bytes: a line of L2, and once across all 32 banks of shared memory
ROUNDING = 256  # bytes of shared memory that a kernel's small tiles may lose to alignment
CHOICES = "choices"
PARSE = "parse"  # of a field whose text is more than a word: the function that raises ValueError if it is not valid


def one_of(choices: Sequence[object], default: object = MISSING, *, keyword: bool = False) -> Any:
    """A field for which a stored file may give only these values."""
    return field(default=default, kw_only=keyword, metadata={CHOICES: tuple(choices)})


@dataclass(frozen=True)
class Record:
    """Fields are booleans, integers, strings or None. A new field gets a default, so stored records stay valid."""

    def changed(self) -> dict[str, bool | int | str | None]:
        """The fields that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if each.default is MISSING or value != each.default}

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self.changed().items())})"


@dataclass(frozen=True)
class Config(Record):
    """How a kernel is tiled. It changes the speed, and the result only by rounding."""

    # Fields of the types of config that have these choices.
    specialized = False
    split = False


@dataclass(frozen=True, kw_only=True)
class TensorCoreConfig(Config):
    specialized: bool = False  # sm_90a, warp specialization: a producer loads by TMA, and warpgroups multiply by wgmma
    outgoing: int = 1  # if specialized: how many panels of its result a warp may have on their way out

    def specialized_bytes(self, warps: int, *tiles: int) -> int:
        """Each tile starts at a multiple of 1 KiB, and the barriers take one."""
        return sum(size + -size % 1024 for size in (*tiles, warps * self.outgoing * 16 * 128, 1024))


@dataclass(frozen=True)
class Spec(Record):
    """What a kernel computes. Sizes are not part of it: they are run-time arguments."""

    operator: ClassVar[str]
    config_type: ClassVar[type[Config]]

    dtype: str = one_of(FLOATS)

    def check(self) -> None:
        """Raises ValueError if a file gave fields that no call has together."""


@dataclass(frozen=True)
class Kernel:
    spec: Spec
    config: Config
    arch: str  # whose schedule it takes: "sm_80", "sm_90a" or "cpu"

    def __str__(self) -> str:
        return f"{self.spec} as {self.config} for {self.arch}"
