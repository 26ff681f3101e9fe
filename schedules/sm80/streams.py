"""The small kernels that only stream memory."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import FOLD, LOAD, MAP, STORE
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import block_of, named, place_buffers
from tir_kernels.schedules.sm80.steps import elementwise, results
from tir_kernels.schedules.threads import Warps, deal, extent, in_rows, launch, unroll
from tir_kernels.specs import RowsConfig, Spec


def schedule_in_fragments(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    warps = Warps(config.warps)
    launch(sch)
    place_buffers(sch, shared=results(sch))
    for name in named(sch, LOAD):
        copy_in(sch, name, warps)
    elementwise(sch, named(sch, MAP, FOLD, STORE), warps)
    pipeline(sch, 2)


def schedule_in_rows(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    """Threads lie along the rows, and read their parts all at once. Each works out its row's factors for itself."""
    threads = 32 * config.warps
    across = threads // min(config.rows, config.warps)
    launch(sch)
    place_buffers(sch)
    for name in named(sch, MAP, FOLD, STORE):
        rows, *rest = sch.get_loops(name)
        if rest and extent(sch, rest[0]) == config.cols and block_of(sch, name).iter_vars[1].iter_type == 0:
            unroll(sch, in_rows(sch, rows, rest[0], threads, 1, across)[1], *rest[1:])
        else:
            turn, down = sch.split(rows, [None, threads // across])
            deal(sch, down, across)
            unroll(sch, turn, *rest)
