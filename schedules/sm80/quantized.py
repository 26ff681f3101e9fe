"""The dequantizing matmul. Words keep one layout from global memory to registers, and are converted there."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from tir_kernels.definitions.blocks import CONVERT
from tir_kernels.intrinsics.convert import convert
from tir_kernels.intrinsics.warp import LANE, QUAD
from tir_kernels.lowering import marks
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import Blocks, block_of, place_buffers, writer
from tir_kernels.schedules.sm80.gemm import finish_through_shared
from tir_kernels.schedules.sm80.steps import Computed, elementwise, multiply, tensorize
from tir_kernels.schedules.threads import Warps, by_team, by_warp, deal, in_fragments, launch, unroll
from tir_kernels.specs import Dequantize, GemmConfig, RowsConfig, packing
from tir_kernels.specs.products import Codes


def schedule(sch: Schedule, spec: Codes, config: GemmConfig, group: int = 1) -> None:
    """Teams of warps take slices of K. Each fetches only what it reads, so none waits for another."""
    blocks = Blocks(sch)
    warps = Warps(config.warp_cols, config.warp_rows, config.slices)  # the fragments' rows are outputs
    launch(sch, group)  # blocks that share weights are neighbours, so the second finds them in L2
    place_buffers(sch, shared=blocks.epilogue[:1])
    for load in blocks.loads:
        is_activations = load in blocks.right.values()
        sch.annotate(copy_in(sch, load, warps), marks.UNFILLED, int(is_activations))
    words = load_words(sch, blocks, warps)
    for product, codes in blocks.left.items():
        multiply(sch, product, warps, left=Computed(codes, packing.tile_depth(spec.bits) // 2))
        convert_codes(sch, spec, sch.get_loops(codes)[-2:], config.prescaled)
    for name in blocks.elementwise:
        if name not in (words, *blocks.with_role(CONVERT), *blocks.epilogue):
            in_fragments(sch, name, warps)
    finish_through_shared(sch, blocks.epilogue, warps, transposed=True)
    pipeline(sch, config.stages, warps)


def schedule_dequantize(sch: Schedule, spec: Dequantize, config: RowsConfig) -> None:
    blocks, warps = Blocks(sch), Warps(config.warps)
    launch(sch)
    place_buffers(sch, shared=blocks.results)
    for load in blocks.loads:
        copy_in(sch, load, warps)
    words = load_words(sch, blocks, warps)
    for codes in blocks.with_role(CONVERT):
        convert_codes(sch, spec, by_warp(sch, sch.get_loops(codes), warps))
    elementwise(sch, [name for name in blocks.elementwise if name not in (words, *blocks.with_role(CONVERT))], warps)


def load_words(sch: Schedule, blocks: Blocks, warps: Warps) -> str:
    """Each lane takes its four words of a tile in one load. Gives that block: a converter reads its tile first."""
    fragment = writer(sch, block_of(sch, blocks.with_role(CONVERT)[0]).reads[0].source)
    rows, cols = by_team(sch, fragment, warps)
    (cols,) = by_warp(sch, [cols], warps)
    tile, quad, lane, vector = sch.split(cols, [None, 8, 4, 4])
    deal(sch, quad, QUAD)
    deal(sch, lane, LANE)
    unroll(sch, rows, tile)
    sch.vectorize(vector)
    return fragment


def convert_codes(sch: Schedule, spec: Codes, loops: list[LoopRV], prescaled: bool = False) -> None:
    tensorize(sch, loops, (16, packing.tile_depth(spec.bits) // 2), convert(spec.weight_format, spec.dtype, prescaled))
