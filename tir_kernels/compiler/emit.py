"""A kernel's definition and schedule, turned into CUDA source or a CPU object file. The only stage that needs TVM."""

import platform
from pathlib import Path
from tempfile import TemporaryDirectory

import tvm
from tvm import s_tir, tirx
from tvm.backend.cuda import export_cuda_host

from tir_kernels import lowering
from tir_kernels.compiler.parameters import with_parameters
from tir_kernels.compiler.scheduling import defined, scheduled
from tir_kernels.lowering.variables import in_memory
from tir_kernels.specs import Kernel


def parameters(module: tvm.IRModule) -> list[str]:
    (function,) = module.functions.values()
    return [parameter.name for parameter in function.params]


def emit(kernel: Kernel, definition: tirx.PrimFunc | None = None) -> str:
    """The kernel and its host launcher, in one file that links against tvm-ffi alone."""
    module, target = (
        scheduled(kernel, definition),
        tvm.target.Target({"kind": "cuda", "arch": kernel.arch}, "cuda_host"),
    )
    source = export_cuda_host(tirx.build(module, target=target, pipeline=lowering.PIPELINE))
    return with_parameters(source.encode(), parameters(module)).decode()


def emit_object(kernel: Kernel) -> bytes:
    features = {"mcpu": "x86-64-v3"} if platform.machine() == "x86_64" else {}
    module, target = scheduled(kernel), tvm.target.Target({"kind": "llvm", **features})
    module["main"] = module["main"].with_body(lowering.searches.expand_searches(module["main"].body, allocate=True))
    module = tirx.transform.Apply(in_memory)(s_tir.transform.LowerInitBlock()(module))
    with TemporaryDirectory(prefix="tir-kernels-") as folder:
        tirx.build(module, target=target).write_to_file(str(path := Path(folder, "kernel.o")))
        return with_parameters(path.read_bytes(), parameters(module))


def tensorir(kernel: Kernel, after_schedule: bool) -> str:
    return (scheduled if after_schedule else defined)(kernel).script()
