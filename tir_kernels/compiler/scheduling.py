"""A kernel's definition, with its architecture's schedule applied."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule

from tir_kernels.definitions import gemm, quantized
from tir_kernels.definitions.attention import backward, forward, merge, statistics
from tir_kernels.schedules import cpu, sm80, sm90
from tir_kernels.specs import Kernel

DEFINITIONS: dict[str, Callable[[Any, Any], tirx.PrimFunc]] = {
    "gemm": gemm.gemm,
    "sum_parts": gemm.sum_parts,
    "quantized_matmul": quantized.quantized_matmul,
    "dequantize": quantized.dequantize,
    "attention": forward.attention,
    "attention_backward": backward.attention_backward,
    "row_statistics": statistics.row_statistics,
    "query_gradient": statistics.query_gradient,
    "merge": merge.merge,
}


def scheduled(kernel: Kernel, definition: tirx.PrimFunc | None = None) -> tvm.IRModule:
    """`definition` replaces the one that the spec names."""
    operator = kernel.spec.operator
    sch = Schedule(definition or DEFINITIONS[operator](kernel.spec, kernel.config))
    if kernel.arch == "cpu":
        cpu.schedule(sch)
    else:
        {"sm_80": sm80, "sm_90a": sm90}[kernel.arch].schedule(sch, kernel.spec, kernel.config)
    return sch.mod
