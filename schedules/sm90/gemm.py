"""GEMM: each warpgroup takes 64 rows of a tile of C, and a step's product runs while the next is issued."""

from tvm.s_tir import Schedule

from tir_kernels.lowering import marks
from tir_kernels.schedules.roles import Blocks, grid_loops, main_loops, place_buffers
from tir_kernels.schedules.sm90.steps import elementwise, load_by_tma, multiply
from tir_kernels.schedules.threads import Warps, launch
from tir_kernels.specs import GemmConfig, Spec


def schedule(sch: Schedule, spec: Spec, config: GemmConfig, cluster_across: bool = False, overlap: bool = True) -> None:
    """A cluster's tiles lie one below the other and share B, or side by side and share A."""
    blocks, warps = Blocks(sch), Warps(config.warp_rows, config.warp_cols, grouped=True)
    launch(sch, group=config.group)
    neighbours = grid_loops(sch)[-2:]
    sch.annotate(neighbours[-1 if cluster_across else 0], marks.CLUSTER, config.cluster)
    place_buffers(sch, shared=[*blocks.results, *blocks.right.values()])
    load_by_tma(sch, blocks, config.stages)
    for product in blocks.products:
        multiply(sch, product, warps)
    elementwise(sch, blocks.elementwise, warps, config.outgoing)
    for scan in main_loops(sch):
        sch.annotate(scan, marks.OVERLAP, int(overlap))
