"""Gives a schedule's annotations (`marks`) their meaning, for every kernel alike. One pass a file."""

import tvm
from tvm import s_tir, tirx
from tvm.tirx import For, PrimFunc

from tir_kernels.lowering import (
    addresses,
    barriers,
    copies,
    fragments,
    instructions,
    invariants,
    launch,
    pipeline,
    shared,
    shortcuts,
)
from tir_kernels.lowering.ir import rewrite

PIPELINE = "tir_kernels"


def lower_kernel(func: PrimFunc) -> PrimFunc:
    body, threads = launch.dissolve(func.body)
    for step in (
        fragments.simplify_indices,
        fragments.distribute,
        copies.split_register_copies,
        pipeline.inject_pipelines,
    ):
        body = step(body, threads)
    pool = shared.Pool(body)
    body = barriers.insert_barriers(body, pool.overlap)
    for step in (
        shortcuts.add_shortcuts,
        instructions.choose_instructions,
        copies.add_fallbacks,
        copies.lower_vectors,
        addresses.lower_atomics,
        addresses.flatten_tensors,
        fragments.allocate_registers,
    ):
        body = step(body, threads)
    body = invariants.hoist_invariants(shared.place_tiles(body, threads, pool), threads)
    body = rewrite(body, For, without_marks)
    return func.with_body(launch.wrap(body, threads))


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
        tirx.transform.MakePackedAPI(),
        tirx.transform.BF16StorageLegalize(),
    ]
    finish = tirx.compilation_pipeline
    return tvm.transform.Sequential(steps), finish.finalize_host_passes, finish.finalize_device_passes_tirx


tirx.register_tir_pipeline(PIPELINE, passes)
