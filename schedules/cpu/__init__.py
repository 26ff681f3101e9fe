"""One light schedule for every definition on the CPU: tiles in parallel, and products in vector registers."""

import math

from tvm.ir import TensorLoad
from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import PRODUCT
from tir_kernels.lowering.ir import find, mentions
from tir_kernels.schedules.roles import named
from tir_kernels.schedules.threads import extent

ROWS, COLS = 4, 16  # of the sums that are held at once: eight of AVX2's sixteen registers


def schedule(sch: Schedule) -> None:
    for name in named(sch, PRODUCT):
        multiply(sch, name)
    sch.parallel(sch.fuse(*sch.get_loops("tile")))


def multiply(sch: Schedule, name: str) -> None:
    block = sch.get_sblock(name)
    right = find(sch.get(block).body.value, TensorLoad)[-1]
    if mentions(right.indices[-1], [sch.get(block).iter_vars[-1].var]):  # vectors run along the result's rows
        packed = sch.cache_read(block, len(sch.get(block).reads) - 1, "global")
        sch.transform_layout(packed, ("write", 0), lambda row, col: (col, row))
    i, j, k = sch.get_loops(block)
    i, rows = sch.split(i, [None, ROWS])
    j, cols = sch.split(j, [None, math.gcd(COLS, extent(sch, j))])
    sch.reorder(j, i, k, rows, cols)
    sch.unroll(rows)
    sch.vectorize(cols)
    sch.decompose_reduction(block, k)
