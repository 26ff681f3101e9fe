"""wgmma: C[64, n] += A[64, 16] B[n, 16]^T, by the four warps of a group. It runs on after it is issued.

B is in shared memory, and A there or in registers. Each warp holds 16 rows of a fragment, just as for mma.
"""

from functools import cache

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.intrinsics.warp import PTX_TYPES, SHARED, THREADS, WARP, Operand, elements, pair, ptx, register

# Placeholders for what only the lowering knows.
DESCRIPTOR = "tk_descriptor"  # of a shared tile, from this element on
ACCUMULATES = "tk_accumulates"  # false where C is to start from zero


@cache
def wgmma(dtype: str, cols: int, a_scope: str, a_transposed: bool, b_transposed: bool) -> str:
    """A transposed operand is stored with the reduction along its rows."""
    a_way, b_way = (-1 if transposed else 1 for transposed in (a_transposed, b_transposed))

    def describe(C: Buffer, A: Buffer, B: Buffer) -> None:
        with elements("SSR", 64, cols, 16) as (i, j, k):
            term = A[(i, k)[::a_way]].astype("float32") * B[(j, k)[::b_way]].astype("float32")
            T.buffer_store(C, C[i, j] + term, [i, j])

    def descriptor(tile: Buffer) -> Expr:
        return tirx.call_pure_extern("uint64", DESCRIPTOR, T.address_of(tile[0, 0]))

    def implement(C: Buffer, A: Buffer, B: Buffer, quad: Expr, lane: Expr) -> None:
        with T.serial(4, annotations={THREADS: WARP}) as warp:
            rows = [16 * warp + 8 * m + quad for m in (0, 1)]
            c = [C[row, n + 2 * lane + e] for n in range(0, cols, 8) for row in rows for e in (0, 1)]
            if a_scope == SHARED:
                a, transposes = [descriptor(A)], [int(a_transposed), int(b_transposed)]
            else:
                a = [T.reinterpret("uint32", A[row, pair(lane, n)]) for n in (0, 1) for row in rows]
                transposes = [int(b_transposed)]
            instruction = "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1}".format(cols, PTX_TYPES[dtype])
            ptx(instruction, *c, *a, descriptor(B), tirx.call_pure_extern("bool", ACCUMULATES), 1, 1, *transposes)

    operands = [Operand((64, 16)[::a_way], dtype, a_scope), Operand((cols, 16)[::b_way], dtype, SHARED)]
    name = f"wgmma_{dtype}_{cols}_{a_scope}_{a_transposed}_{b_transposed}"
    return register(name, Operand((64, cols), "float32"), operands, describe, implement, True)
