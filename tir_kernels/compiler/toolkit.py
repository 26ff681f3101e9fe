"""Where the CUDA compiler is, and how a compiler is run."""

import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path


class BuildError(RuntimeError):
    """A kernel could not be emitted, compiled or found."""


def run(command: Sequence[str | Path], folder: str | None = None) -> str:
    """What the command printed."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False
        )
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is not installed, and compiling a kernel needs it") from None
    if done.returncode:
        raise BuildError(f"{command[0]} ended with status {done.returncode}:\n{done.stdout[-4000:]}")
    return done.stdout


@dataclass(frozen=True)
class Toolkit:
    """The two parts of CUDA that a build needs. Every CUDA build of PyTorch installs both."""

    nvrtc: Path  # the compiler, which is a library: libnvrtc.so.12 or later
    headers: Path  # the folder of cuda.h and cuda_fp16.h

    @property
    def major(self) -> int:
        return int(self.nvrtc.suffix[1:])


@cache
def pytorch_cuda() -> int | None:
    """The major release of PyTorch's CUDA, or None for a CPU build. Read from a file, as workers import no PyTorch."""
    package = PathFinder.find_spec("torch")
    if package is None or package.origin is None:
        return None
    version = runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]
    return int(version.split(".")[0]) if version else None


def _layouts() -> Iterator[tuple[Path, Path]]:
    """The folders in which an installation of CUDA would have its libraries and its headers."""
    for wheels in (Path(folder, "nvidia").absolute() for folder in sys.path):
        yield wheels / "cuda_nvrtc/lib", wheels / "cuda_runtime/include"  # CUDA 12's wheels
        yield from ((folder / "lib", folder / "include") for folder in wheels.glob("cu[0-9]*"))  # later ones
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), sys.prefix, nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    for home in map(Path, filter(None, homes)):
        yield home / "lib64", home / "include"
        yield from ((folder / "lib", folder / "include") for folder in home.glob("targets/*"))  # conda's


@cache
def find_toolkit() -> Toolkit:
    """pip's, else the one in CUDA_HOME, the conda environment, beside nvcc or in /usr/local/cuda.

    One of PyTorch's own major release goes first, because the driver is known to run what that one builds.
    """
    found = [
        Toolkit(nvrtc, headers)
        for libraries, headers in _layouts()
        for nvrtc in libraries.glob("libnvrtc.so.[1-9][0-9]")
        if (headers / "cuda_fp16.h").is_file()
    ]
    if not found:
        raise BuildError(
            "CUDA's compiler NVRTC and its headers are neither installed by pip nor in CUDA_HOME. A CUDA build of "
            "PyTorch brings them. Beside a CPU build, install the extra `cuda12` or `cuda13` of tir-kernels"
        )
    return next((toolkit for toolkit in found if toolkit.major == pytorch_cuda()), found[0])
