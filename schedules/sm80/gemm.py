"""GEMM: a thread block takes a tile of C, and its warps a grid over that tile, perhaps in teams along K."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import FOLD, MAP, PRODUCT, STORE
from tir_kernels.lowering import marks
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import named, place_buffers, written
from tir_kernels.schedules.sm80.steps import elementwise, multiply, swap_last_two
from tir_kernels.schedules.threads import Warps, in_fragments, in_rows, launch, unroll
from tir_kernels.specs import Gemm, GemmConfig

OUTPUT = ("ended", "total", "out_tile", "out")


def schedule(sch: Schedule, spec: Gemm, config: GemmConfig) -> None:
    warps = Warps(config.warp_rows, config.warp_cols, config.slices)
    launch(sch, group=config.group)
    place_buffers(sch, shared=["out_tile" if config.slices == 1 else "ended"])
    for name, alignment in (("a", spec.a_alignment), ("b", spec.b_alignment)):
        if config.through_registers:
            copy_in(sch, name, warps, alignment, marks.THROUGH_REGISTERS)
        else:
            sch.annotate(copy_in(sch, name, warps, alignment), marks.SPREAD, 1)
    others = named(sch, MAP, FOLD, STORE)
    for name in named(sch, PRODUCT):
        multiply(sch, name, warps, spec.tf32, prefetch=spec.dtype != "float32")  # float32 needs the registers
    if config.slices > 1:
        others = [name for name in others if name not in OUTPUT]
        sum_through_shared(sch, warps)
    elementwise(sch, others, warps)
    pipeline(sch, config.stages, warps)


def sum_through_shared(sch: Schedule, warps: Warps, transposed: bool = False) -> None:
    """The teams' sums meet once, in shared memory. From there all threads finish the tile, row by row."""
    if transposed:
        sch.transform_layout("ended", ("write", 0), swap_last_two(len(written(sch, "ended").shape)))
    in_fragments(sch, "ended", warps, paired=not transposed)
    for name in OUTPUT[1 if warps.slices > 1 else 2 :]:
        rows, cols, *slices = sch.get_loops(name)
        unroll(sch, in_rows(sch, rows, cols, warps.threads, 1, 32)[1], *slices)
