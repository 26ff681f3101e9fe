"""8-bit floats in registers: to float16, for cards whose tensor cores do not take them, and from float32.

A weight's converter (`convert.py`) may assume that no code is NaN. An operand of a product may hold any code.
"""

from functools import cache

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.float8 import E4M3_TO_FLOAT16, nearest_e4m3
from tir_kernels.intrinsics.convert import INTERLEAVING, encoded, twice
from tir_kernels.intrinsics.warp import QUAD, WARP, WORD, Operand, ptx, register, registers
from tir_kernels.specs.kernel import E5M2
from tir_kernels.specs.scaled import RUN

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


@cache
def round_to_e4m3() -> str:
    """A warp's 32 runs of float32, one in each lane. The instruction needs compute capability 8.9."""

    def describe(codes: Buffer, values: Buffer) -> None:
        with T.serial(WARP * RUN) as loop, T.sblock("element"):
            k = T.axis.remap("S", [loop])
            T.buffer_store(codes, nearest_e4m3(values[k]), [k])

    def implement(codes: Buffer, values: Buffer, quad: Expr, lane: Expr) -> None:
        halves = registers("pairs", 2, "uint16")
        for first in ((QUAD * quad + lane) * RUN + offset for offset in range(0, RUN, WORD)):
            for n in range(2):  # the first source goes to the upper byte
                ptx("cvt.rn.satfinite.e4m3x2.f32", halves[n], values[first + 2 * n + 1], values[first + 2 * n])
            word = T.Bind(halves[0].astype("uint32") | halves[1].astype("uint32") << T.uint32(16))
            T.buffer_store(codes, T.reinterpret("uint8x4", word), [T.Ramp(first, 1, WORD)])

    codes, values = (Operand((WARP * RUN,), dtype) for dtype in ("uint8", "float32"))
    return register("round_to_e4m3", codes, [values], describe, implement)
