"""Operators under `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# rule(samples, is_batched, *arguments) gives the outputs, or None for a call that it leaves to `one_by_one`.
# `is_batched` says which arguments differ by sample. Those, and all outputs, have the samples as their first dimension.
Rule = Callable[..., Any]


def one_by_one(operator: Callable[..., Any], samples: int, is_batched: Sequence[bool], arguments: Sequence[Any]) -> Any:
    """A call for each sample. With no samples, a call on zeros gives the outputs' shapes."""
    columns = []
    for x, batched in zip(arguments, is_batched, strict=True):
        if not batched:
            columns.append([x] * max(samples, 1))
        else:
            columns.append(x.unbind() if samples else [x.sum(0, dtype=x.dtype)])
    results = [operator(*sample) for sample in zip(*columns, strict=True)]
    if isinstance(results[0], tuple):
        return tuple(torch.stack(outputs)[:samples] for outputs in zip(*results, strict=True))
    return torch.stack(results)[:samples]
