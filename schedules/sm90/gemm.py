"""GEMM: each group of warps takes 64 rows of a tile of C, and a step's product runs while the next is issued."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import MAP, PRODUCT, STORE
from tir_kernels.lowering import marks
from tir_kernels.schedules.roles import named, place_buffers
from tir_kernels.schedules.sm90.steps import elementwise, load_by_tma, multiply_all
from tir_kernels.schedules.threads import Warps, launch
from tir_kernels.specs import Gemm, GemmConfig


def schedule(sch: Schedule, spec: Gemm, config: GemmConfig) -> None:
    warps = Warps(config.warp_rows, config.warp_cols, grouped=True)
    launch(sch, group=config.group)
    sch.annotate(sch.get_loops("tile")[-2], marks.CLUSTER, config.cluster)
    place_buffers(sch, shared=["out_tile"])
    load_by_tma(sch, config.stages)
    others = named(sch, MAP, STORE)
    multiply_all(sch, named(sch, PRODUCT), warps)
    elementwise(sch, others, warps, config.outgoing)
    sch.annotate(sch.get_loops("depth")[-1], marks.OVERLAP, 1)
