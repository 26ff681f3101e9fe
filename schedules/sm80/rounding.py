"""Rounding rows to FP8. A warp takes a row, and each lane whole runs of it, straight from global memory."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from tir_kernels.definitions.blocks import ACCUMULATED, FOLD, LOAD, STORE
from tir_kernels.intrinsics.warp import LOCAL, WARP
from tir_kernels.lowering.ir import item_bytes
from tir_kernels.schedules.roles import Blocks, place_buffers, written
from tir_kernels.schedules.threads import deal, extent, launch, unroll
from tir_kernels.specs import RowsConfig, Spec
from tir_kernels.specs.kernel import VECTOR
from tir_kernels.specs.scaled import RUN


def schedule(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    blocks = Blocks(sch)
    launch(sch)
    place_buffers(sch, shared=blocks.with_role(ACCUMULATED))
    for load in blocks.loads:
        sch.set_scope(load, 0, LOCAL)
    for name, role in blocks.roles.items():
        rows, *rest = sch.get_loops(name)
        deal(sch, rows, WARP)
        if len(rest) < (2 if role == FOLD else 1):  # one value a row, which each lane works out for itself
            unroll(sch, *rest)
        elif extent(sch, rest[0]) < config.cols:  # one value a run
            by_lane(sch, rest[0])
            unroll(sch, *rest[1:])
        else:
            runs, within = sch.split(rest[0], [None, RUN])
            by_lane(sch, runs)
            if role in (LOAD, STORE):
                within, vector = sch.split(within, [None, VECTOR // item_bytes(written(sch, name))])
                sch.vectorize(vector)
            sch.unroll(within)


def by_lane(sch: Schedule, runs: LoopRV) -> None:
    turn, lane = sch.split(runs, [None, WARP])
    sch.unroll(turn)
    deal(sch, lane, 1)
