"""Steps that move tiles between global and shared memory."""

import math

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import For

from tir_kernels.definitions.blocks import ALIGNMENT, GATHERED
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import accesses, find, item_bytes, mark
from tir_kernels.schedules.roles import block_of, main_loops, written
from tir_kernels.schedules.threads import Warps, by_team, extent, in_rows
from tir_kernels.specs.kernel import LINE, VECTOR


def move_tile(sch: Schedule, name: str, warps: Warps, item: int, alignment: int) -> LoopRV:
    """A team's threads move the tile together, a whole line of memory for each few of them."""
    rows, cols = by_team(sch, name, warps)
    width = math.gcd(alignment // item, extent(sch, cols))
    turn, vector = in_rows(sch, rows, cols, warps.team, width, LINE // item)
    sch.vectorize(vector)
    return turn


def copy_in(sch: Schedule, name: str, warps: Warps, how: str = marks.ASYNC) -> LoopRV:
    """A load, in the widest vectors that its tensor's alignment allows: by cp.async, or THROUGH_REGISTERS."""
    block = block_of(sch, name)
    _, element, _ = block.body.value.args  # if inside, then the element, else zero
    source = accesses(element, "global")[0].source
    nest = move_tile(sch, name, warps, item_bytes(source), alignment_of(sch, name))
    sch.annotate(nest, marks.COPY, how)
    if is_gather(sch, name):
        sch.annotate(nest, marks.GATHER, 1)
    return nest


def alignment_of(sch: Schedule, load: str) -> int:
    return int(block_of(sch, load).annotations.get(ALIGNMENT, VECTOR))


def is_gather(sch: Schedule, name: str) -> bool:
    return GATHERED in block_of(sch, name).annotations


def copy_out(sch: Schedule, name: str, warps: Warps) -> None:
    """From shared memory, so that global memory is written in whole lines."""
    sch.annotate(move_tile(sch, name, warps, item_bytes(written(sch, name)), VECTOR), marks.FALLBACK, 1)


def pipeline(sch: Schedule, stages: int, warps: Warps | None = None) -> None:
    """Copies in the innermost scans run ahead. With `warps`, their teams do not wait for one another."""
    for loop in main_loops(sch):
        if not any(mark(inner, marks.COPY) for inner in find(sch.get(loop), For)):
            continue
        sch.annotate(loop, marks.STAGES, stages)
        if warps:
            sch.annotate(loop, marks.TEAM, warps.team)
