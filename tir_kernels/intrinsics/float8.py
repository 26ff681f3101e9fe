"""8-bit floats to float16 in registers, four at a time, for cards whose tensor cores do not take them.

A weight's converter (`convert.py`) may assume that no code is NaN. An operand of a product may hold any code.
"""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.float8 import E4M3_TO_FLOAT16
from tir_kernels.intrinsics.convert import INTERLEAVING, encoded, twice
from tir_kernels.specs.kernel import E5M2

# Not volatile, as TVM's own instructions are, so that NVRTC may merge equal ones.
TIMES = """__forceinline__ __device__ unsigned times_f16x2(unsigned a, unsigned b) {
  asm("mul.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
  return a;
}
"""


def in_each_byte(bits: int) -> Expr:
    return T.uint32(bits * 0x01010101)


def joined(low_bytes: Expr, high_bytes: Expr) -> list[Expr]:
    """Four 16-bit numbers in two registers."""
    selectors = map(T.uint32, INTERLEAVING)
    return [tirx.call_pure_extern("uint32", "__byte_perm", low_bytes, high_bytes, selector) for selector in selectors]


def to_float16(codes: Expr, dtype: str) -> list[Expr]:
    """A register of four codes, as two registers of float16. `definitions.float8.value` says how the bits move."""
    if dtype == E5M2:
        return joined(T.uint32(0), codes)
    codes, top, rest, one = T.Bind(codes), in_each_byte(0x80), in_each_byte(0x7F), T.uint32(1)
    # Adding 1 carries into the top bit only from NaN's code. That bit then fills float16's exponent with ones.
    widened = (codes & rest) | ((codes & rest) + in_each_byte(1) & top)
    high_bytes, low_bytes = T.Bind(codes & top | widened >> one & rest), T.Bind(codes << T.uint32(7) & top)
    factor = twice(encoded(E4M3_TO_FLOAT16, "float16"))
    return [
        T.cuda.func_call("times_f16x2", pair, factor, source_code=TIMES, return_type="uint32")
        for pair in joined(low_bytes, high_bytes)
    ]
