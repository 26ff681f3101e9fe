"""A kernel's definition, with its architecture's schedule applied."""

import tvm
from tvm import tirx
from tvm.ir import Range
from tvm.ir.expr import TensorRegion
from tvm.s_tir import SBlock, Schedule

from tir_kernels.definitions.blocks import ADD, ROLE
from tir_kernels.kinds.kind import kind_of, resolve
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, mentions, rewrite
from tir_kernels.schedules.checks import check_complete
from tir_kernels.schedules.roles import grid_loops
from tir_kernels.specs import Kernel


def defined(kernel: Kernel) -> tirx.PrimFunc:
    definition = resolve(kind_of(kernel.spec).definition)(kernel.spec, kernel.config)
    return definition.with_body(rewrite(definition.body, SBlock, with_valid_regions))


def with_valid_regions(block: SBlock) -> SBlock:
    """TVM infers what a block touches from its indices, even those that use a value which is bound only inside it.

    An index from a list of blocks or from a user's formula is one. Such a block counts as touching the whole tensor.
    """
    inner = {binding.var for binding in find(block.body, (tirx.Let, tirx.Bind))}

    def valid(touched: TensorRegion) -> TensorRegion:
        if not mentions(touched.region, inner) and not find(touched.region, tirx.Let):
            return touched
        return TensorRegion(touched.source, [Range(0, size) for size in touched.source.shape], touched.ty)

    if not inner:
        return block
    reads, writes = (list(map(valid, regions)) for regions in (block.reads, block.writes))
    if block.annotations.get(ROLE) == ADD:  # additions commute, so two into one tensor need no order between them
        reads = [touched for touched in reads if not touched.source.same_as(writes[0].source)]
    rest = block.init, block.alloc_buffers, block.match_buffers, block.annotations
    return SBlock(block.iter_vars, reads, writes, block.name_hint, block.body, *rest)


def scheduled(kernel: Kernel, definition: tirx.PrimFunc | None = None) -> tvm.IRModule:
    """`definition` replaces that of the kernel's kind."""
    if kernel.config.specialized and kernel.arch != "sm_90a":
        raise ValueError("warp specialization needs sm_90a")
    sch = Schedule(definition or defined(kernel))
    resolve(kind_of(kernel.spec).backend_of(kernel).schedule)(sch, kernel.spec, kernel.config)
    if kernel.arch != "cpu":
        check_complete(sch)
    if kernel.arch == "sm_90a":
        sch.annotate(grid_loops(sch)[0], marks.EARLY, 1)
    return sch.mod
