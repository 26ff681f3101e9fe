"""Finds a kernel's module in the built directories or the cache, and builds it into the cache on a miss."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from tir_kernels.compiler import workers
from tir_kernels.compiler.cache import fill, make_folder
from tir_kernels.compiler.stages import NoTVMError
from tir_kernels.compiler.store import Store
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import advice, settings
from tir_kernels.specs import Card, Kernel

logger = logging.getLogger("tir_kernels")


def _first(kernel: Kernel, stores: list[Store]) -> Path | None:
    return next((store.path(kernel) for store in stores if store.has(kernel)), None)


def find(kernel: Kernel) -> Path | None:
    return _first(kernel, settings.built_directories()) or _first(kernel, [settings.cache()])


def obtain(kernel: Kernel, card: Card, relatives: Iterable[Kernel] = ()) -> Path:
    """The path of a sound module. A miss also starts to build the missing `relatives`, and does not wait for them."""
    if path := _first(kernel, settings.built_directories()):
        return path
    if _first(kernel, [settings.cache()]) or settings.may_compile():
        for fault in advice.faults(kernel, card):
            warnings.warn(fault, stacklevel=2)
    build([kernel], card, relatives if settings.builds_in_background() else ())
    return settings.cache().path(kernel)


def build(kernels: Iterable[Kernel], card: Card, later: Iterable[Kernel] = ()) -> None:
    """Builds those of `kernels` that are missing, side by side. If any is, the missing ones of `later` follow."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if find(kernel) is None]
    if not missing:
        return
    if not settings.may_compile():
        raise _cannot_build(missing[0], card, "TIR_KERNELS_JIT=0 forbids compiling it")
    failures = _fill_cache(missing, [each for each in later if each not in missing and find(each) is None], card)
    for kernel, failed in failures.items():
        raise _cannot_build(kernel, card, failed.message) if failed.error_type is NoTVMError else failed.error()


def _cannot_build(kernel: Kernel, card: Card, reason: str) -> BuildError:
    return BuildError(advice.missing(kernel, card, reason, advice.faults(kernel, card)))


@cache
def _announce(folder: Path) -> None:
    workers.tell(f"tir-kernels: compiling kernels on first use, a few seconds each. They are kept in {folder}\n")


def _fill_cache(now: Sequence[Kernel], later: Sequence[Kernel], card: Card) -> dict[Kernel, workers.Failed]:
    store, failures = settings.cache(), {}

    def job(kernel: Kernel, background: bool = False) -> workers.Job:
        return partial(fill, store.path(kernel), kernel, card.capability, background=background)

    def finished(kernel: Kernel, failed: workers.Failed | None) -> None:
        if failed:
            failures[kernel] = failed

    make_folder(store.folder)
    _announce(store.folder)
    for kernel in now:
        logger.info("compiling %s into %s", kernel, store.folder)
    label = f"Compiling {now[0].spec}" if len(now) == 1 else "Compiling kernels"
    background = [job(kernel, background=True) for kernel in later]
    workers.run_all({kernel: job(kernel) for kernel in now}, finished, label, later=background)
    return failures
