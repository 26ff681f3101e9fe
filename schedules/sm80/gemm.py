"""GEMM: a thread block takes a tile of C, and its warps a grid over that tile, perhaps in teams along K."""

from dataclasses import replace

from tvm.s_tir import Schedule

from tir_kernels.lowering import marks
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import Blocks, operand_dtypes, place_buffers, written
from tir_kernels.schedules.sm80.steps import elementwise, multiply, swap_last_two
from tir_kernels.schedules.threads import WARP, Warps, in_fragments, in_rows, launch, unroll
from tir_kernels.specs import GemmConfig, Spec


def schedule(sch: Schedule, spec: Spec, config: GemmConfig) -> None:
    blocks, warps = Blocks(sch), Warps(config.warp_rows, config.warp_cols, config.slices)
    # Several teams' sums meet in shared memory. Those of a single team stay in registers until they are rounded.
    epilogue = blocks.epilogue if config.slices > 1 else []
    launch(sch, group=config.group)
    place_buffers(sch, shared=[*(epilogue[:1] or blocks.results), *blocks.right.values()])
    for load in blocks.loads:
        if config.through_registers:
            copy_in(sch, load, warps, marks.THROUGH_REGISTERS)
        else:
            sch.annotate(copy_in(sch, load, warps), marks.SPREAD, 1)
    for product in blocks.products:
        # Only a tile that the pipeline copies is there a step early, and float32 has no registers to spare.
        is_loaded = {blocks.left[product], blocks.right[product]} <= set(blocks.loads)
        is_float32 = "float32" in operand_dtypes(sch, product)
        multiply(sch, product, warps, getattr(spec, "tf32", False), prefetch=is_loaded and not is_float32)
    if epilogue:
        finish_through_shared(sch, epilogue, warps)
    # A warp needs whole rows of its left operand, and so of whatever else is made from the loaded tiles.
    elementwise(sch, blocks.prologue, replace(warps, whole_rows=True))
    elementwise(sch, [name for name in blocks.elementwise if name not in (*blocks.prologue, *epilogue)], warps)
    pipeline(sch, config.stages, warps)


def finish_through_shared(sch: Schedule, epilogue: list[str], warps: Warps, transposed: bool = False) -> None:
    """Each team writes its sums to shared memory. From there all threads finish the tile together, row by row."""
    sums, *rest = epilogue
    if transposed:
        sch.transform_layout(sums, ("write", 0), swap_last_two(len(written(sch, sums).shape)))
    in_fragments(sch, sums, warps, paired=not transposed)
    for name in rest:
        rows, cols, *slices = sch.get_loops(name)
        _, run = in_rows(sch, rows, cols, warps.threads, width=1, line=WARP)
        unroll(sch, run, *slices)
