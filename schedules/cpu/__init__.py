"""One light schedule for every definition on the CPU: tiles in parallel, and products in vector registers."""

import math

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from tir_kernels.definitions.blocks import ADD, FOLD, IN_PIECES
from tir_kernels.lowering.ir import mentions
from tir_kernels.schedules.roles import Blocks, block_of, grid_loops, operands
from tir_kernels.schedules.threads import extent
from tir_kernels.specs import Config, Spec

ROWS, COLS = 4, 16  # of the sums that are held at once: eight of AVX2's sixteen registers


def schedule(sch: Schedule, spec: Spec, config: Config) -> None:
    blocks = Blocks(sch)
    for product in blocks.products:
        multiply(sch, product)
    for fold in blocks.with_role(FOLD):
        if IN_PIECES in block_of(sch, fold).annotations:
            in_pieces(sch, sch.get_sblock(fold), 8)
    if not blocks.with_role(ADD):  # tiles that add to one tensor take turns, for want of atomics
        sch.parallel(sch.fuse(*grid_loops(sch)))


def in_pieces(sch: Schedule, block: SBlockRV, terms: int) -> SBlockRV:
    """Sums so many terms at a time apart, as the GPU does. One running sum has twice the rounding error."""
    *outer, k = sch.get_loops(block)
    pieces, _ = sch.split(k, [None, terms])
    sch.reorder(pieces, *outer)
    return sch.rfactor(pieces, 0)


def multiply(sch: Schedule, name: str) -> None:
    block = sch.get_sblock(name)
    _, right = operands(sch, block)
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
