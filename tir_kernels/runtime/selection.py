"""From a spec and its sizes to a function that launches the kernel. A warm call is one look-up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import torch

from tir_kernels import kinds
from tir_kernels.compiler import listing
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import modules, plans, records, settings
from tir_kernels.runtime.launchers import Launcher
from tir_kernels.runtime.targets import Target, native_target
from tir_kernels.specs import Card, Kernel, Spec

_replaced: dict[str, Target] = {}  # by type of device: the targets that `using` has put in place
_listed: set[tuple[Path, Spec, tuple[int, ...]]] = set()  # the calls that TIR_KERNELS_RECORD's file lists already
_fallbacks: dict[tuple[Target, Spec], Target] = {}  # for specs of which only the sm_80 kernels can be had


@cache
def target_of(device: torch.device) -> Target:
    return _replaced.get(device.type) or native_target(device)


def card_of(device: torch.device) -> Card:
    return target_of(device).card


@cache
def _launcher(target: Target, kernel: Kernel, spec: Spec) -> Launcher:
    return Launcher(kernel, target.load(kernel, spec))


def _list_call(path: Path, spec: Spec, sizes: tuple[int, ...]) -> None:
    """Adds the call to a list of kernels. Tuning goes by buckets of sizes, so one call of each bucket is enough."""
    if (call := (path, spec, records.bucket(sizes))) not in _listed:
        listing.add_spec(path, spec, sizes)
        _listed.add(call)


def _unbuilt_records(target: Target, spec: Spec) -> list[Kernel]:
    usual = kinds.kernels_for(spec, target.card, target.arch)
    return [
        k for k in records.kernels_for(spec, target.card, target.arch) if k not in usual and modules.find(k) is None
    ]


def _fall_back(target: Target, spec: Spec, sizes: tuple[int, ...], error: BuildError) -> bool:
    """After a failed build, turns to kernels that are slower but may be there. False if there are none left.

    It first gives up the tuning records whose kernels are not built, and then sm_90a in favour of sm_80.
    """
    if unbuilt := _unbuilt_records(target, spec):
        records.withdraw(unbuilt, target.card, str(error))
        return True
    older = replace(target, arch="sm_80")
    if target.arch != "sm_90a" or not kinds.kernels_for(spec, older.card, older.arch):
        return False
    if modules.find(kinds.choose(spec, sizes, older.card, older.arch)) is None:
        return False
    modules.logger.warning("Using sm_80 kernels, as TIR_KERNELS_ARCH=sm_80 would. %s", error)
    _fallbacks[target, spec] = older
    return True


@lru_cache(maxsize=8192)  # bounded, since a server sees ever new sequence lengths
def select(spec: Spec, sizes: tuple[int, ...], device: torch.device) -> Launcher:
    """The launcher of the kernel for this call. If its module is missing, this waits for the build."""
    if path := settings.record_file():
        _list_call(path, spec, sizes)
    while True:
        target = _fallbacks.get((target_of(device), spec), target_of(device))
        try:
            return _launcher(target, target.choose(spec, sizes), spec)
        except BuildError as error:
            if not _fall_back(target, spec, sizes, error):
                raise


def build_ahead(specs: Iterable[Spec], device: torch.device) -> None:
    """Builds side by side every missing kernel that these specs can take on the device, and waits for them all."""
    target = target_of(device)
    target.build(
        kernel for spec in dict.fromkeys(specs) for kernel in records.kernels_for(spec, target.card, target.arch)
    )


def forget() -> None:
    """Make the next calls read the environment, choose and load afresh."""
    for remembered in (select, _launcher, target_of):
        remembered.cache_clear()
    plans.PLANS.clear()
    _listed.clear()
    _fallbacks.clear()
    records.forget()


@contextmanager
def using(target: Target, device_type: str = "cpu") -> Iterator[None]:
    """Send tensors on that type of device to `target`, in every thread."""
    before = dict(_replaced)
    _replaced[device_type] = target
    forget()
    try:
        yield
    finally:
        _replaced.clear()
        _replaced.update(before)
        forget()
