"""What the 8-bit floats stand for.

Kernels keep them as uint8, since neither CUDA for Ampere nor LLVM has such a type. Only a product asks for their value.
"""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.specs.kernel import E5M2, FLOAT8

E4M3_NAN, FLOAT16_NAN = 0x7F, 0x7E00  # without the sign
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
