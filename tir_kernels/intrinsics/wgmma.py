"""wgmma: C[64, n] += A[64, k] B[n, k]^T, by the four warps of a group. It runs on after it is issued.

k is as many elements as fill 32 bytes. float32 is multiplied as TF32: the tensor cores ignore its 13 lowest bits.
B is in shared memory, and A there or in registers. Each warp holds 16 rows of a fragment, just as for mma.
"""

from functools import cache

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.float8 import stored_as, value
from tir_kernels.intrinsics.warp import PTX_TYPES, SHARED, THREADS, WARP, Operand, elements, ptx, register, word
from tir_kernels.specs import BYTES

# Placeholders for what only the lowering knows.
DESCRIPTOR = "tk_descriptor"  # of a shared tile, from this element on
ACCUMULATES = "tk_accumulates"  # false where C is to start from zero


def depth_of(dtype: str) -> int:
    """The k of one instruction."""
    return 32 // BYTES[dtype]


@cache
def wgmma(
    a_dtype: str, b_dtype: str, cols: int, a_scope: str, a_transposed: bool, b_transposed: bool, height: int = 64
) -> str:
    """A transposed operand is stored with the reduction along its rows.

    A taller A takes an instruction for each 64 rows. Each warp then holds one band of neighbouring rows, and gives each
    instruction 16 of them, which it can do only from registers.
    """
    if height > 64 and a_scope == SHARED:
        raise ValueError(f"a warpgroup takes 64 rows of a tile in shared memory, not {height}")
    can_transpose, depth = BYTES[b_dtype] == 2, depth_of(b_dtype)
    if (a_transposed or b_transposed) and not can_transpose:
        raise ValueError(f"wgmma transposes only 16-bit operands, so tiles of {b_dtype} must be stored with K last")
    a_way, b_way = (-1 if transposed else 1 for transposed in (a_transposed, b_transposed))

    def describe(C: Buffer, A: Buffer, B: Buffer) -> None:
        with elements("SSR", height, cols, depth) as (i, j, k):
            term = value(A[(i, k)[::a_way]], a_dtype) * value(B[(j, k)[::b_way]], b_dtype)
            T.buffer_store(C, C[i, j] + term, [i, j])

    def descriptor(tile: Buffer) -> Expr:
        return tirx.call_pure_extern("uint64", DESCRIPTOR, T.address_of(tile[0, 0]))

    def implement(C: Buffer, A: Buffer, B: Buffer, quad: Expr, lane: Expr) -> None:
        with T.serial(4, annotations={THREADS: WARP}) as warp, T.unroll(height // 64) as part:
            rows = [height // 4 * warp + 16 * part + 8 * m + quad for m in (0, 1)]
            c = [C[row, n + 2 * lane + e] for n in range(0, cols, 8) for row in rows for e in (0, 1)]
            if a_scope == SHARED:
                a, transposes = [descriptor(A)], [int(a_transposed), int(b_transposed)]
            else:
                a = [word(A, row, lane, n) for n in (0, 1) for row in rows]
                transposes = [int(b_transposed)]
            options = [tirx.call_pure_extern("bool", ACCUMULATES), 1, 1, *(transposes if can_transpose else [])]
            types = f"f32.{PTX_TYPES[a_dtype]}.{PTX_TYPES[b_dtype]}"
            ptx(f"wgmma.mma_async.sync.aligned.m64n{cols}k{depth}.{types}", *c, *a, descriptor(B), *options)

    operands = [
        Operand((height, depth)[::a_way], stored_as(a_dtype), a_scope),
        Operand((cols, depth)[::b_way], stored_as(b_dtype), SHARED),
    ]
    name = f"wgmma_{a_dtype}_{b_dtype}_{cols}_{a_scope}_{a_transposed}_{b_transposed}_{height}"
    return register(name, Operand((height, cols), "float32"), operands, describe, implement, True)
