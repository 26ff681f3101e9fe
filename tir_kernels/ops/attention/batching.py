"""Attention under `torch.vmap`: the samples join the batch."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tir_kernels.ops.attention.problem import Problem


def as_one_batch(
    operator: Callable[..., tuple[Tensor, ...]], samples: int, is_batched: Sequence[bool], arguments: Sequence[Any]
) -> tuple[Tensor, ...] | None:
    """Either pass, on the samples' batches end to end. None for a problem whose samples cannot share a call.

    Dropout is one: its draws follow the place in the batch, so samples that have one seed would not drop alike.
    """
    (problem, others), (varies, others_vary) = Problem.split(arguments), Problem.split(is_batched)
    if problem.layout != "dense" or problem.seed is not None or varies.sinks or varies.head_values:
        return None
    batch = problem.query.shape[-4]

    def joined(x: Any, has_samples: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x if has_samples else x[None]
        return x.expand(samples, batch, *x.shape[2:]).flatten(0, 1)

    names = ["query", "key", "value"]
    if problem.mask is not None and (varies.mask or problem.mask.shape[0] != 1):
        names.append("mask")
    problem = problem._replace(**{name: joined(getattr(problem, name), getattr(varies, name)) for name in names})
    outputs = operator(*problem, *map(joined, others, others_vary))
    # A gradient that is not wanted is an empty vector.
    return tuple(x.unflatten(0, (samples, batch)) if x.ndim > 1 else x.expand(samples, 0) for x in outputs)
