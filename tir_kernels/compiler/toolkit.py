"""Where the CUDA compiler is, and how a compiler is run."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path


class BuildError(RuntimeError):
    """A kernel could not be emitted, compiled or found."""


def run(command: Sequence[str | Path], folder: str | None = None, variables: Mapping[str, str] | None = None) -> str:
    """What the command printed."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, **(variables or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is not installed, and compiling a kernel needs it") from None
    if done.returncode:
        raise BuildError(f"{command[0]} ended with status {done.returncode}:\n{done.stdout[-4000:]}")
    return done.stdout


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    cudart: Path | None = None  # pip's: nvcc does not find it, as the wheel has neither lib64 nor libcudart.so

    @property
    def version(self) -> str:
        return re.findall(r"V(\d[\d.]*)", run([self.nvcc, "--version"]))[0]

    @property
    def capabilities(self) -> set[int]:
        """The cards that it can write machine code for."""
        return {int(number) for number in re.findall(r"sm_(\d+)", run([self.nvcc, "--list-gpu-code"]))}


def _installed(distribution: str, pattern: str) -> Path | None:
    files = (file for each in metadata.distributions(name=distribution) for file in each.files or ())
    return next((Path(str(file.locate())) for file in files if file.match(pattern)), None)


@cache
def find_toolkit() -> Toolkit:
    """pip's, which puts nothing on PATH; else the one in CUDA_HOME, on PATH or in /usr/local/cuda."""
    if nvcc := _installed("nvidia-cuda-nvcc", "bin/nvcc"):
        return Toolkit(nvcc, _installed("nvidia-cuda-runtime", "lib/libcudart.so.*"))
    home = os.environ.get("CUDA_HOME")
    folders = [home and f"{home}/bin", os.environ.get("PATH"), "/usr/local/cuda/bin"]
    if found := shutil.which("nvcc", path=os.pathsep.join(filter(None, folders))):
        return Toolkit(Path(found).absolute())
    raise BuildError(
        "nvcc is neither installed by pip, nor in CUDA_HOME, nor on PATH. "
        "Install it with: pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]>=13.0,<14'"
    )
