"""Rounding rows to FP8. Threads lie along a row, and each takes whole runs of it straight from global memory."""

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from tir_kernels.definitions.blocks import ACCUMULATED, CONVERT, FOLD, LOAD, STORE
from tir_kernels.intrinsics.float8 import round_to_e4m3
from tir_kernels.intrinsics.warp import LANE, LOCAL, QUAD, WARP
from tir_kernels.lowering.ir import item_bytes
from tir_kernels.schedules.roles import Blocks, place_buffers, written
from tir_kernels.schedules.threads import deal, extent, launch, unroll
from tir_kernels.specs import RowsConfig, Spec
from tir_kernels.specs.kernel import VECTOR
from tir_kernels.specs.scaled import RUN


def schedule(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    blocks, across = Blocks(sch), WARP * config.warps // config.rows
    launch(sch)
    place_buffers(sch, shared=blocks.with_role(ACCUMULATED))
    for load in blocks.loads:
        sch.set_scope(load, 0, LOCAL)
    for name, role in blocks.roles.items():
        rows, *rest = sch.get_loops(name)
        deal(sch, rows, across)
        if role == CONVERT:
            turn, warp, share = sch.split(rest[0], [None, across // WARP, WARP * RUN])
            sch.unroll(turn)
            deal(sch, warp, WARP)
            sch.tensorize(share, round_to_e4m3())
        elif len(rest) < (2 if role == FOLD else 1):  # one value a row, which each thread works out for itself
            unroll(sch, *rest)
        elif extent(sch, rest[0]) < config.cols:
            by_thread(sch, rest[0], across)
            unroll(sch, *rest[1:])
        else:
            runs, within = sch.split(rest[0], [None, RUN])
            by_thread(sch, runs, across)
            if role in (LOAD, STORE):
                within, vector = sch.split(within, [None, VECTOR // item_bytes(written(sch, name))])
                sch.vectorize(vector)
            sch.unroll(within)


def by_thread(sch: Schedule, loop: LoopRV, threads: int) -> None:
    """With the digits of a thread's number that the warps' intrinsics have, so that the lowering sees them agree."""
    turn, mine = sch.split(loop, [None, min(threads, extent(sch, loop))])
    sch.unroll(turn)
    warp, quad, lane = sch.split(mine, [None, min(WARP, extent(sch, mine)) // QUAD, QUAD])
    for digit, stride in ((warp, WARP), (quad, QUAD), (lane, LANE)):
        deal(sch, digit, stride)
