"""What a code and a scale stand for, in each kind of format. `intrinsics.convert` computes the same in registers."""

import operator
from collections.abc import Sequence
from functools import reduce

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.blocks import Index, f32
from tir_kernels.specs import packing
from tir_kernels.specs.formats import EXPONENT_BIAS, FLOAT32_MANTISSA_BITS, Format, Integers, SmallFloats


def unit_of(form: Format, dtype: str) -> float:
    """A power of two by which the tensor cores get every value too small, so that converting is cheaper.

    An integer is converted as that multiple of bfloat16's least subnormal, 2 ** -133, and one multiplication can raise
    it by no more than 2 ** 127.
    """
    return 2.0**-6 if isinstance(form, Integers) and dtype == "bfloat16" else 1.0


def times(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else value * f32(factor)


def code_value(form: Format, dtype: str, word: Expr, k: Index, zero: Expr | None = None) -> Expr:
    """That of input k's code in this word, times the unit. Both dtypes hold it exactly, unless it is from a table."""
    code = code_in(form, word, packing.locate(0, k, form.bits, form.codes_in_order)[2])
    if zero is not None:
        return T.Cast(dtype, times(T.Cast("float32", code - zero), unit_of(form, dtype)))
    if isinstance(form, SmallFloats):
        return T.Cast(dtype, small_float(form, code))
    return T.Cast(dtype, entry(form.values_in_layout, code))


def code_in(form: Format, word: Expr, lowest: Expr) -> Expr:
    """The code whose bits would be the word's from `lowest` up, if the format did not scatter them."""
    if not form.scattered_bits:
        return word >> lowest & 2**form.bits - 1
    bits = []
    for bit, places in enumerate(zip(*form.scattered_bits, strict=True)):
        digits = sum(place << form.bits * n for n, place in enumerate(places))  # so that one shift looks a place up
        place = (T.int32(digits) >> (lowest & 15) & 15) | (lowest & 16)
        bits.append((word >> place & 1) << bit)
    return reduce(operator.or_, bits)


def small_float(form: SmallFloats, code: Expr) -> Expr:
    """By way of an integer, the multiple of the least value, since a CPU multiplies subnormals very slowly.

    It has no sums, which `tensorize` would reorder in the converter's description and not here.
    """
    sign_bit, steps = 2 ** (form.bits - 1), 2**form.mantissa_bits
    magnitude = code & sign_bit - 1
    exponent, significand = magnitude >> form.mantissa_bits, code & steps - 1 | steps
    multiple = tirx.Select(tirx.EQ(exponent, 0), magnitude, significand << exponent >> 1)
    return T.Cast("float32", multiple) * entry((form.least, -form.least), code >> form.bits - 1)


def entry(values: Sequence[float], index: Expr) -> Expr:
    """values[index], chosen bit by bit."""
    if len(values) == 1:
        return f32(values[0])
    half = len(values) // 2
    return tirx.Select(tirx.EQ(index & half, 0), entry(values[:half], index), entry(values[half:], index))


def scaled(value: Expr, scale: Expr) -> Expr:
    """Their product, rounded once to the value's dtype."""
    return T.Cast(value.ty.dtype, value.astype("float32") * scale.astype("float32"))


def scale_value(form: Format, stored: Expr) -> Expr:
    """As float32. A stored exponent is float32's own, but for 0: that stands for 2 ** -127, which is subnormal."""
    if not form.exponent_scales:
        return stored.astype("float32")
    bits = stored.astype("int32") << FLOAT32_MANTISSA_BITS
    return T.max(T.reinterpret("float32", bits), f32(2.0**-EXPONENT_BIAS))
