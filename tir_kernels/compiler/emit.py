"""A kernel's definition and schedule, turned into CUDA source or a CPU object file. The only stage that needs TVM."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda import export_cuda_host
from tvm.s_tir import Schedule

from tir_kernels import lowering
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


def emit(kernel: Kernel, definition: tirx.PrimFunc | None = None) -> str:
    """The kernel and its host launcher, in one file that links against tvm-ffi alone."""
    target = tvm.target.Target({"kind": "cuda", "arch": kernel.arch}, host="cuda_host")
    return export_cuda_host(tirx.build(scheduled(kernel, definition), target=target, pipeline=lowering.PIPELINE))


def emit_object(kernel: Kernel, path: Path) -> None:
    features = {"mcpu": "x86-64-v3"} if platform.machine() == "x86_64" else {}
    tirx.build(scheduled(kernel), target=tvm.target.Target({"kind": "llvm", **features})).write_to_file(str(path))
