"""The drop-in for PyTorch's scaled_dot_product_attention."""

import math

from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.attention.nested import is_nested, nested_attention
from tir_kernels.ops.attention.options import Options, attend, checked_mask, corner_of, inputs, is_causal_bias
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
    """As `F.scaled_dot_product_attention`, for any leading dimensions, nested tensors and CausalBias masks."""
    return replayed(checked_sdpa, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def checked_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if is_causal and attn_mask is not None:  # PyTorch's math back end refuses the pair, and its fused ones do not
        raise ValueError("attn_mask is given and is_causal is True; pass one, or call attention(mask=..., causal=...)")
    causal = "top_left" if is_causal else None
    if is_nested(query):
        if attn_mask is not None:
            raise ValueError("attn_mask is given; with nested tensors it must be None, as in PyTorch")
        return nested_attention(query, key, value, enable_gqa, causal=causal, dropout_p=dropout_p, scale=scale)
    query, key, value = inputs(("query", "key", "value"), (query, key, value), "...")
    checks.shape("value", value, value.shape[-2] == key.shape[-2], "have one row for each key")
    leading: tuple[int, ...] = query.shape[:-2]
    usual = needs_no_broadcast(query, key, value, enable_gqa)
    if not usual:
        leading, key_heads = broadcast(query, key, value, enable_gqa)
    if attn_mask is not None and is_causal_bias(type(attn_mask)):
        attn_mask, causal = None, corner_of("attn_mask", attn_mask, query.shape[-2], key.shape[-2])
    if attn_mask is not None:
        attn_mask = checked_mask("attn_mask", attn_mask, query, (*leading, query.shape[-2], key.shape[-2]))
    if not usual:
        batches, heads = [1, 1, *leading][:-1], (1, *leading)[-1]
        query = in_four(query, batches, heads)
        key, value = (in_four(x, batches, key_heads) for x in (key, value))
        attn_mask = None if attn_mask is None else mask_in_four(attn_mask, batches)
    out, _ = attend(query, key, value, attn_mask, Options(causal, dropout_p=dropout_p, scale=scale))
    return out if usual else out.reshape(*leading, *out.shape[2:])


def needs_no_broadcast(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Whether the three are already as `attend` takes them."""
    if query.ndim != 4 or key.ndim != 4 or key.shape[:2] != value.shape[:-2] or key.shape[0] != query.shape[0]:
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    return heads == key_heads or (grouped and 0 < key_heads < heads and heads % key_heads == 0)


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
