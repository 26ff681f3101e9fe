"""The layer whose input is FP8 too. Its weight's words are wgmma's left operand, in registers, just as they are."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import ACCUMULATED, CONVERT
from tir_kernels.intrinsics.warp import LANE, QUAD, WORD
from tir_kernels.lowering import marks
from tir_kernels.schedules.roles import Blocks, grid_loops, only, place_buffers
from tir_kernels.schedules.sm80.quantized import load_words
from tir_kernels.schedules.sm90.quantized import transpose_through_shared
from tir_kernels.schedules.sm90.steps import load_by_tma, multiply
from tir_kernels.schedules.threads import Warps, by_warp, deal, in_fragments, launch, unroll
from tir_kernels.specs import GemmConfig, Spec


def schedule(sch: Schedule, spec: Spec, config: GemmConfig) -> None:
    """Each warpgroup takes 64 outputs. The tiles of a cluster share their tokens."""
    blocks, warps = Blocks(sch), Warps(config.warp_cols, config.warp_rows, grouped=True)
    launch(sch, config.group)
    sch.annotate(grid_loops(sch)[0], marks.CLUSTER, config.cluster)
    place_buffers(sch, shared=blocks.results)
    load_by_tma(sch, blocks, config.stages)
    codes = only(blocks.with_role(CONVERT), "tile of codes")
    words = load_words(sch, blocks, warps)
    in_words(sch, codes, warps)
    for product in blocks.products:
        multiply(sch, product, warps)
    ends = [blocks.elementwise.index(name) for name in blocks.with_role(ACCUMULATED)]
    for name in blocks.elementwise[: ends[0]]:
        if name not in (words, codes):
            in_fragments(sch, name, warps)
    for start, stop in zip(ends, [*ends[1:], None], strict=True):  # each strip has an epilogue of its own
        transpose_through_shared(sch, blocks.elementwise[start:stop], warps)


def in_words(sch: Schedule, name: str, warps: Warps) -> None:
    """As `in_fragments`, for an operand of single bytes, of which a lane holds four neighbours."""
    rows, cols = by_warp(sch, sch.get_loops(name), warps)
    (half, quad), (run, lane, word) = sch.split(rows, [None, 8]), sch.split(cols, [None, 4, WORD])
    deal(sch, quad, QUAD)
    deal(sch, lane, LANE)
    unroll(sch, half, run)
    sch.vectorize(word)
