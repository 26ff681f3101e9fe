"""ldmatrix: four quarters, each of 8 rows of 16 bytes, from shared memory to a fragment."""

from functools import cache

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.intrinsics.warp import SHARED, WORD, Operand, elements, ptx, register, registers
from tir_kernels.specs.kernel import BYTES, VECTOR

# Quarter r's (row, column), in the order of mma's registers, which must be consecutive or ptxas adds moves.
ORDERS = {"a": lambda r: (r % 2, r // 2), "b": lambda r: (r // 2, r % 2), "thin": lambda r: (r * 0, r)}
QUARTERS = {"a": (2, 2), "b": (2, 2), "thin": (1, 4)}  # down and across


def fragment_shape(dtype: str, order: str) -> tuple[int, int]:
    down, across = QUARTERS[order]
    return 8 * down, VECTOR // BYTES[dtype] * across


@cache
def ldmatrix(dtype: str, order: str, transposed: bool) -> str:
    """With `transposed`, the fragment is the transpose of the tile."""
    if transposed and BYTES[dtype] != 2:
        raise ValueError("ldmatrix transposes only 16-bit elements, so tiles of bytes must be stored with K last")
    quarter, shape, way = ORDERS[order], fragment_shape(dtype, order), -1 if transposed else 1
    width, held = VECTOR // BYTES[dtype], WORD // BYTES[dtype]  # elements: of a quarter's row, and of a register

    def describe(fragment: Buffer, tile: Buffer) -> None:
        with elements("SS", *shape[::way]) as (i, j):
            T.buffer_store(fragment, tile[i, j], [i, j][::way])

    def implement(fragment: Buffer, tile: Buffer, quad: Expr, lane: Expr) -> None:
        words = registers("words", 4)
        m, n = quarter(quad // 2)[::way]  # threads 8 r to 8 r + 7 name the rows of quarter r
        row = T.address_of(tile[8 * m + 4 * (quad % 2) + lane, width * n])
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", *(words[r] for r in range(4)), row)
        for r, (m, n) in enumerate(map(quarter, range(4))):
            columns = T.Ramp(width * n + held * lane, 1, held)
            T.buffer_store(fragment, T.reinterpret(f"{dtype}x{held}", words[r]), [8 * m + quad, columns])

    fragment, tile = Operand(shape, dtype), Operand(shape[::way], dtype, SHARED)
    return register(f"ldmatrix_{dtype}_{order}_{transposed}", fragment, [tile], describe, implement)
