"""The formats of quantized weights, one object each.

A format says what its codes stand for, how its scales are kept, and under which version it is saved. All else follows
from that: the kernels' definition, the converter in registers, rounding, and the checks of a file or an argument.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from tir_kernels.specs.kernel import FLOATS

BITS = (4, 8)
GROUP_SIZES = (32, 64, 128, 256, None)
EXPONENT_BIAS = 127  # of a scale that is stored as its exponent alone, which is float32's
FLOAT32_MANTISSA_BITS = 23


@dataclass(frozen=True, kw_only=True)
class Format:
    """A weight is its code's value times the scale of its group."""

    name: str | None  # the `format` of public functions and of specs. The integers have none: `bits` tells them apart.
    bits: int
    version: int  # the `format_version` of a saved weight
    group_sizes: tuple[int | None, ...] = GROUP_SIZES
    usual_group_size: int = 128
    exponent_scales: bool = False  # a scale is a power of two, and is stored as one byte (E8M0)
    # For each code of a half word, where the kernels' layout keeps its bits, from the lowest up, if not side by side.
    scattered_bits: tuple[tuple[int, ...], ...] | None = None
    swapped_codes: tuple[tuple[int, int], ...] = ()  # pairs, each of which stands for the other in the kernels' layout

    allows_zero_points: ClassVar[bool] = False
    codes_in_order: ClassVar[bool] = False  # within a word: see `packing.locate`

    @property
    def values(self) -> tuple[float, ...]:
        """What each code stands for. NaN marks one that no weight may have."""
        raise NotImplementedError

    @property
    def values_in_layout(self) -> tuple[float, ...]:
        """What each code of the kernels' layout stands for."""
        other = {code: partner for pair in self.swapped_codes for code, partner in (pair, pair[::-1])}
        return tuple(self.values[other.get(code, code)] for code in range(2**self.bits))

    @property
    def scale_dtypes(self) -> tuple[str, ...]:
        return ("uint8",) if self.exponent_scales else FLOATS

    def __str__(self) -> str:
        return self.name or f"{self.bits}-bit"


@dataclass(frozen=True, kw_only=True)
class Integers(Format):
    """A code stands for itself, less a zero point: that of its group, or else the midpoint."""

    name: None = None
    version: int = 1
    allows_zero_points = True

    @property
    def midpoint(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(range(-self.midpoint, self.midpoint))


@dataclass(frozen=True, kw_only=True)
class SmallFloats(Format):
    """A sign, an exponent and a mantissa. As in IEEE 754 there are subnormals, but there is no infinity."""

    mantissa_bits: int
    has_nan: bool = False  # where the exponent and the mantissa are all ones

    @property
    def bias(self) -> int:
        exponent_bits = self.bits - 1 - self.mantissa_bits
        return 2 ** (exponent_bits - 1) - 1

    @property
    def least(self) -> float:
        """The least subnormal, of which every value is a multiple."""
        return 2.0 ** (1 - self.bias - self.mantissa_bits)

    @property
    def values(self) -> tuple[float, ...]:
        steps, magnitudes = 2**self.mantissa_bits, []
        for code in range(2 ** (self.bits - 1)):
            exponent, mantissa = code // steps, code % steps
            magnitudes.append(self.least * ((steps + mantissa) * 2 ** (exponent - 1) if exponent else mantissa))
        if self.has_nan:
            magnitudes[-1] = math.nan
        return (*magnitudes, *(-x for x in magnitudes))


@dataclass(frozen=True, kw_only=True)
class Table(Format):
    """A code of 4 bits is an index into any 16 numbers. The tensor cores get those rounded to the input's dtype."""

    entries: tuple[float, ...]
    bits: int = 4
    codes_in_order = True

    @property
    def values(self) -> tuple[float, ...]:
        return self.entries


INTEGERS = {bits: Integers(bits=bits) for bits in BITS}
FP8 = SmallFloats(name="fp8", bits=8, mantissa_bits=3, has_nan=True, version=11)  # E4M3, PyTorch's float8_e4m3fn
MXFP4 = SmallFloats(  # E2M1, of the Open Compute Project's microscaling formats
    name="mxfp4",
    bits=4,
    mantissa_bits=1,
    exponent_scales=True,
    group_sizes=(32,),
    usual_group_size=32,
    version=12,
    # bfloat16 wants a code in bits 6, 7, 8 and 15. Three codes get there by one shift each, and the last has the rest.
    scattered_bits=((0, 1, 2, 9), (3, 4, 5, 12), (6, 7, 8, 15), (13, 14, 10, 11)),
)
NF4 = Table(  # QLoRA's NormalFloat: quantiles of the normal distribution, as float32
    name="nf4",
    entries=(
        -1.0,
        -0.6961928009986877,
        -0.5250730514526367,
        -0.39491748809814453,
        -0.28444138169288635,
        -0.18477343022823334,
        -0.09105003625154495,
        0.0,
        0.07958029955625534,
        0.16093020141124725,
        0.24611230194568634,
        0.33791524171829224,
        0.44070982933044434,
        0.5626170039176941,
        0.7229568362236023,
        1.0,
    ),
    usual_group_size=64,
    version=13,
    swapped_codes=((8, 9), (10, 11), (12, 13)),  # so that in bfloat16 the table suits `convert.differences`
)
NAMED: dict[str | None, Format] = {each.name: each for each in (FP8, MXFP4, NF4)}


def format_of(name: str | None, bits: int) -> Format:
    return INTEGERS[bits] if name is None else NAMED[name]
