"""The function that a transformers model calls in each attention layer."""

from typing import Any

import torch
from torch import Tensor

from tir_kernels.integrations.transformers.block_masks import attend_blocks
from tir_kernels.integrations.transformers.families import follows_sdpa
from tir_kernels.integrations.transformers.masks import Packing, Pattern, pattern_of
from tir_kernels.integrations.transformers.paged import STEP, attend_step
from tir_kernels.ops import checks
from tir_kernels.ops.attention.entries import NAMES, attention, varlen_attention
from tir_kernels.ops.attention.options import Options, attend, check_heads, checked_mask, inputs
from tir_kernels.ops.replay import replayed

# Scores in one entry of a batch from which it fills a GPU, and takes longer than the host needs to launch it.
ENTRY_ALONE = 2**27

UNSUPPORTED = {
    "output_attentions": "the weights are never held",
    "head_mask": "heads are not scaled one by one",
    "indices": "keys are not selected by index",
    "block_indices": "keys are not selected by index",
}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[B, H, L, D] queries and [B, Hkv, S, D] keys give [B, L, H, Dv]. A mask, if any, holds causality and window."""
    for name, reason in UNSUPPORTED.items():
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name} is given, but in tir_kernels {reason}: use attn_implementation="eager"')
    if query.shape[0] == 1 and key.shape[0] != 1:  # learnt queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)

    sinks = sinks if s_aux is None else s_aux
    if "write_index" in others:  # continuous batching
        if STEP not in others or attention_mask is not None or position_bias is not None or dropout:
            raise ValueError(
                f"{type(module).__name__} cannot run on tir_kernels under continuous batching, which needs each layer "
                "to have keys of its own in the cache, and no mask, position bias or dropout"
            )
        return attend_step(others[STEP], query, key, value, softcap=softcap, sinks=sinks, scale=scaling), None

    if attention_mask is not None and not isinstance(attention_mask, Tensor):
        changes: dict[str, Any] = {"softcap": softcap, "sinks": sinks, "bias": position_bias, "dropout": dropout}
        return attend_blocks(query, key, value, attention_mask, scale=scaling, **changes), None

    mask, packing = attention_mask, packing_of(others)
    unrestricted = mask is None and packing is None and position_bias is None and not sliding_window
    if unrestricted and sinks is None and query.shape[2] == 1:  # plain decoding, whose speed is that of the host
        output: Any = attention(query, key, value, softcap=softcap, dropout_p=dropout, scale=scaling)
        return output.transpose(1, 2).contiguous(), None

    if mask is None:
        causal = getattr(module, "is_causal", follows_sdpa(type(module).__module__)) if is_causal is None else is_causal
        pattern = implied(bool(causal), sliding_window)
    elif (described := pattern_of(mask)) is not None and mask.shape[3] == key.shape[2]:
        pattern, mask = described, None
    else:
        pattern = Pattern(False)
    if pattern.unused:
        key, value = key[:, :, : -pattern.unused], value[:, :, : -pattern.unused]
    corner = "top_left" if query.shape[2] > key.shape[2] and packing is None else "bottom_right"
    options: dict[str, Any] = {"causal": corner if pattern.causal else None, "window": pattern.window}
    options |= {"softcap": softcap, "sinks": sinks, "dropout_p": dropout, "scale": scaling}

    packings = [x for x in (packing, pattern.packing) if x is not None]
    sinks_by_query = sinks is not None and sinks.ndim == 4
    plain = mask is None and position_bias is None and not sinks_by_query
    # A reentrant checkpoint recomputes from a copy of the mask, with no pattern: dropout must draw alike both ways.
    shortcut = plain and (attention_mask is None or not dropout)
    if packings and shortcut and pattern.keys is None:
        return by_sequence(query, key, value, packings[0], options), None
    if shortcut and not packings and pattern.keys is not None and entries_go_alone(query, key, pattern):
        return by_entry(query, key, value, pattern.runs or [], options), None
    if plain and not packings and pattern.keys is not None:
        output = replayed(over_keys, query, key, value, pattern.keys, *Options(**options))
    else:
        parts = [mask, pattern.keys, position_bias, *(same_sequence(x, query, key) for x in packings)]
        operator = with_sinks_by_query if sinks_by_query else attention
        output = operator(query, key, value, mask=joined(parts, query, key.shape[2]), **options)
    return output.transpose(1, 2).contiguous(), None


def implied(causal: bool, sliding_window: int | None) -> Pattern:
    """With no mask, the queries are the last tokens of their sequence: `masks.may_leave_out` sees to that."""
    if not sliding_window:
        return Pattern(causal)
    return Pattern(causal, (sliding_window - 1, 0 if causal else sliding_window - 1))


def over_keys(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, *options: Any) -> Tensor:
    """`attention` under a `Pattern.keys`, which `attention` itself would refuse for being longer than the keys."""
    query, key, value = inputs(NAMES, (query, key, value), "B, heads, length, D")
    checks.shape("key", key, key.shape[0] == query.shape[0], "have the query's batch size")
    check_heads(NAMES, query, key, value)
    if keys.dtype not in (torch.bool, query.dtype):
        keys = keys.float()
    keys = checked_mask("attention_mask", keys, query, (*query.shape[:3], keys.shape[3]))
    return attend(query, key, value, keys, Options(*options))[0]


def with_sinks_by_query(query: Tensor, key: Tensor, value: Tensor, *, sinks: Tensor, **options: Any) -> Tensor:
    """The kernels take one sink a head. Sinks of [B, H, L, 1] scale the output by the share that the keys keep."""
    output, lse = attention(query, key, value, **options, return_lse=True)
    return (output * torch.sigmoid(lse[..., None] - sinks)).to(output.dtype)


def packing_of(others: dict[str, Any]) -> Packing | None:
    queries, keys = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if queries is None:
        return None
    keys = queries if keys is None else keys
    unknown = checks.LONGEST  # `varlen_attention` cuts it to the number of tokens
    longest = (others.get(name) or unknown for name in ("max_length_q", "max_length_k"))
    return Packing(queries.int(), keys.int(), *map(int, longest))


def by_sequence(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: dict[str, Any]) -> Tensor:
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    output: Any = varlen_attention(q, k, v, *packing, **options)
    return output.unflatten(0, (query.shape[0], query.shape[2]))


def entries_go_alone(query: Tensor, key: Tensor, pattern: Pattern) -> bool:
    """Whether to run each entry of a padded batch over its own keys.

    Each must be large enough to fill the GPU. A band must also keep its place when the padding is cut off, which needs
    the keys to reach the top left corner or the bottom right one.
    """
    (_, H, L, _), S = query.shape, key.shape[2]
    if torch.compiler.is_compiling() or pattern.runs is None or H * L * S < ENTRY_ALONE:
        return False
    if not pattern.causal:
        return pattern.window is None or all(start == 0 for start, _ in pattern.runs)
    return all(stop == S or (start == 0 and L == S) for start, stop in pattern.runs)


def by_entry(query: Tensor, key: Tensor, value: Tensor, runs: list[tuple[int, int]], options: dict[str, Any]) -> Tensor:
    """Each entry over its own keys. That reads no mask and no padding."""
    outputs = []
    for (start, stop), q, k, v in zip(runs, *(x.transpose(1, 2).split(1) for x in (query, key, value)), strict=True):
        corner = options["causal"] and ("bottom_right" if stop == k.shape[1] else "top_left")
        q, k, v = (x.transpose(1, 2) for x in (q, k[:, start:stop], v[:, start:stop]))
        output: Any = attention(q, k, v, **{**options, "causal": corner})
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs)


def same_sequence(packing: Packing, query: Tensor, key: Tensor) -> Tensor:
    def numbers(offsets: Tensor, x: Tensor) -> Tensor:
        tokens = torch.arange(x.shape[0] * x.shape[2], dtype=offsets.dtype, device=x.device)
        return torch.bucketize(tokens, offsets, right=True).view(x.shape[0], 1, -1)

    return numbers(packing.query_offsets, query)[..., None] == numbers(packing.key_offsets, key)[..., None, :]


def joined(parts: list[Tensor | None], query: Tensor, S: int) -> Tensor | None:
    """Boolean and additive masks as one."""
    allowed = bias = None
    for part in parts:
        if part is None:
            continue
        part = part[..., :S] if part.shape[-1] > S else part
        if part.dtype == torch.bool:
            allowed = part if allowed is None else allowed & part
        else:
            bias = part if bias is None else bias + part
    if bias is None:
        return allowed
    bias = bias if bias.dtype == query.dtype else bias.float()
    return bias if allowed is None else torch.where(allowed, bias, -torch.inf)
