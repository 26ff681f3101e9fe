"""Steps on TMA and wgmma. Work on fragments is as for sm_80, since the two kinds of product hold them alike."""

import math
from collections.abc import Iterable, Mapping

from tvm.ir import TensorLoad
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from tir_kernels.definitions.blocks import LOAD, STORE
from tir_kernels.intrinsics.warp import SHARED, THREADS
from tir_kernels.intrinsics.wgmma import wgmma
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, mentions
from tir_kernels.schedules.roles import copied_tile, named
from tir_kernels.schedules.sm80 import steps
from tir_kernels.schedules.threads import Warps, by_group, by_lane, by_team, by_warp, extent, in_fragments

PANEL = 64  # 16-bit columns in a line of memory


def load_by_tma(sch: Schedule, stages: int, held: int = 1) -> None:
    """Loads in a scan get `stages` slots, and those before it `held`."""
    for name in named(sch, LOAD):
        nest = sch.get_loops(name)[0]
        outside = name in {sch.get(block).name_hint for block in sch.get_child_blocks(sch.get_sblock("tile"))}
        sch.annotate(nest, marks.RING, held if outside else stages)


def multiply(sch: Schedule, name: str, warps: Warps) -> LoopRV:
    """Each group of warps takes 64 rows. Gives the loop that issues its instructions."""
    block = sch.get_sblock(name)
    in_fragments(sch, sch.decompose_reduction(block, sch.get_loops(block)[0]), warps)
    steps.hide_initial_reads(sch, block)
    *share, k = by_team(sch, block, warps)
    i, j = by_group(sch, share, warps)
    k, depth = sch.split(k, [None, 16])
    sch.reorder(k, i, j, depth)
    reduced = [sch.get(block).iter_vars[-1].var]
    a, b = find(sch.get(block).body.value, TensorLoad)[1:]
    transposed = [not mentions(operand.indices[-1], reduced) for operand in (a, b)]
    panel = math.gcd(int(b.source.shape[-1]), PANEL)
    if transposed[1] and extent(sch, j) % panel and panel % extent(sch, j):
        raise ValueError(f"a group's {extent(sch, j)} columns of {name} straddle the panels of {b.source.name}")
    sch.tensorize(i, wgmma(str(b.source.dtype), extent(sch, j), a.source.scope(), *transposed))
    sch.unroll(k)
    sch.annotate(k, marks.PRODUCT, 1)
    return k


def multiply_all(sch: Schedule, names: Iterable[str], warps: Warps) -> dict[str, LoopRV]:
    return {name: multiply(sch, name, warps) for name in names}


def elementwise(sch: Schedule, names: Iterable[str], warps: Warps, outgoing: int) -> None:
    """As for sm_80, but results leave by TMA."""
    rest = list(names)
    for name in named(sch, STORE):
        if (tile := copied_tile(sch, name)) is not None and tile.scope() == SHARED:
            rest = [other for other in rest if other not in (name, f"{name}_tile")]
            by_lane(sch, by_panel(sch, f"{name}_tile", warps)[1:], paired=True)
            sch.annotate(by_panel(sch, name, warps)[0], marks.OUTGOING, outgoing)
    steps.elementwise(sch, rest, warps)


def by_panel(sch: Schedule, name: str, warps: Warps) -> list[LoopRV]:
    rows, cols = by_warp(sch, sch.get_loops(name), warps)
    panel, cols = sch.split(cols, [None, math.gcd(PANEL, extent(sch, cols))])
    sch.reorder(panel, rows, cols)
    return [panel, rows, cols]


def start_in_order(sch: Schedule, names: Iterable[str], products: Mapping[str, LoopRV]) -> None:
    """These blocks of a scan start in this order, each as soon as what it needs is there."""
    for number, name in enumerate(names, 1):
        loops = [products[name]] if name in products else sch.get_loops(name)
        sch.annotate(next(loop for loop in loops if THREADS not in sch.get(loop).annotations), marks.ORDER, number)
