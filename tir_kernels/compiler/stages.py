"""The two stages of a build, for any architecture: a kernel to code (TVM), and code to a library (NVRTC, gcc)."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import ModuleType

from tir_kernels.compiler.link import link_cpu, link_cuda
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.specs import Kernel

# Where it finds a driver, TVM would also compile each kernel with NVRTC, which takes seconds and fails after a fork.
SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"

_emitting = threading.Lock()  # TVM's builders and registries are not safe for threads


class NoTVMError(BuildError):
    """Kernels can be linked and run here, but not emitted."""


@contextmanager
def _emitter(kernel: Kernel) -> Iterator[ModuleType]:
    with _emitting:
        try:
            from tir_kernels.compiler import emit
        except ImportError as error:
            if (error.name or "").partition(".")[0] != "tvm":
                raise
            raise NoTVMError("emitting a kernel needs TVM (apache-tvm), which is not installed") from error
        os.putenv(SOURCE_ONLY, "1")
        try:
            yield emit
        except Exception as error:
            raise BuildError(f"cannot emit {kernel}: {type(error).__name__}: {error}") from error
        finally:
            os.putenv(SOURCE_ONLY, os.environ.get(SOURCE_ONLY, "0"))


def code_suffix(kernel: Kernel) -> str:
    return ".o" if kernel.arch == "cpu" else ".cu"


def emit_code(kernel: Kernel) -> bytes:
    """CUDA source, or an object file for the CPU."""
    with _emitter(kernel) as emitter:
        return emitter.emit_object(kernel) if kernel.arch == "cpu" else emitter.emit(kernel).encode()


def emit_tir(kernel: Kernel, scheduled: bool = True) -> str:
    with _emitter(kernel) as emitter:
        return emitter.tensorir(kernel, scheduled)


def link_code(kernel: Kernel, code: bytes, capabilities: Collection[int] = ()) -> bytes:
    try:
        return link_cpu(code) if kernel.arch == "cpu" else link_cuda(code.decode(), kernel.arch, capabilities)
    except BuildError as error:
        raise BuildError(f"cannot link {kernel}: {error}") from None
