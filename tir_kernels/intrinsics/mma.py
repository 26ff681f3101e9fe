"""mma: C[16, 8] += A[16, k] B[8, k]^T on the tensor cores, for every dtype."""

from collections.abc import Sequence
from functools import cache

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.float8 import stored_as, value
from tir_kernels.intrinsics.float8 import to_float16
from tir_kernels.intrinsics.warp import PTX_TYPES, Operand, elements, ptx, register, registers, word
from tir_kernels.specs.kernel import FLOAT8

HALF = "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32"
TF32 = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
HALF_PLACE, KEPT_BITS = 2.0**-11, 0xFFFFE000  # the tensor cores ignore the 13 lowest bits of a float32
SIGN_AND_EXPONENT = 0xFF800000


def depth_of(dtype: str) -> int:
    """The k of one intrinsic."""
    return 32 if dtype in FLOAT8 else 16


@cache
def mma(a_dtype: str, b_dtype: str, one_pass: bool = False) -> str:
    """float32 is multiplied as three TF32 products, or with `one_pass` as one. 8-bit floats become float16 first."""
    depth = depth_of(a_dtype)

    def describe(C: Buffer, A: Buffer, B: Buffer) -> None:
        with elements("SSR", 16, 8, depth) as (i, j, k):
            T.buffer_store(C, C[i, j] + value(A[i, k], a_dtype) * value(B[j, k], b_dtype), [i, j])

    def implement(C: Buffer, A: Buffer, B: Buffer, quad: Expr, lane: Expr) -> None:
        c = [C[8 * m + quad, 2 * lane + e] for m in (0, 1) for e in (0, 1)]
        if a_dtype == "float32":
            # mma gives a lane inputs `lane` and `lane + 4`. Its two neighbours do as well, since A and B agree.
            a = [A[8 * m + quad, 8 * n + 2 * lane + e] for n in (0, 1) for e in (0, 1) for m in (0, 1)]
            b = [B[quad, 8 * n + 2 * lane + e] for n in (0, 1) for e in (0, 1)]
            (tf32_once if one_pass else tf32_thrice)(c, a, b)
            return
        a = [word(A, 8 * m + quad, lane, n) for n in (0, 1) for m in (0, 1)]
        b = [word(B, quad, lane, n) for n in (0, 1)]
        if a_dtype not in FLOAT8:
            ptx(HALF.format(PTX_TYPES[a_dtype]), *c, *a, *b, *c)
            return
        # Each register becomes two. One product takes the first of each and another the second: A and B agree on that
        # order of the inputs. NVRTC sees that a register's conversions are the same for all its uses, and makes one.
        converted = [*(to_float16(x, a_dtype) for x in a), *(to_float16(x, b_dtype) for x in b)]
        for halves in zip(*converted, strict=True):
            ptx(HALF.format("f16"), *c, *halves, *c)

    operands = [Operand((16, depth), stored_as(a_dtype)), Operand((8, depth), stored_as(b_dtype))]
    name = f"mma_{a_dtype}_{b_dtype}_{one_pass}"
    return register(name, Operand((16, 8), "float32"), operands, describe, implement, True)


def multiply(c: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    for n in (0, 1):
        ptx(TF32, *c, *a[4 * n : 4 * n + 4], *b[2 * n : 2 * n + 2], *c)


def nearest_tf32(x: Expr) -> Expr:
    """Its bits. Half a place is added by an fma, which keeps NaN and infinity and, rounding down, makes none."""
    power = T.reinterpret("float32", T.reinterpret("uint32", x) & T.uint32(SIGN_AND_EXPONENT))
    raised = tirx.call_pure_extern("float32", "__fmaf_rz", power, T.float32(HALF_PLACE), x)
    return T.Bind(T.reinterpret("uint32", raised) & T.uint32(KEPT_BITS))


def tf32_once(c: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    multiply(c, *([nearest_tf32(x) for x in operand] for operand in (a, b)))


def tf32_thrice(c: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """x = high + low, and low * low is too small to matter.

    The tensor cores cut their sums where float32 rounds. So these 16 products are summed apart, smallest first, and
    then added to the accumulator by an ordinary addition.
    """

    def split(values: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        highs = [nearest_tf32(x) for x in values]
        lows = (x - T.reinterpret("float32", high) for x, high in zip(values, highs, strict=True))
        return highs, [T.Bind(T.reinterpret("uint32", low * (1 + HALF_PLACE))) for low in lows]  # so cutting rounds

    (a_high, a_low), (b_high, b_low), sums = split(a), split(b), registers("tile_sums", 4, "float32")
    part = [sums[n] for n in range(4)]
    for n in range(4):
        T.buffer_store(sums, T.float32(0), [n])
    multiply(part, a_low, b_high)
    multiply(part, a_high, b_low)
    for n in range(4):  # an infinite operand's low part is NaN, which the maximum drops
        T.buffer_store(sums, T.max(part[n], T.min_value("float32")), [n])
    multiply(part, a_high, b_high)
    for total, term in zip(c, part, strict=True):
        T.buffer_store(total.source, total + term, list(total.indices))
