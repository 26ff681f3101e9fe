"""A reduction along the rows of a fragment: each lane takes its own columns, then the quad shuffles."""

from functools import cache, reduce

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.intrinsics.warp import Operand, elements, register, registers


@cache
def row_reduction(combine: type[tirx.Max] | type[tirx.Add], cols: int) -> str:
    """Eight rows. The result is left in all four lanes of a row's quad."""

    def describe(whole: Buffer, parts: Buffer) -> None:
        with elements("SR", 8, cols) as (i, j):
            T.buffer_store(whole, combine(whole[i], parts[i, j]), [i])

    def implement(whole: Buffer, parts: Buffer, quad: Expr, lane: Expr) -> None:
        value = registers("value", 1, "float32")
        run = min(2, cols // 4)
        mine = (parts[quad, n + run * lane + e] for n in range(0, cols, 4 * run) for e in range(run))
        T.buffer_store(value, reduce(combine, mine), [0])
        for distance in (1, 2):
            other = T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), value[0], distance, 32, 32)
            T.buffer_store(value, combine(value[0], other), [0])
        T.buffer_store(whole, combine(whole[quad], value[0]), [quad])

    whole, parts = Operand((8,), "float32"), Operand((8, cols), "float32")
    return register(f"row_{combine.__name__}_{cols}", whole, [parts], describe, implement, True)
