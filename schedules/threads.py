"""Steps that deal a block's elements out to threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tir_kernels.intrinsics.warp import GROUP, LANE, QUAD, THREADS, WARP
from tir_kernels.lowering import marks
from tir_kernels.schedules.roles import grid_loops

Block: TypeAlias = SBlockRV | str


@dataclass(frozen=True)
class Warps:
    """A grid of warps over a tile. With `slices` there are several such teams, and tiles have a leading axis."""

    rows: int
    cols: int = 1
    slices: int = 1
    grouped: bool = False  # each four warps down the tile are a warpgroup, as wgmma needs, and a warp has 16 rows
    whole_rows: bool = False  # the warps across the grid do not share out a row's columns, and each does them all

    @property
    def across(self) -> int:
        """Into how many bands a tile's columns are cut."""
        return 1 if self.whole_rows else self.cols

    @property
    def team(self) -> int:
        return WARP * self.rows * self.cols

    @property
    def threads(self) -> int:
        return self.team * self.slices

    def over(self, rows: int, cols: int) -> "Warps":
        """The same warps over another tile, each with as square a share as can be."""
        count = self.rows * self.cols
        if self.grouped:
            return Warps(rows // 16, count // (rows // 16), grouped=True)
        grids = [(down, count // down) for down in range(1, count + 1) if count % down == 0]
        fitting = [(down, across) for down, across in grids if rows % (16 * down) == cols % (16 * across) == 0]
        return Warps(*min(fitting, key=lambda grid: rows / grid[0] + cols / grid[1]))


def extent(sch: Schedule, loop: LoopRV) -> int:
    return int(sch.get(loop).extent)


def deal(sch: Schedule, loop: LoopRV, stride: int) -> None:
    """Thread t takes iteration t // stride % extent."""
    sch.annotate(loop, THREADS, stride)


def unroll(sch: Schedule, *loops: LoopRV) -> None:
    """Registers cannot be indexed at run time, so every loop over them is unrolled."""
    for loop in loops:
        sch.unroll(loop)


def launch(sch: Schedule, group: int = 1, over: int = 1, reverse: bool = False) -> None:
    """A thread block for each tile. `group` values of the `over` loops before the last are launched together."""
    loops = grid_loops(sch)
    for loop in loops:
        sch.annotate(loop, marks.GRID, 1)
    if len(loops) > over:
        sch.annotate(loops[-1 - over], marks.GROUP, group)
    sch.annotate(loops[-1], marks.REVERSE, int(reverse))


def by_team(sch: Schedule, block: Block, warps: Warps) -> list[LoopRV]:
    """The block's loops, less the one over slices."""
    loops = list(sch.get_loops(block))
    while any(key.startswith("tk.") for key in sch.get(loops[0]).annotations):  # those of a step around it
        loops.pop(0)
    if warps.slices > 1:
        deal(sch, loops.pop(0), warps.team)
    return loops


def by_warp(sch: Schedule, loops: Sequence[LoopRV], warps: Warps) -> list[LoopRV]:
    """Each warp takes a band of the rows, and of the columns if there are any. Gives the loops over its share."""
    if not warps.grouped:
        return by_band(sch, loops, [(warps.rows, WARP * warps.cols), (warps.across, WARP)])
    rows, *cols = by_group(sch, loops, warps)
    return [*by_band(sch, [rows], [(4, WARP)]), *cols]


def by_group(sch: Schedule, loops: Sequence[LoopRV], warps: Warps) -> list[LoopRV]:
    return by_band(sch, loops, [(warps.rows // 4, GROUP * warps.cols), (warps.across, GROUP)])


def by_band(sch: Schedule, loops: Sequence[LoopRV], digits: Sequence[tuple[int, int]]) -> list[LoopRV]:
    """Cuts each loop into so many bands, which are dealt to threads so far apart."""
    splits = [sch.split(loop, [count, None]) for loop, (count, _) in zip(loops, digits, strict=False)]
    sch.reorder(*(band for band, _ in splits), *(share for _, share in splits))
    for (band, _), (_, stride) in zip(splits, digits, strict=False):
        deal(sch, band, stride)
    return [share for _, share in splits]


def by_lane(sch: Schedule, loops: Sequence[LoopRV], paired: bool = False) -> LoopRV:
    """Each element goes to the thread that holds it in an mma fragment. With rows alone, a quad's lanes do the same.

    With `paired` a lane's two neighbours move, or are rounded, by one instruction.
    """
    outer, quad = sch.split(loops[0], [None, 8])
    deal(sch, quad, QUAD)
    sch.unroll(outer)
    if len(loops) > 1:
        run, lane, pair = sch.split(loops[1], [None, 4, min(2, extent(sch, loops[1]) // 4)])
        deal(sch, lane, LANE)
        sch.unroll(run)
        (sch.vectorize if paired else sch.unroll)(pair)
    return outer


def in_fragments(sch: Schedule, block: Block, warps: Warps, paired: bool = False) -> LoopRV:
    loops = by_team(sch, block, warps)
    unroll(sch, *loops[2:])
    return by_lane(sch, by_warp(sch, loops[:2], warps), paired)


def in_rows(sch: Schedule, rows: LoopRV, cols: LoopRV, threads: int, width: int, line: int) -> tuple[LoopRV, LoopRV]:
    """Neighbouring threads take neighbouring runs of `width` elements, for at least `line` elements of a row.

    Gives the loop over a thread's rows and the one over a run.
    """
    height, runs = extent(sch, rows), extent(sch, cols) // width
    across = math.gcd(runs, threads, max(line // width, threads // (height & -height)))
    turn, down = sch.split(rows, [None, math.gcd(height, threads // across)])
    stretch, along, run = sch.split(cols, [None, across, width])
    sch.reorder(turn, stretch, down, along)
    deal(sch, along, 1)
    deal(sch, down, across)
    unroll(sch, turn, stretch)
    return turn, run
