"""attention, varlen_attention and kvcache_attention."""

from typing import Any

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.attention.options import (
    Layout,
    Options,
    Window,
    attend,
    check_heads,
    checked_mask,
    corner_of,
    inputs,
    is_causal_bias,
)
from tir_kernels.ops.replay import replayed
from tir_kernels.ops.shortcuts import step
from tir_kernels.specs.attention import PAGE_ROWS

NAMES = "query", "key", "value"
CACHE_NAMES = "query", "key_cache", "value_cache"
Result = Tensor | tuple[Tensor, Tensor]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    causal: str | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    return_lse: bool = False,
) -> Result:
    """softmax(scale * query @ key^T + mask) @ value, for [B, H, L, D] queries and [B, Hkv, S, D] keys.

    mask: broadcasts to [B, H, L, S]; bool (True attends) or additive. One of PyTorch's CausalBias sets `causal`.
    causal: None, "top_left" (j <= i) or "bottom_right" (j <= i + S - L).
    window: (left, right) keys around that diagonal, inclusive; None is unbounded.
    softcap: c, for c * tanh(score / c) after the scale and before the mask.
    sinks: [H], one more logit a head in the denominator.
    return_lse: also give the float32 log-sum-exp, [B, H, L]. A row with no key has output 0 and LSE -inf.
    """
    options = causal, window, softcap, sinks, dropout_p, scale
    return replayed(checked_attention, query, key, value, mask, return_lse, *options)


def checked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, return_lse: bool, *fields: Any
) -> Result:
    """`fields` are those of `Options`, side by side so that `replayed` sees each."""
    options = Options(*fields)
    query, key, value = inputs(NAMES, (query, key, value), "B, heads, length, D")
    checks.shape("key", key, key.shape[0] == query.shape[0], "have the query's batch size")
    check_heads(NAMES, query, key, value)
    if mask is not None and is_causal_bias(type(mask)):
        corner = corner_of("mask", mask, query.shape[2], key.shape[2])
        if options.causal != corner and (options.causal is not None or options.window is not None):
            raise ValueError(f"mask is a CausalBias, so beside causal or window, causal must be {corner!r}")
        mask, options = None, options._replace(causal=corner)
    if mask is not None:
        mask = checked_mask("mask", mask, query, (*query.shape[:3], key.shape[2]))
    out, lse = attend(query, key, value, mask, options)
    return (out, lse) if return_lse else out


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: str | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    return_lse: bool = False,
) -> Result:
    """`attention` within each of the sequences packed in [tokens, H, D] tensors. The LSE is [H, tokens].

    Sequence n is tokens cu_seqlens[n] up to cu_seqlens[n + 1], in int32. No sequence may be longer than max_seqlen.
    Tokens outside every sequence get output 0.
    """
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = causal, window, softcap, sinks, dropout_p, scale
    return replayed(checked_varlen_attention, query, key, value, *sequences, return_lse, *options)


def checked_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    return_lse: bool,
    *fields: Any,
) -> Result:
    """`fields` are those of `Options`."""
    query, key, value = inputs(NAMES, (query, key, value), "tokens, heads, D")
    check_heads(NAMES, query, key, value)
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        checks.tensor(name, offsets, (torch.int32,), query)
        right = offsets.ndim == 1 and offsets.shape[0] > 0 and offsets.shape == cu_seqlens_q.shape
        checks.shape(name, offsets, right, "be [sequences + 1], for queries and keys alike")
    max_seqlen_q = checks.natural("max_seqlen_q", max_seqlen_q)
    max_seqlen_k = checks.natural("max_seqlen_k", max_seqlen_k)
    longest = min(max_seqlen_q, query.shape[0]), min(max_seqlen_k, key.shape[0])
    query, key, value = (step(lambda x: x.transpose(0, 1)[None], x) for x in (query, key, value))
    layout = Layout(cu_seqlens_q, cu_seqlens_k, "varlen", *longest)
    out, lse = attend(query, key, value, None, Options(*fields), layout)
    out = step(lambda out: out.squeeze(0).transpose(0, 1), out)
    return (out, step(torch.squeeze, lse, 0)) if return_lse else out


def kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Result:
    """`attention` over the first cache_seqlens[b] keys of a cache, causal from the bottom right. Not differentiable.

    Caches are [B, Hkv, S, D], or [pages, Hkv, page_size, D] with an int32 block_table[B, max_pages].
    Lengths and page numbers that are out of range are clamped.
    With cu_seqlens_q and max_seqlen_q, queries are packed as for `varlen_attention`: prefill and decoding may mix.
    """
    options = block_table, cu_seqlens_q, max_seqlen_q, window, softcap, sinks, scale, return_lse
    return replayed(checked_kvcache_attention, query, key_cache, value_cache, cache_seqlens, *options)


def checked_kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    scale: float | None,
    return_lse: bool,
) -> Result:
    if (cu_seqlens_q is None) != (max_seqlen_q is None):
        raise ValueError("cu_seqlens_q and max_seqlen_q go together: pass both for packed queries, or neither")
    if cu_seqlens_q is not None:
        checks.tensor("query", query, checks.FLOATS)
        checks.shape("query", query, query.ndim == 3, "be [tokens, heads, D], since cu_seqlens_q is given")
        checks.tensor("cu_seqlens_q", cu_seqlens_q, (torch.int32,), query)
        is_offsets = cu_seqlens_q.ndim == 1 and cu_seqlens_q.shape[0] > 0
        checks.shape("cu_seqlens_q", cu_seqlens_q, is_offsets, "be [sequences + 1]")
        query = query.transpose(0, 1)[None]
    query, key, value = inputs(CACHE_NAMES, (query, key_cache, value_cache), "batch or pages, heads, length, D")
    check_heads(CACHE_NAMES, query, key, value)
    batch, longest = query.shape[0], query.shape[2]
    if cu_seqlens_q is not None:
        batch, longest = cu_seqlens_q.shape[0] - 1, min(checks.natural("max_seqlen_q", max_seqlen_q), longest)
    checks.tensor("cache_seqlens", cache_seqlens, (torch.int32,), query)
    checks.shape("cache_seqlens", cache_seqlens, cache_seqlens.shape == (batch,), "have the query's batch size")
    if block_table is None:
        checks.shape("key_cache", key, key.shape[0] == batch, "have the query's batch size")
        layout = Layout(cache_seqlens, None, "cache", longest, key.shape[2])
    else:
        checks.tensor("block_table", block_table, (torch.int32,), query)
        right = block_table.ndim == 2 and block_table.shape[0] == batch
        checks.shape("block_table", block_table, right, "be [the query's batch size, max_pages]")
        checks.shape("key_cache", key, key.shape[2] % PAGE_ROWS == 0, f"have a page size that {PAGE_ROWS} divides")
        layout = Layout(cache_seqlens, block_table, "paged", longest, key.shape[2] * block_table.shape[1])
    with torch.no_grad():
        options = Options("bottom_right", window, softcap, sinks, 0.0, scale)
        out, lse = attend(query, key, value, None, options, layout, cu_seqlens_q)
    if cu_seqlens_q is not None:
        out, lse = out.squeeze(0).transpose(0, 1), lse.squeeze(0)
    return (out, lse) if return_lse else out
