"""The product of 8-bit floats. While one warpgroup promotes a step's sums, another's product runs."""

from tvm.s_tir import Schedule

from tir_kernels.schedules.roles import Blocks, place_buffers
from tir_kernels.schedules.sm80.gemm import finish_through_shared
from tir_kernels.schedules.sm90 import gemm
from tir_kernels.schedules.sm90.steps import elementwise, load_by_tma, multiply
from tir_kernels.schedules.threads import Warps, launch
from tir_kernels.specs import GemmConfig, Spec


def schedule(sch: Schedule, spec: Spec, config: GemmConfig) -> None:
    if config.swapped:
        schedule_swapped(sch, config)
    else:  # each product is waited for in its own step, so there is none to overlap with the next
        gemm.schedule(sch, spec, config, overlap=False)


def schedule_swapped(sch: Schedule, config: GemmConfig) -> None:
    """Each warpgroup takes 64 columns of the result, and perhaps only a slice of K."""
    blocks, warps = Blocks(sch), Warps(config.warp_cols, config.warp_rows, config.slices, grouped=True)
    launch(sch, group=config.group)
    place_buffers(sch, shared=blocks.epilogue[:1])
    load_by_tma(sch, blocks, config.stages)
    for product in blocks.products:
        multiply(sch, product, warps)
    elementwise(sch, [name for name in blocks.elementwise if name not in blocks.epilogue], warps)
    finish_through_shared(sch, blocks.epilogue, warps, transposed=True)
