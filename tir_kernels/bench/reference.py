"""The operators as plain formulas, computed in the dtype of their inputs.

Given float64 they are the reference. Given the operator's own dtype they are the plain PyTorch that sets the tolerance.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.specs.formats import EXPONENT_BIAS, NAMED
from tir_kernels.specs.scaled import BLOCK

Window = tuple[int | None, int | None]

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    input = input.contiguous()  # cuBLAS faults on rows that are 2^31 bytes apart
    return ACTIVATIONS[activation](F.linear(input, weight, bias))


def scaled_matmul(
    input: Tensor, other: Tensor, input_scale: Tensor, other_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Computed in the dtype of the scales."""

    def scaled(x: Tensor, scale: Tensor) -> Tensor:
        scale = torch.atleast_2d(scale)
        for axis, size in enumerate(x.shape):
            if scale.shape[axis] not in (1, size):
                scale = scale.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)
        return x.to(scale.dtype) * scale

    product = scaled(input, input_scale) @ scaled(other, other_scale)
    return product if bias is None else product + bias


def rounded_rows(x: Tensor) -> Tensor:
    """What `fp8_activations` makes of an input, in float64. The steps to each code are the kernel's, in float32."""
    largest = torch.full((), torch.finfo(torch.float8_e4m3fn).max, device=x.device)
    scale = x.float().abs().amax(-1, keepdim=True) / largest
    return (x.float() * scale.reciprocal()).to(torch.float8_e4m3fn).double() * scale.double()


def grouped_matmul(input: Tensor, other: Tensor, offsets: Tensor) -> Tensor:
    ends = [0, *offsets.tolist()]
    groups = [input[start:end] @ weight for (start, end), weight in zip(pairwise(ends), other.unbind(), strict=True)]
    return torch.cat([*groups, input.new_zeros(len(input) - ends[-1], other.shape[2])])


def gated(both: Tensor, activation: str | Callable[[Tensor, Tensor], Tensor], interleaved: bool) -> Tensor:
    gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else both.tensor_split(2, dim=1)
    return ACTIVATIONS[activation](gate) * up if isinstance(activation, str) else activation(gate, up)


def moe(
    input: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | Callable[[Tensor, Tensor], Tensor] = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    terms = input.new_zeros(*expert_ids.shape, input.shape[1])
    for e, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, choice = torch.where(expert_ids == e)
        both = F.linear(input[token], first, None if gate_up_bias is None else gate_up_bias[e])
        y = F.linear(gated(both, activation, interleaved), second, None if down_bias is None else down_bias[e])
        terms[token, choice] = (y * expert_weights[token, choice, None]).to(input.dtype)
    return terms.sum(1)


def dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int, group_size: int | None, format: str | None = None
) -> Tensor:
    """The codes' values times their scales, in float64."""
    depth = codes.shape[-1]
    group = torch.arange(depth, device=codes.device) // (group_size or max(depth, 1))
    if format:
        values = torch.tensor(NAMED[format].values, dtype=torch.float64, device=codes.device)[codes.long()]
    else:
        values = codes.double() - (2 ** (bits - 1) if zeros is None else zeros.double()[..., group])
    factors = scales.double() if scales.is_floating_point() else (scales.double() - EXPONENT_BIAS).exp2()
    return values * factors[..., group]


def band(queries: int, keys: int, causal: str | None, window: Window | None, device: torch.device) -> Tensor:
    """[L, S]: True where causality and the window let a query see a key."""
    diagonal = torch.arange(queries, device=device) + (keys - queries if causal == "bottom_right" else 0)
    distance = torch.arange(keys, device=device) - diagonal[:, None]
    left, right = window or (None, None)
    visible = distance <= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        visible &= distance >= -left
    if right is not None:
        visible &= distance <= right
    return visible


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the LSE. A row with no finite logit gives 0, -inf and a gradient of 0."""
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1).masked_fill(empty.squeeze(-1), -torch.inf)
    return logits.softmax(-1).masked_fill(empty, 0), lse.to(torch.promote_types(lse.dtype, torch.float32))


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
    scale: float | None = None,
    dropout: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. `dropout` multiplies the weights: 0 where one is dropped, else 1 / (1 - p)."""
    (heads, queries, dim), keys = query.shape[-3:], key.shape[-2]
    key, value = (x.repeat_interleave(heads // max(x.shape[-3], 1), -3) for x in (key, value))
    scores = (query * (dim**-0.5 if scale is None else scale)) @ key.mT
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    scores = scores.masked_fill(~band(queries, keys, causal, window, query.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights, lse = softmax(scores)
    weights = weights[..., :keys]
    return (weights if dropout is None else weights * dropout.to(weights.dtype)) @ value, lse


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The formulas run on whole tensors of positions, and on scores of at least float32, as in PyTorch."""
    key, value = (x.repeat_interleave(query.shape[1] // max(x.shape[1], 1), 1) for x in (key, value))
    scores = (query * (query.shape[3] ** -0.5 if scale is None else scale)) @ key.mT
    shape, working = scores.shape, torch.promote_types(scores.dtype, torch.float32)
    at = [torch.arange(size, device=query.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape)]
    scores = scores.to(working)
    if score_mod is not None:  # the sum keeps the queries and keys in the graph of a formula that ignores the score
        scores = score_mod(scores, *at).to(working) + 0 * scores
    if mask_mod is not None:
        scores = scores.masked_fill(~mask_mod(*at), -torch.inf)
    weights, lse = softmax(scores)
    return weights.to(value.dtype) @ value, lse


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Tokens after the last sequence have output 0 and LSE -inf."""
    outputs, lses = [], []
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        sequence = (query[slice(*rows)], key[slice(*columns)], value[slice(*columns)])
        output, lse = attention(*(x.transpose(0, 1) for x in sequence), **options)
        outputs.append(output.transpose(0, 1))
        lses.append(lse)
    rest = len(query) - int(cu_seqlens_q[-1])
    return F.pad(torch.cat(outputs), (0, 0, 0, 0, 0, rest)), F.pad(torch.cat(lses, 1), (0, rest), value=-torch.inf)


def kvcache_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    block_table: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    def gather(cache: Tensor, batch: int, length: int) -> Tensor:
        if block_table is None:
            return cache[batch, :, :length]
        pages = block_table[batch, : -(-length // cache.shape[2])]
        return cache[pages].transpose(0, 1).flatten(1, 2)[:, :length]

    results = []
    for batch, length in enumerate(cache_seqlens.tolist()):
        key, value = gather(key_cache, batch, length), gather(value_cache, batch, length)
        results.append(attention(query[batch], key, value, causal="bottom_right", **options))
    return torch.stack([output for output, _ in results]), torch.stack([lse for _, lse in results])


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    weights, lse = softmax(torch.stack(list(lses), -1))
    parts = torch.stack(list(outputs), -1)
    return (parts * weights.to(parts.dtype).unsqueeze(-2)).sum(-1), lse
