"""One light schedule for every definition on the CPU: tiles in parallel, and products in vector registers."""

import math

from tvm.ir import TensorLoad
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from tir_kernels.definitions.blocks import FOLD, PRODUCT
from tir_kernels.lowering.ir import find, mentions
from tir_kernels.schedules.roles import named
from tir_kernels.schedules.threads import extent

ROWS, COLS = 4, 16  # of the sums that are held at once: eight of AVX2's sixteen registers


def schedule(sch: Schedule) -> None:
    for name in named(sch, PRODUCT):
        multiply(sch, name)
    if "dot" in named(sch, FOLD):  # the backward pass subtracts it from a product that may be nearly equal
        in_pieces(sch, sch.get_sblock("dot"), 8)
    sch.parallel(sch.fuse(*sch.get_loops("tile")))


def in_pieces(sch: Schedule, block: SBlockRV, terms: int) -> SBlockRV:
    """Sums so many terms at a time apart, as the GPU does. One running sum has twice the rounding error."""
    *outer, k = sch.get_loops(block)
    pieces, _ = sch.split(k, [None, terms])
    sch.reorder(pieces, *outer)
    return sch.rfactor(pieces, 0)


def multiply(sch: Schedule, name: str) -> None:
    block = sch.get_sblock(name)
    right = find(sch.get(block).body.value, TensorLoad)[-1]
    if mentions(right.indices[-1], [sch.get(block).iter_vars[-1].var]):  # vectors run along the result's rows
        packed = sch.cache_read(block, len(sch.get(block).reads) - 1, "global")
        sch.transform_layout(packed, ("write", 0), lambda row, col: (col, row))
    if right.ty.dtype == "float32":
        block = in_pieces(sch, block, 16)
    *_, i, j, k = sch.get_loops(block)
    i, rows = sch.split(i, [None, ROWS])
    j, cols = sch.split(j, [None, math.gcd(COLS, extent(sch, j))])
    sch.reorder(j, i, k, rows, cols)
    sch.unroll(rows)
    sch.vectorize(cols)
    sch.decompose_reduction(block, k)
