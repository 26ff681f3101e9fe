"""A kernel's definition and schedule, turned into CUDA source or a CPU object file. The only stage that needs TVM."""

import platform
from pathlib import Path

import tvm
from tvm import tirx
from tvm.backend.cuda import export_cuda_host

from tir_kernels import lowering
from tir_kernels.compiler.scheduling import scheduled
from tir_kernels.specs import Kernel


def emit(kernel: Kernel, definition: tirx.PrimFunc | None = None) -> str:
    """The kernel and its host launcher, in one file that links against tvm-ffi alone."""
    target = tvm.target.Target({"kind": "cuda", "arch": kernel.arch}, host="cuda_host")
    return export_cuda_host(tirx.build(scheduled(kernel, definition), target=target, pipeline=lowering.PIPELINE))


def emit_object(kernel: Kernel, path: Path) -> None:
    features = {"mcpu": "x86-64-v3"} if platform.machine() == "x86_64" else {}
    tirx.build(scheduled(kernel), target=tvm.target.Target({"kind": "llvm", **features})).write_to_file(str(path))
