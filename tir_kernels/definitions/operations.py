"""The operations of an `Expression` in TensorIR, with PyTorch's meanings.

Operands are variables or constants, so a formula here may use each more than once. Integers come as int32 or int64,
whatever their dtype, and booleans as int32 unless the operation is in LOGIC.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import tirx as T

from tir_kernels.specs.expression import MATHEMATICS

ROUGH_TANH = "rough_tanhf"  # right to 11 bits. TVM's own tanh cancels near 0 on the CPU.
ROUGH_DIVIDE = "rough_dividef"  # right to 2 ulp. The exact division calls a subroutine, which would stall wgmma.
UNSIMPLIFIED = "unsimplified_"  # and a dtype: gives its argument back

Operations = dict[str, Callable[..., Expr]]


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def like(value: Expr, constant: float) -> Expr:
    return tirx.const(constant, dtype_of(value))


def unsimplified(value: Expr) -> Expr:
    """The same value, which TVM cannot see into.

    Its simplifier writes each variable out in full, and takes minutes over a few nested selects. It also assumes that
    no integer wraps, and fails on some floats. The lowering takes the call away again.
    """
    if dtype_of(value) == "bool":
        return tirx.NE(unsimplified(value.astype("int32")), 0)
    return tirx.call_extern(dtype_of(value), UNSIMPLIFIED + dtype_of(value), value)


def named(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """use(value), with the value worked out once."""
    variable = Var("part", dtype_of(value))
    return tirx.Let(variable, unsimplified(value), use(variable))


def library(name: str, *operands: Expr) -> Expr:
    """A function of C's math.h, which CUDA has too."""
    dtype = dtype_of(operands[0])
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)


def rounds_up(rest: Expr, divisor: Expr) -> Expr:
    """Whether a division that rounded towards zero, and left this rest, has passed the floor."""
    zero = like(rest, 0)
    return T.Or(T.And(rest < zero, divisor > zero), T.And(rest > zero, divisor < zero))


def floored(rest: Expr, divisor: Expr) -> Expr:
    return named(rest, lambda rest: tirx.Select(rounds_up(rest, divisor), rest + divisor, rest))


def is_equal(value: Expr, constant: int) -> Expr:
    """1 or 0. TVM's simplifier takes seconds over an integer's Select inside another's condition."""
    return tirx.Cast(dtype_of(value), tirx.EQ(value, like(value, constant)))


def harmless(divisor: Expr) -> Expr:
    """A CPU traps on a division by 0, and of the least integer by -1. A formula runs on hidden elements too."""
    return divisor + is_equal(divisor, 0) + is_equal(divisor, -1) * 2


def integer_floor_divide(a: Expr, b: Expr) -> Expr:
    return tirx.FloorDiv(a, harmless(b)) * (1 - is_equal(b, -1) * 2)


def divide_by_inverse(a: Expr, inverse: Expr, shift: Expr) -> Expr:
    """An int32 from 0 on over a positive d, given 2^(31 + shift) / d rounded up."""
    twice, inverse = (each.astype("uint64") for each in (a.astype("uint32") << T.uint32(1), inverse.astype("uint32")))
    return (twice * inverse >> T.uint64(32)).astype("int32") >> shift


def floor_divide_by_inverse(a: Expr, inverse: Expr, shift: Expr) -> Expr:
    """Below 0 it uses that a // d = ~(~a // d)."""
    sign = a >> 31
    return divide_by_inverse(a ^ sign, inverse, shift) ^ sign


def real_floor_divide(a: Expr, b: Expr) -> Expr:
    """As Python does it: floor(a / b) is one too large where the quotient is rounded up to a whole number."""
    whole = library("rint", (a - floored(library("fmod", a, b), b)) / b)
    return tirx.Select(b == like(b, 0), a / b, whole)


def integer_power(base: Expr, exponent: Expr) -> Expr:
    """Exact up to 2^53. A negative exponent gives 0, unless the base is 1 or -1."""
    power = library("pow", base.astype("float64"), exponent.astype("float64"))
    return tirx.Select(T.And(exponent < 0, T.Or(base > 1, base < -1)), like(power, 0), library("rint", power))


def shift_count(count: Expr) -> Expr:
    """C leaves a shift by the width or more undefined. PyTorch shifts all the bits out, as for a negative count."""
    return tirx.Select(T.And(count >= 0, count < 64), count, like(count, 63))


def shift_left(a: Expr, count: Expr) -> Expr:
    shifted = (a.astype("uint64") << shift_count(count).astype("uint64")).astype("int64")
    return tirx.Select(T.And(count >= 0, count < 64), shifted, T.int64(0))


LOGIC: Operations = {"bitwise_and": T.And, "bitwise_or": T.Or, "bitwise_not": T.Not}
COMMON: Operations = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: getattr(tirx, name.upper()) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "detach": lambda x: x,
}
ON_INTEGERS: Operations = COMMON | {
    "neg": lambda x: like(x, 0) - x,
    "abs": lambda x: tirx.Select(x < like(x, 0), like(x, 0) - x, x),
    "maximum": T.max,
    "minimum": T.min,
    "clamp_min": T.max,
    "clamp_max": T.min,
    "floor_divide": integer_floor_divide,
    "remainder": lambda a, b: tirx.FloorMod(a, harmless(b)),
    "fmod": lambda a, b: T.truncmod(a, harmless(b)),
    "pow": integer_power,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": shift_left,
    "bitwise_right_shift": lambda a, count: a.astype("int64") >> shift_count(count).astype("int64"),
}
ON_REALS: Operations = COMMON | {
    **{name: partial(library, name) for name in (*MATHEMATICS, "fmod", "pow", "atan2")},
    "round": partial(library, "rint"),  # halves go to the even neighbour
    "abs": T.abs,
    "neg": lambda x: x * like(x, -1),
    "div": tirx.Div,
    "rsqrt": lambda x: like(x, 1) / library("sqrt", x),
    "sigmoid": lambda x: like(x, 1) / (library("exp", x * like(x, -1)) + like(x, 1)),
    "isnan": T.isnan,
    "ne": lambda a, b: tirx.any(a < b, a > b, T.isnan(a), T.isnan(b)),  # TVM's is false for a NaN on the CPU
    # The hardware's max and min would lose a NaN.
    "maximum": lambda a, b: tirx.Select(T.Or(a < b, T.isnan(b)), b, a),
    "minimum": lambda a, b: tirx.Select(T.Or(a > b, T.isnan(b)), b, a),
    "clamp_min": lambda x, low: tirx.Select(T.Or(x < low, T.isnan(low)), low, x),
    "clamp_max": lambda x, high: tirx.Select(T.Or(x > high, T.isnan(high)), high, x),
    "floor_divide": real_floor_divide,
    "remainder": lambda a, b: floored(library("fmod", a, b), b),
}


def rough_divide(a: Expr, b: Expr) -> Expr:
    return tirx.call_pure_extern("float32", ROUGH_DIVIDE, a, b)


# For float32 values that end up rounded to 16 bits: an instruction or two each, in place of a library's tens.
ROUGHLY: Operations = ON_REALS | {
    "exp": lambda x: T.exp2(x * math.log2(math.e)),
    "exp2": T.exp2,
    "tanh": lambda x: tirx.call_pure_extern("float32", ROUGH_TANH, x),
    "div": rough_divide,
    "sigmoid": lambda x: rough_divide(like(x, 1), T.exp2(x * -math.log2(math.e)) + 1.0),
}
