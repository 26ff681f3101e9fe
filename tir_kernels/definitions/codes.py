"""What a code and a scale stand for, in each kind of format. `intrinsics.convert` computes the same in registers."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.blocks import Index, f32
from tir_kernels.specs import packing
from tir_kernels.specs.formats import EXPONENT_BIAS, FLOAT32_MANTISSA_BITS, Format, SmallFloats


def code_value(form: Format, dtype: str, word: Expr, k: Index, zero: Expr | None = None) -> Expr:
    """That of input k's code in this word. Both 16-bit dtypes hold it exactly, unless it is a table's entry."""
    code = word >> packing.locate(0, k, form.bits, form.codes_in_order)[2] & 2**form.bits - 1
    if zero is not None:
        return T.Cast(dtype, code - zero)
    return T.Cast(dtype, small_float(form, code) if isinstance(form, SmallFloats) else entry(form.values, code))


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


def scale_value(form: Format, stored: Expr) -> Expr:
    """As float32. A stored exponent is float32's own, but for 0: that stands for 2 ** -127, which is subnormal."""
    if not form.exponent_scales:
        return stored.astype("float32")
    bits = stored.astype("int32") << FLOAT32_MANTISSA_BITS
    return T.max(T.reinterpret("float32", bits), f32(2.0**-EXPONENT_BIAS))
