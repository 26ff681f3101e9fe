"""A case is plain data; on a device it becomes a contest between this project's operator and its peers."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

ROTATED_BYTES = 256 << 20  # five times the L2 of an H100
MOST_COPIES = 64

Calls = Sequence[Callable[[], Any]]  # one call for each copy of the operands, to be made in turn


@dataclass(frozen=True)
class Contest:
    ours: Calls
    peers: dict[str, Callable[[], Calls]]  # set up on demand, since a peer may refuse
    check: Callable[[], dict[str, float]]  # makes our call; "error" is over the tolerance, the rest are notes
    flops: float | None = None
    setting: Callable[[], AbstractContextManager[Any]] = field(default=nullcontext)  # around the calls and the check


class Case(Protocol):
    @property
    def label(self) -> str: ...

    def prepare(self, device: torch.device) -> Contest: ...


def copies(operands: Any, size: int) -> list[Any]:
    """Enough copies of operands of `size` bytes that none is still in L2 when its turn comes again."""
    count = min(-(-ROTATED_BYTES // size), MOST_COPIES)
    return [operands, *(copy.deepcopy(operands) for _ in range(count - 1))]


def rotate(call: Callable[..., Any], operands: Sequence[Sequence[Any]]) -> Calls:
    return [partial(call, *arguments) for arguments in operands]


def sample(size: int, device: torch.device, count: int = 128) -> torch.Tensor:
    """Indices spread over a dimension, both ends included: a float64 reference of all of it would take too long."""
    return torch.linspace(0, size - 1, min(size, count), device=device).round().long()
