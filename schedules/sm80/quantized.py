"""The dequantizing matmul. Words keep one layout from global memory to registers, and are converted there."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from tir_kernels.definitions.blocks import FOLD, LOAD, MAP, PRODUCT, STORE
from tir_kernels.intrinsics.convert import convert
from tir_kernels.intrinsics.warp import LANE, LOCAL, QUAD
from tir_kernels.lowering import marks
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import named, place_buffers
from tir_kernels.schedules.sm80.gemm import OUTPUT, sum_through_shared
from tir_kernels.schedules.sm80.steps import Made, elementwise, multiply, results, tensorize
from tir_kernels.schedules.threads import Warps, by_team, by_warp, deal, in_fragments, launch, unroll
from tir_kernels.specs import Dequantize, GemmConfig, QuantizedMatmul, RowsConfig, packing
from tir_kernels.specs.products import Codes


def schedule(sch: Schedule, spec: QuantizedMatmul, config: GemmConfig) -> None:
    """Teams of warps take slices of K. Each fetches only what it reads, so none waits for another."""
    warps = Warps(config.warp_cols, config.warp_rows, config.slices)  # the fragments' rows are outputs
    launch(sch)  # blocks that share weights are neighbours, so the second finds them in L2
    place_buffers(sch, shared=["ended"])
    for name in named(sch, LOAD):
        sch.annotate(copy_in(sch, name, warps), marks.UNFILLED, int(name.startswith("x")))
    others = [name for name in named(sch, MAP, FOLD, STORE) if name not in OUTPUT and not name.startswith("integers")]
    load_words(sch, warps)
    for name in named(sch, PRODUCT):
        integers = name.replace("dots", "integers")
        multiply(sch, name, warps, left=Made(integers, packing.tile_depth(spec.bits) // 2))
        convert_codes(sch, spec, sch.get_loops(integers)[-2:])
    for name in others:
        in_fragments(sch, name, warps)
    sum_through_shared(sch, warps, transposed=True)
    pipeline(sch, config.stages, warps)


def schedule_dequantize(sch: Schedule, spec: Dequantize, config: RowsConfig) -> None:
    warps = Warps(config.warps)
    launch(sch)
    place_buffers(sch, shared=results(sch))
    for name in named(sch, LOAD):
        copy_in(sch, name, warps)
    names = named(sch, MAP, STORE)
    load_words(sch, warps)
    for name in names:
        if name.startswith("integers"):
            convert_codes(sch, spec, by_warp(sch, sch.get_loops(name), warps))
    elementwise(sch, [name for name in names if not name.startswith("integers")], warps)


def load_words(sch: Schedule, warps: Warps) -> None:
    """Each lane takes its four words of a tile in one load."""
    fragment = sch.cache_read("integers0", 0, LOCAL)
    rows, cols = by_team(sch, fragment, warps)
    (cols,) = by_warp(sch, [cols], warps)
    tile, quad, lane, vector = sch.split(cols, [None, 8, 4, 4])
    deal(sch, quad, QUAD)
    deal(sch, lane, LANE)
    unroll(sch, rows, tile)
    sch.vectorize(vector)


def convert_codes(sch: Schedule, spec: Codes, loops: list[LoopRV]) -> None:
    tensorize(sch, loops, (16, packing.tile_depth(spec.bits) // 2), convert(spec.bits, spec.dtype))
