"""What the 8-bit floats stand for.

Kernels keep them as uint8, since neither CUDA for Ampere nor LLVM has such a type. Only a product asks for their value.
"""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.specs.formats import EXPONENT_BIAS, FLOAT32_MANTISSA_BITS, FP8
from tir_kernels.specs.kernel import E5M2, FLOAT8

E4M3_NAN, FLOAT16_NAN = 0x7F, 0x7E00  # without the sign
LARGEST_E4M3, FLOAT32_EXPONENT = 448.0, 0x7F800000
E4M3_TO_FLOAT16 = 2.0 ** (15 - 7)  # the difference of the exponents' biases


def stored_as(dtype: str) -> str:
    return "uint8" if dtype in FLOAT8 else dtype


def value(stored: Expr, dtype: str) -> Expr:
    """An element of this dtype, as float32.

    E5M2 is the upper byte of a float16. E4M3 has one bit of exponent fewer, so set one place lower in a float16 it
    reads as its value over a power of two, subnormals included.
    """
    if dtype not in FLOAT8:
        return stored.astype("float32")
    code = stored.astype("int32")
    if dtype == E5M2:
        return float16_of(code << 8).astype("float32")
    magnitude = tirx.Select(tirx.EQ(code & 0x7F, E4M3_NAN), T.int32(FLOAT16_NAN), (code & 0x7F) << 7)
    return (float16_of((code & 0x80) << 8 | magnitude) * T.float16(E4M3_TO_FLOAT16)).astype("float32")


def float16_of(bits: Expr) -> Expr:
    return T.reinterpret("float16", bits.astype("uint16"))


def nearest_e4m3(x: Expr) -> Expr:
    """The code of the value nearest to a float32 of at most LARGEST_E4M3, or the even code in a tie. NaN stays NaN.

    Adding 2^20 times the magnitude's power of two leaves just three bits of its mantissa, rounded, at the low end of
    the sum's. They count eighths of that power, from 0 to 16, so a carry moves on into the code's exponent.
    """
    bits, dropped = T.reinterpret("int32", x), FLOAT32_MANTISSA_BITS - FP8.mantissa_bits
    least_normal = (EXPONENT_BIAS + 1 - FP8.bias) << FLOAT32_MANTISSA_BITS  # subnormals are spaced as it is
    power = T.max(bits & FLOAT32_EXPONENT, least_normal)
    rounded = T.abs(x) + T.reinterpret("float32", power) * 2.0**dropped
    magnitude = (power - least_normal >> dropped) + (T.reinterpret("int32", rounded) & 0x1F)
    is_nan = bits & 0x7FFFFFFF > FLOAT32_EXPONENT
    return tirx.Select(is_nan, T.int32(E4M3_NAN), magnitude | bits >> 24 & 0x80).astype("uint8")
