"""Finds a kernel's module in the built directories or the cache, and builds it into the cache on a miss."""

import logging
import os
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from tir_kernels.compiler.stages import NoTVMError, emit_code, link_code
from tir_kernels.compiler.store import Store, spec_key
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import advice, settings
from tir_kernels.specs import Card, Kernel

logger = logging.getLogger("tir_kernels")


def _first(kernel: Kernel, stores: list[Store]) -> Path | None:
    return next((store.path(kernel) for store in stores if store.folder.is_dir() and store.has(kernel)), None)


def find(kernel: Kernel) -> Path | None:
    return _first(kernel, [*settings.built_directories(), settings.cache()])


def obtain(kernel: Kernel, card: Card, relatives: Iterable[Kernel] = ()) -> Path:
    """The path of a sound module. A miss also builds those of `relatives` that are missing."""
    if path := _first(kernel, settings.built_directories()):
        return path
    cache = settings.cache()
    path, faults = _first(kernel, [cache]), advice.faults(kernel, card)
    if path is None and not settings.may_compile():
        raise BuildError(advice.missing(kernel, card, "TIR_KERNELS_JIT=0 forbids compiling it", faults))
    for fault in faults:
        warnings.warn(fault, stacklevel=2)
    if path is not None:
        return path
    try:
        _fill(cache, kernel, relatives, card)
    except NoTVMError as error:
        raise BuildError(advice.missing(kernel, card, str(error), faults)) from None
    except OSError as error:
        raise BuildError(f"cannot build into the cache {cache.folder} (TIR_KERNELS_CACHE moves it): {error}") from error
    return find(kernel) or cache.path(kernel)


def _fill(cache: Store, kernel: Kernel, relatives: Iterable[Kernel], card: Card) -> None:
    """Emits in turn, while threads link what has been emitted."""

    def link(each: Kernel, code: bytes) -> None:
        cache.write(each, ".so", link_code(each, code, [card.capability]))

    cache.folder.mkdir(parents=True, exist_ok=True)
    # The lock only saves repeated work, and the system releases it when its holder is killed.
    with FileLock(cache.folder / f"{spec_key(kernel)}.lock"), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        missing = [each for each in dict.fromkeys([kernel, *relatives]) if find(each) is None]
        logger.info("compiling %d kernels for %s into %s", len(missing), kernel.spec, cache.folder)
        for linking in [pool.submit(link, each, emit_code(each)) for each in missing]:
            linking.result()
