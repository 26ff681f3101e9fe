"""The small kernels that only stream memory."""

from tvm.s_tir import Schedule
from tvm.tirx import IterVar

from tir_kernels.definitions.blocks import ACCUMULATED
from tir_kernels.schedules.memory import copy_in, copy_out, pipeline
from tir_kernels.schedules.roles import Blocks, block_of, place_buffers
from tir_kernels.schedules.sm80.steps import elementwise
from tir_kernels.schedules.threads import WARP, Warps, deal, extent, in_fragments, in_rows, launch, unroll
from tir_kernels.specs import RowsConfig, Spec


def schedule_in_fragments(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    """Tiles come and go through shared memory in whole lines, and each warp works on a band of their rows."""
    blocks, warps = Blocks(sch), Warps(config.warps)
    launch(sch)
    place_buffers(sch, shared=blocks.results)
    for load in blocks.loads:
        copy_in(sch, load, warps)
    elementwise(sch, blocks.elementwise, warps)
    pipeline(sch, 2)


def schedule_transpose(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    """Global memory is read and written in whole vectors. Elements move one by one only within shared memory."""
    blocks, warps = Blocks(sch), Warps(config.warps)
    (load,), (result, store) = blocks.loads, blocks.elementwise
    launch(sch)
    place_buffers(sch, shared=[result])
    copy_in(sch, load, warps)
    in_fragments(sch, result, warps)
    copy_out(sch, store, warps)


def schedule_in_rows(sch: Schedule, spec: Spec, config: RowsConfig) -> None:
    """Threads lie along the rows, and read their parts all at once. Each works out its row's factors for itself."""
    threads = WARP * config.warps
    across = threads // min(config.rows, config.warps)
    blocks = Blocks(sch)
    launch(sch)
    place_buffers(sch, shared=blocks.with_role(ACCUMULATED))  # sums that the threads have yet to add up together
    for load in blocks.loads:
        copy_in(sch, load, Warps(config.warps))
    for name in blocks.elementwise:
        rows, *rest = sch.get_loops(name)
        has_columns = bool(rest) and block_of(sch, name).iter_vars[1].iter_type == IterVar.DataPar
        if has_columns and extent(sch, rest[0]) == config.cols:
            _, run = in_rows(sch, rows, rest[0], threads, width=1, line=across)
            unroll(sch, run, *rest[1:])
        else:
            turn, down = sch.split(rows, [None, threads // across])
            deal(sch, down, across)
            unroll(sch, turn, *rest)
