"""ldmatrix: four 8 x 8 quarters of 16-bit elements, from shared memory to a fragment."""

from functools import cache

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.intrinsics.warp import SHARED, Operand, elements, pair, ptx, register, registers

# Quarter r's (row, column), in the order of mma's registers, which must be consecutive or ptxas adds moves.
ORDERS = {"a": lambda r: (r % 2, r // 2), "b": lambda r: (r // 2, r % 2), "thin": lambda r: (r * 0, r)}
SHAPES = {"a": (16, 16), "b": (16, 16), "thin": (8, 32)}


@cache
def ldmatrix(dtype: str, order: str, transposed: bool) -> str:
    """With `transposed`, the fragment is the transpose of the tile."""
    quarter, shape, way = ORDERS[order], SHAPES[order], -1 if transposed else 1

    def describe(fragment: Buffer, tile: Buffer) -> None:
        with elements("SS", *shape[::way]) as (i, j):
            T.buffer_store(fragment, tile[i, j], [i, j][::way])

    def implement(fragment: Buffer, tile: Buffer, quad: Expr, lane: Expr) -> None:
        words = registers("words", 4)
        m, n = quarter(quad // 2)[::way]  # threads 8 r to 8 r + 7 name the rows of quarter r
        row = T.address_of(tile[8 * m + 4 * (quad % 2) + lane, 8 * n])
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", *(words[r] for r in range(4)), row)
        for r, (m, n) in enumerate(map(quarter, range(4))):
            T.buffer_store(fragment, T.reinterpret(f"{dtype}x2", words[r]), [8 * m + quad, pair(lane, n)])

    fragment, tile = Operand(shape, dtype), Operand(shape[::way], dtype, SHARED)
    return register(f"ldmatrix_{dtype}_{order}_{transposed}", fragment, [tile], describe, implement)
