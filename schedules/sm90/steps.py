"""Steps on TMA and wgmma. Work on fragments is as for sm_80, since the two kinds of product hold them alike."""

import math
from collections.abc import Iterable, Mapping

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from tir_kernels.definitions.blocks import LOAD, STORE
from tir_kernels.intrinsics.warp import GROUP, SHARED, THREADS
from tir_kernels.intrinsics.wgmma import depth_of, wgmma
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import item_bytes, mentions
from tir_kernels.schedules.memory import alignment_of, is_gather
from tir_kernels.schedules.roles import (
    Blocks,
    blocks_in_scans,
    copied_tile,
    operand_dtypes,
    operands,
    role_of,
    writer,
    written,
)
from tir_kernels.schedules.sm80 import steps
from tir_kernels.schedules.threads import (
    Warps,
    by_group,
    by_lane,
    by_team,
    by_warp,
    extent,
    in_fragments,
    in_rows,
    unroll,
)
from tir_kernels.specs.kernel import LINE, VECTOR


def load_by_tma(sch: Schedule, blocks: Blocks, stages: int, held: int = 1) -> None:
    """Loads in a scan get a ring of `stages` tiles, and the others one of `held`."""
    for load in blocks.loads:
        is_box = not is_gather(sch, load) and alignment_of(sch, load) == VECTOR
        nest = sch.get_loops(load)[0] if is_box else gather(sch, load)
        sch.annotate(nest, marks.RING, stages if load in blocks.in_scans else held)


def gather(sch: Schedule, load: str) -> LoopRV:
    """TMA can neither gather rows nor read unaligned ones. The producer's whole warpgroup copies those by cp.async."""
    (*slices, rows, cols), item = sch.get_loops(load), item_bytes(written(sch, load))
    turn, vector = in_rows(sch, rows, cols, GROUP, alignment_of(sch, load) // item, LINE // item)
    sch.vectorize(vector)
    unroll(sch, *slices)
    nest = (*slices, turn)[0]
    sch.annotate(nest, marks.COPY, marks.ASYNC)
    sch.annotate(nest, marks.GATHER, 1)
    return nest


def multiply(sch: Schedule, name: str, warps: Warps) -> LoopRV:
    """Each warpgroup takes 64 rows, or from registers a multiple. Gives the loop that issues its instructions.

    float32 takes one TF32 pass, and its operands must be loaded tiles.
    """
    block, dtypes = sch.get_sblock(name), operand_dtypes(sch, name)
    in_fragments(sch, sch.decompose_reduction(block, sch.get_loops(block)[0]), warps)
    steps.hide_initial_reads(sch, block)
    *share, k = by_team(sch, block, warps)
    i, j = by_group(sch, share, warps)
    k, depth = sch.split(k, [None, depth_of(dtypes[1])])
    sch.reorder(k, i, j, depth)
    reduced = [sch.get(block).iter_vars[-1].var]
    a, b = operands(sch, block)
    transposed = [not mentions(operand.indices[-1], reduced) for operand in (a, b)]
    panel = math.gcd(int(b.source.shape[-1]), LINE // item_bytes(b.source))
    if transposed[1] and warps.across > 1 and extent(sch, j) % panel and panel % extent(sch, j):
        # wgmma cannot start in the middle of a panel and run on into the next, so the tile gets narrower ones.
        sch.annotate(sch.get_loops(writer(sch, b.source))[0], marks.PANEL, math.gcd(panel, extent(sch, j)))
    if "float32" in dtypes:
        for operand in (a, b):
            round_to_tf32(sch, writer(sch, operand.source))
    sch.tensorize(i, wgmma(*dtypes, extent(sch, j), a.source.scope(), *transposed, height=extent(sch, i)))
    sch.unroll(k)
    sch.annotate(k, marks.PRODUCT, 1)
    return k


def round_to_tf32(sch: Schedule, load: str) -> None:
    """wgmma would cut off the low bits, which makes every product too small. TMA rounds them away at no cost."""
    if role_of(sch, load) != LOAD:
        raise ValueError(f"wgmma takes float32 only from a tile that TMA loads, and {load} is computed")
    sch.annotate(sch.get_loops(load)[0], marks.TF32, 1)


def elementwise(sch: Schedule, names: Iterable[str], warps: Warps, outgoing: int = 1) -> None:
    """As for sm_80, but results leave by TMA, with up to `outgoing` panels of each warp on their way."""
    rest = list(names)
    in_scans = blocks_in_scans(sch)
    for store in [name for name in rest if role_of(sch, name) == STORE and name not in in_scans]:
        if (tile := copied_tile(sch, store)) is not None and tile.scope() == SHARED:
            result = writer(sch, tile)
            rest = [other for other in rest if other not in (store, result)]
            by_lane(sch, by_panel(sch, result, warps)[1:], paired=True)
            sch.annotate(by_panel(sch, store, warps)[0], marks.OUTGOING, outgoing)
    steps.elementwise(sch, rest, warps)


def by_panel(sch: Schedule, name: str, warps: Warps) -> list[LoopRV]:
    rows, cols = by_warp(sch, sch.get_loops(name), warps)
    panel, cols = sch.split(cols, [None, math.gcd(LINE // item_bytes(written(sch, name)), extent(sch, cols))])
    sch.reorder(panel, rows, cols)
    return [panel, rows, cols]


def start_in_order(sch: Schedule, names: Iterable[str], products: Mapping[str, LoopRV]) -> None:
    """These blocks of a scan start in this order, each as soon as what it needs is there."""
    for number, name in enumerate(names, 1):
        loops = [products[name]] if name in products else sch.get_loops(name)
        sch.annotate(next(loop for loop in loops if THREADS not in sch.get(loop).annotations), marks.ORDER, number)
