"""From a spec and its sizes to a function that launches the kernel. A warm call is one look-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from tir_kernels.compiler import listing
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import choice, modules, plans, records, settings
from tir_kernels.runtime.targets import Function, Target, native_target
from tir_kernels.specs import Card, Kernel, Spec

_replaced: dict[str, Target] = {}  # by type of device
_recorded: set[tuple[Path, Spec, tuple[int, ...]]] = set()


@dataclass(frozen=True, slots=True)
class Launcher:
    kernel: Kernel
    config: Any  # the kernel's, of its spec's `config_type`
    function: Function


@cache
def target_of(device: torch.device) -> Target:
    return _replaced.get(device.type) or native_target(device)


def card_of(device: torch.device) -> Card:
    return target_of(device).card


@cache
def _launcher(target: Target, kernel: Kernel, spec: Spec) -> Launcher:
    return Launcher(kernel, kernel.config, plans.logged(target.load(kernel, spec)))


def _record(path: Path, spec: Spec, sizes: tuple[int, ...]) -> None:
    """The first sizes of each bucket stand for it."""
    if (call := (path, spec, records.bucket(sizes))) not in _recorded:
        listing.add_spec(path, spec, sizes)
        _recorded.add(call)


def _unbuilt_records(target: Target, spec: Spec) -> list[Kernel]:
    usual = choice.family(spec, target.card, target.arch)
    return [k for k in records.family(spec, target.card, target.arch) if k not in usual and modules.find(k) is None]


@lru_cache(maxsize=8192)  # bounded: a server sees ever new sequence lengths
def select(spec: Spec, sizes: tuple[int, ...], device: torch.device) -> Launcher:
    target = target_of(device)
    if path := settings.record_file():
        _record(path, spec, sizes)
    try:
        return _launcher(target, target.choose(spec, sizes), spec)
    except BuildError as error:  # a record must not break a call that works without it
        if not (unbuilt := _unbuilt_records(target, spec)):
            raise
        records.withdraw(unbuilt, target.card, str(error))
    return _launcher(target, target.choose(spec, sizes), spec)


def forget() -> None:
    """Make the next calls read the environment, choose and load afresh."""
    for remembered in (select, _launcher, target_of):
        remembered.cache_clear()
    plans.PLANS.clear()
    _recorded.clear()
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
