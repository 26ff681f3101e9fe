"""A kernel's definition, with its architecture's schedule applied."""

import tvm
from tvm import tirx
from tvm.s_tir import Schedule

from tir_kernels.kinds.kind import kind_of, resolve
from tir_kernels.lowering import marks
from tir_kernels.schedules.checks import check_complete
from tir_kernels.schedules.roles import grid_loops
from tir_kernels.specs import Kernel


def defined(kernel: Kernel) -> tirx.PrimFunc:
    return resolve(kind_of(kernel.spec).definition)(kernel.spec, kernel.config)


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
