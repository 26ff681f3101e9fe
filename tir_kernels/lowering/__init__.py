"""Gives a schedule's annotations (`marks`) their meaning, for every kernel alike. One pass a file."""

import tvm
from tvm import s_tir, tirx
from tvm.tirx import For, PrimFunc, Stmt

from tir_kernels.lowering import (
    addresses,
    barriers,
    copies,
    divisions,
    fragments,
    fusion,
    hopper,
    instructions,
    invariants,
    launch,
    lookups,
    marks,
    pipeline,
    searches,
    shared,
    shortcuts,
)
from tir_kernels.lowering.hopper.persistent import branches_for_peeled
from tir_kernels.lowering.ir import find, mark, rewrite

PIPELINE = "tir_kernels"


def lower_kernel(func: PrimFunc) -> PrimFunc:
    body, threads = launch.dissolve(func.body)
    body = fragments.distribute(fragments.simplify_indices(body, threads), threads)
    body = lookups.hoist_look_ups(body)
    specialized = any(mark(loop, marks.RING) for loop in find(body, For))
    body, pool = (hopper.specialize if specialized else pipeline_copies)(body, threads)
    pool.check_budget(func.attrs.get(marks.SHARED_BUDGET))
    body = searches.expand_searches(lookups.look_up_first(body))
    for step in (
        instructions.choose_instructions,
        copies.add_fallbacks,
        copies.lower_vectors,
        addresses.lower_atomics,
        addresses.flatten_tensors,
        fragments.allocate_registers,
    ):
        body = step(body, threads)
    body = invariants.hoist_invariants(shared.place_tiles(body, threads, pool), threads)
    body = divisions.divide_by_reciprocals(body, threads, divisions.scalar_arguments(func))
    body = rewrite(branches_for_peeled(body), For, without_marks)
    func = func.with_body(launch.wrap(body, threads))
    return launch.started_early(func) if threads.early else func


def pipeline_copies(body: Stmt, threads: launch.Launch) -> tuple[Stmt, shared.Pool]:
    """For kernels in which every thread both copies and computes."""
    body = pipeline.inject_pipelines(copies.split_register_copies(fusion.fuse_products(body), threads), threads)
    pool = shared.Pool(body)
    return shortcuts.add_shortcuts(barriers.insert_barriers(body, pool.overlap)), pool


def without_marks(loop: For) -> For:
    kept = {key: value for key, value in loop.annotations.items() if not key.startswith("tk.")}
    return For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, kept)


def passes() -> tuple[tvm.transform.Pass, object, object]:
    """TVM's simplifier is left out: it would undo the forms that addresses are given here."""
    steps = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        tirx.transform.Apply(lower_kernel),
        tirx.transform.ConvertSSA(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.Apply(launch.without_restrict),
        tirx.transform.MakePackedAPI(),
        tirx.transform.BF16StorageLegalize(),
    ]
    finish = tirx.compilation_pipeline
    return tvm.transform.Sequential(steps), finish.finalize_host_passes, finish.finalize_device_passes_tirx


tirx.register_tir_pipeline(PIPELINE, passes)
