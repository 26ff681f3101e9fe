"""Device code to PTX and machine code, through the C interface of NVRTC."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tir_kernels.compiler.toolkit import BuildError, find_toolkit

OLDEST = (12, 6)
PRELUDE = Path(__file__).with_name("prelude.h")
# TVM's code includes these two from libcu++, which PyTorch does not install. The prelude has what it takes from them.
STANDING_IN = (b"cuda/std/cstdint", b"cuda/std/type_traits")


@dataclass(frozen=True)
class Compiled:
    ptx: bytes
    cubin: bytes  # empty for a virtual architecture
    log: str  # has ptxas's count of registers and spills


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = c_int(), c_int()
    library.nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


@cache
def _library() -> ctypes.CDLL:
    path = find_toolkit().nvrtc
    # NVRTC opens this companion by name alone, and a wheel's folder is not on the loader's path.
    for builtins in path.parent.glob(f"libnvrtc-builtins.so{path.suffix}.*"):
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path))
    library.nvrtcGetErrorString.restype = c_char_p
    if (found := _version(library)) < OLDEST:
        raise BuildError(f"{path} is of CUDA {found[0]}.{found[1]}, but kernels need {OLDEST[0]}.{OLDEST[1]} or later")
    return library


def version() -> tuple[int, int]:
    return _version(_library())


def capabilities() -> set[int]:
    """The cards that it can write machine code for."""
    count = c_int()
    _library().nvrtcGetNumSupportedArchs(byref(count))
    numbers = (c_int * count.value)()
    _library().nvrtcGetSupportedArchs(numbers)
    return set(numbers)


def _strings(*items: bytes) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(items))(*items)


def _output(program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def compile_device(source: str, arch: str) -> Compiled:
    """`arch` is real, such as sm_80, or virtual, such as compute_80."""
    library, program = _library(), c_void_p()
    names = _strings(b"prelude.h", *STANDING_IN)
    contents = _strings(PRELUDE.read_bytes(), *(b"" for _ in STANDING_IN))
    options = _strings(
        f"--gpu-architecture={arch}".encode(),
        b"--include-path=" + bytes(find_toolkit().headers),
        b"--pre-include=prelude.h",
        b"--std=c++17",
        b"--disable-warnings",
        b"--minimal",  # leaves out textures and the device's runtime, whose declarations take time to parse
        b"--ptxas-options=-v",
    )
    status = library.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", len(names), contents, names)
    try:
        status = status or library.nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildError(f"NVRTC ended with {library.nvrtcGetErrorString(status).decode()}:\n{log[-4000:]}")
        return Compiled(_output(program, "PTX").rstrip(b"\0"), _output(program, "CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(byref(program))
