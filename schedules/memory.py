"""Steps that move tiles between global and shared memory."""

import math

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import For

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import accesses, find, item_bytes
from tir_kernels.lowering.shared import LINE
from tir_kernels.schedules.roles import block_of, written
from tir_kernels.schedules.threads import Warps, by_team, extent, in_rows

VECTOR = 16  # bytes: the most that a thread moves at once


def move_tile(sch: Schedule, name: str, warps: Warps, item: int, alignment: int) -> LoopRV:
    """A team's threads move the tile together, a whole line of memory for each few of them."""
    rows, cols = by_team(sch, name, warps)
    width = math.gcd(alignment // item, extent(sch, cols))
    turn, vector = in_rows(sch, rows, cols, warps.team, width, LINE // item)
    sch.vectorize(vector)
    return turn


def copy_in(sch: Schedule, name: str, warps: Warps, alignment: int = VECTOR, how: str = marks.ASYNC) -> LoopRV:
    source = accesses(block_of(sch, name).body, "global")[0].source
    nest = move_tile(sch, name, warps, item_bytes(source), alignment)
    sch.annotate(nest, marks.COPY, how)
    return nest


def copy_out(sch: Schedule, name: str, warps: Warps) -> None:
    """From shared memory, so that global memory is written in whole lines."""
    sch.annotate(move_tile(sch, name, warps, item_bytes(written(sch, name)), VECTOR), marks.FALLBACK, 1)


def scans(sch: Schedule) -> list[str]:
    """The scans that have no scan inside them."""
    loops = [loop for loop in find(sch.get(sch.get_sblock("tile")), For) if SCAN in loop.annotations]
    innermost = [loop for loop in loops if sum(SCAN in inner.annotations for inner in find(loop, For)) == 1]
    return [loop.body.block.name_hint for loop in innermost]


def pipeline(sch: Schedule, stages: int, warps: Warps | None = None) -> None:
    """Copies in the innermost scans run ahead. With `warps`, their teams do not wait for one another."""
    for name in scans(sch):
        loop = sch.get_loops(name)[-1]
        sch.annotate(loop, marks.STAGES, stages)
        if warps:
            sch.annotate(loop, marks.TEAM, warps.team)
