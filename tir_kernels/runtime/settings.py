"""The environment variables. Each is read when a kernel is first asked for, not on import."""

import os
import platform
from pathlib import Path

from tir_kernels.compiler.link import ARCHS
from tir_kernels.compiler.store import Store, compiler_digest
from tir_kernels.compiler.toolkit import pytorch_cuda
from tir_kernels.compiler.workers import no_fork


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def cache_root() -> Path:
    with no_fork:
        from platformdirs import user_cache_path  # here, so that a built directory runs without it

    return _path(os.environ.get("TIR_KERNELS_CACHE") or str(user_cache_path("tir-kernels")))


def cache() -> Store:
    """A folder for each release, processor and major release of CUDA: those of old releases can be deleted whole.

    Machines that share a home need not share a driver, and one for CUDA 12 cannot load what CUDA 13 built.
    """
    cuda = f"-cuda{pytorch_cuda()}" if pytorch_cuda() else ""
    return Store(cache_root() / f"{compiler_digest()}-{platform.machine()}{cuda}")


def built_directories() -> list[Store]:
    return [Store(_path(each)) for each in os.environ.get("TIR_KERNELS_PATH", "").split(os.pathsep) if each]


def record_file() -> Path | None:
    return _path(name) if (name := os.environ.get("TIR_KERNELS_RECORD")) else None


def tuned_file() -> Path:
    """By default in the cache's root, found without platformdirs, which a built directory does not need."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (there may be no home)
    root = os.environ.get("TIR_KERNELS_CACHE")
    default = _path(root) if root else Path(caches, "tir-kernels")
    return _path(name) if (name := os.environ.get("TIR_KERNELS_TUNED")) else default / "tuned.json"


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{variable} is {value!r}, but must be 0 or 1")
    return value == "1"


def may_compile() -> bool:
    return _is_on("TIR_KERNELS_JIT")


def builds_in_background() -> bool:
    return _is_on("TIR_KERNELS_BACKGROUND")


def forced_arch() -> str | None:
    value = os.environ.get("TIR_KERNELS_ARCH") or None
    if value is not None and value not in ARCHS:
        raise ValueError(f"TIR_KERNELS_ARCH is {value!r}, but there are schedules only for {', '.join(ARCHS)}")
    return value
