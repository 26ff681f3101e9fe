"""PyTorch's nested tensors as packed sequences, for the drop-in."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels.ops.attention.entries import varlen_attention


class Packed(NamedTuple):
    tokens: Tensor  # [tokens, heads, D]
    offsets: Tensor  # int32
    longest: int


def is_nested(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_nested


def nested_attention(query: Any, key: Any, value: Any, enable_gqa: bool, **options: Any) -> Tensor:
    """For [B, heads, length, D] or [B, length, D], ragged in the length. `options` are `varlen_attention`'s."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not is_nested(x) or x.layout != query.layout:
            raise TypeError(f"query is a nested tensor of layout {query.layout}; {name} must be one too")
        is_ragged_elsewhere = x.layout == torch.jagged and x._ragged_idx != x.ndim - 2
        if x.ndim not in (3, 4) or x.ndim != query.ndim or x.size(0) != query.size(0) or is_ragged_elsewhere:
            raise ValueError(
                f"{name} must be [B, heads, length, D] or [B, length, D] as query is, ragged in the length"
            )
    query, key, value = (by_token(x) for x in (query, key, value))
    q, k, v = packed(query), packed(key), packed(value)
    share_offsets = key.layout == torch.jagged and key.offsets() is value.offsets()
    if not (share_offsets or torch.compiler.is_compiling() or torch.equal(k.offsets, v.offsets)):
        raise ValueError("value has other lengths than key; it must have one row for each key")
    if not enable_gqa and k.tokens.shape[1] not in (1, q.tokens.shape[1]):
        raise ValueError(f"key has {k.tokens.shape[1]} heads; without enable_gqa it must have the query's, or 1")
    out: Any = varlen_attention(q.tokens, k.tokens, v.tokens, q.offsets, k.offsets, q.longest, k.longest, **options)
    out = out if query.ndim == 4 else out.squeeze(1)
    if query.layout == torch.jagged:  # with the query's own offsets, so that PyTorch knows the lengths to be the same
        extremes = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
        out = torch.nested._internal.nested_tensor.nested_view_from_values_offsets(out, query.offsets(), **extremes)
    else:
        out = torch.nested.as_nested_tensor(list(out.split([len(x) for x in query.unbind()])))
    return out.transpose(1, 2) if query.ndim == 4 else out


def by_token(x: Any) -> Any:
    """With the length ahead of the heads, and no gaps between the sequences."""
    x = x.transpose(1, 2) if x.ndim == 4 else x
    if x.layout == torch.jagged and x.lengths() is not None:
        return torch.nested.as_nested_tensor(list(x.unbind()), layout=torch.jagged)
    return x


def packed(x: Any) -> Packed:
    if x.layout == torch.jagged:
        tokens, offsets = x.values(), x.offsets().int()
        # Where PyTorch has not noted the longest, finding it would wait for the device.
        longest = tokens.shape[0] if x._maybe_max_seqlen is None else x._maybe_max_seqlen
    else:
        lengths = [len(sequence) for sequence in x.unbind()]
        tokens, longest = torch.cat(x.unbind()), max(lengths)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=x.device)
    return Packed(tokens if x.ndim == 4 else tokens[:, None], offsets, longest)
