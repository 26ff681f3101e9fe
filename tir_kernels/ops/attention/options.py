"""The checks and conversions that attention's entry points share."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.attention.forward import attention, packed_cache_attention
from tir_kernels.ops.attention.problem import UNBOUNDED
from tir_kernels.ops.checks import FLOATS
from tir_kernels.ops.library import may_be_sharded, needs_gradient
from tir_kernels.ops.shortcuts import step
from tir_kernels.ops.tensors import autocast_dtype, cast
from tir_kernels.specs.attention import HEAD_DIMS

Window = tuple[int | None, int | None]


class Options(NamedTuple):
    causal: str | None = None
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    scale: float | None = None
    formula: str | None = None
    head_values: Tensor | None = None


class Layout(NamedTuple):
    """The fields of `Problem` from `first` to `longest_key`."""

    first: Tensor | None
    second: Tensor | None
    name: str
    longest_query: int
    longest_key: int


def inputs(names: tuple[str, str, str], tensors: tuple[Tensor, Tensor, Tensor], form: str) -> list[Tensor]:
    """The query, keys and values, cast as autocast asks and checked. `form` names their dimensions, or is "..."."""
    lowered = autocast_dtype(tensors[0])
    query, key, _ = result = [cast(x, lowered) for x in tensors]
    for name, x in zip(names, result, strict=True):
        checks.tensor(name, x, FLOATS if x is query else (query.dtype,), None if x is query else query)
        if x.ndim < 2 if form == "..." else x.ndim != form.count(",") + 1:
            raise checks.bad_shape(name, x, "be [..., length, D]" if form == "..." else f"be [{form}]")
        if not 1 <= x.shape[-1] <= HEAD_DIMS[-1]:
            raise checks.bad_shape(name, x, f"have a head dimension from 1 to {HEAD_DIMS[-1]}")
    if key.shape[-1] != query.shape[-1]:
        raise checks.bad_shape(names[1], key, f"have the query's head dimension, {query.shape[-1]}")
    return result


def check_heads(names: tuple[str, str, str], query: Tensor, key: Tensor, value: Tensor) -> None:
    """Heads are dimension 1."""
    heads, key_heads = query.shape[1], key.shape[1]
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise checks.bad_shape(names[1], key, f"have a number of heads that divides the query's {heads}")
    if value.shape[:-1] != key.shape[:-1]:
        raise checks.bad_shape(names[2], value, f"start as {names[1]} does, with {list(key.shape[:-1])}")


def checked_mask(name: str, mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    """With as many dimensions as the scores. Autocast leaves a float32 mask alone: its lowest values would overflow."""
    if isinstance(mask, Tensor) and mask.dtype != torch.float32:
        mask = cast(mask, autocast_dtype(query))
    checks.tensor(name, mask, (torch.bool, query.dtype, torch.float32), query)
    checks.broadcasts(name, mask, scores)
    missing = (None,) * (len(scores) - mask.ndim)
    return step(lambda mask: mask[missing], mask) if missing else mask


def is_causal_bias(kind: type) -> bool:
    """Whether this is the class of PyTorch's `causal_lower_right` and `causal_upper_left`, which is slow to import."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and issubclass(kind, module.CausalBias)


is_causal_bias._dynamo_marked_constant = True  # type: ignore[attr-defined]  # torch.compile runs it, and does not trace it


def corner_of(name: str, bias: Any, queries: int, keys: int) -> str:
    """The `causal` option that a CausalBias stands for. Its memory holds nothing."""
    if bias.variant.name == "UPPER_LEFT":
        return "top_left"
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        sizes = f"{bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        raise ValueError(f"{name} is a CausalBias for {sizes}; it must be for {queries} and {keys}")
    return "bottom_right"


def band(causal: str | None, window: Any) -> tuple[int, int, bool]:
    """The fields `before`, `after` and `bottom_right` of a `Problem`."""
    checks.choice("causal", causal, (None, "top_left", "bottom_right"))
    before = after = UNBOUNDED
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window is {window!r}; it must be a pair (left, right), each an integer or None")
        sides = (UNBOUNDED if side is None else checks.natural("a side of window", side) for side in window)
        before, after = (min(side, UNBOUNDED) for side in sides)
    return before, 0 if causal else after, causal == "bottom_right"


def draw_seed(device: torch.device) -> Tensor:
    """On the device and by PyTorch's generator, so that CUDA graphs and checkpointing treat it as their own."""
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def positive_scale(query: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The kernels take the maximum before they scale, and need a positive float32. Any other goes into the query."""
    if scale is None:
        return query, query.shape[-1] ** -0.5
    checks.finite("scale", scale)
    if scale < 1e-30:
        query, scale = (-query, -scale) if scale < -1e-30 else (query * scale, 1.0)
    return query, float(scale)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Options,
    layout: Layout | None = None,
    query_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, for checked tensors of four dimensions."""
    causal, window, softcap, sinks, dropout_p, scale, formula, head_values = options
    (before, after, bottom_right), seed = band(causal, window), None
    query, scale = positive_scale(query, scale)
    if softcap is not None:
        checks.finite("softcap", softcap)
        if softcap < 1e-30:
            raise ValueError(f"softcap is {softcap}; it must be positive (at least 1e-30), or None")
    if sinks is not None:
        checks.tensor("sinks", sinks, FLOATS, query)
        checks.shape("sinks", sinks, sinks.shape == query.shape[1:2], "have one value for each query head")
        sinks = cast(sinks, torch.float32)
    checks.number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    if dropout_p > 0:
        seed = step(draw_seed, query.device)
        if type(query) is not Tensor and may_be_sharded():
            from tir_kernels.ops.sharding import seed_beside

            seed = seed_beside(seed, query)
    layout = layout or Layout(None, None, "dense", query.shape[2], key.shape[2])
    softcap, keep_stats = float(softcap or 0), needs_gradient(query, key, value, mask, sinks)
    tensors = query, key, value, mask, sinks, seed, head_values
    problem = *tensors, *layout, scale, before, after, bottom_right, softcap, float(dropout_p), formula
    if query_offsets is not None:
        return packed_cache_attention(*problem, query_offsets)
    out, lse, _ = attention(*problem, keep_stats)
    return out, lse
