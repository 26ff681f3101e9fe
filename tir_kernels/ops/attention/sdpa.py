"""The drop-in for PyTorch's scaled_dot_product_attention."""

import math
from typing import Any

from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.attention.options import Options, attend, checked_mask, inputs
from tir_kernels.ops.replay import replayed


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `F.scaled_dot_product_attention`, for any leading dimensions."""
    return replayed(checked_sdpa, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def checked_sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, *rest: Any) -> Tensor:
    dropout_p, is_causal, scale, enable_gqa = rest
    if is_causal and attn_mask is not None:  # PyTorch's math back end refuses the pair, and its fused ones do not
        raise ValueError("attn_mask is given and is_causal is True; pass one, or call attention(mask=..., causal=...)")
    query, key, value = inputs(("query", "key", "value"), (query, key, value), "...")
    checks.shape("value", value, value.shape[-2] == key.shape[-2], "have one row for each key")
    leading: tuple[int, ...] = query.shape[:-2]
    usual = query.ndim == 4 and key.shape[:-2] == leading and value.shape[:-2] == leading
    if not usual:
        leading, key_heads = broadcast(query, key, value, enable_gqa)
    if attn_mask is not None:
        attn_mask = checked_mask("attn_mask", attn_mask, query, (*leading, query.shape[-2], key.shape[-2]))
    if not usual:
        batches, heads = [1, 1, *leading][:-1], (1, *leading)[-1]
        query = in_four(query, batches, heads)
        key, value = (in_four(x, batches, key_heads) for x in (key, value))
        attn_mask = None if attn_mask is None else mask_in_four(attn_mask, batches)
    options = Options("top_left" if is_causal else None, dropout_p=dropout_p, scale=scale)
    out, _ = attend(query, key, value, attn_mask, options)
    return out if usual else out.reshape(*leading, *out.shape[2:])


def heads_of(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def broadcast(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[tuple[int, ...], int]:
    """The result's leading dimensions, and how many heads of keys and values the kernel is given."""
    leading = tuple(query.shape[:-2])
    for name, x in (("key", key), ("value", value)):
        own, heads = tuple(x.shape[:-2]), heads_of(x)
        if heads not in (1, heads_of(query)) and heads_of(query) != 1:
            if not grouped or heads == 0 or heads_of(query) % heads:
                wanted = (
                    f"have the query's {heads_of(query)} heads, or 1, or with enable_gqa a number that divides them"
                )
                raise checks.bad_shape(name, x, wanted)
            own = (*own[:-1], 1)
        leading = checks.common_shape(name, x, own, leading)
    keys, values = heads_of(key), heads_of(value)
    return leading, keys if keys == values else math.lcm(keys, values)


def in_four(x: Tensor, batches: list[int], heads: int) -> Tensor:
    """[batch, heads, length, D]. A view, unless a broadcast or a stride keeps the batches from being one dimension."""
    if heads_of(x) not in (1, heads):  # keys and values are grouped differently
        x = x.repeat_interleave(heads // heads_of(x), -3)
    return x.expand(*batches, heads, *x.shape[-2:]).reshape(math.prod(batches), heads, *x.shape[-2:])


def mask_in_four(mask: Tensor, batches: list[int]) -> Tensor:
    shared = all(size == 1 for size in mask.shape[:-3])
    return in_four(mask, [1] * len(batches) if shared else batches, heads_of(mask))
