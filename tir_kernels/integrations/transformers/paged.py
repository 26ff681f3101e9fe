"""One layer's attention in a step of continuous batching, where the requests' new tokens lie end to end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels.integrations.transformers.masks import Packing
from tir_kernels.ops.attention.entries import kvcache_attention, varlen_attention

STEP = "tir_kernels_step"  # the keyword under which a `Step` reaches the attention function


class Pages(NamedTuple):
    """A layer's part of transformers' cache. A slot is a row of one page, counted through all pages."""

    keys: Tensor  # [pages, page size, Hkv, D]
    values: Tensor
    group: int  # layers of one group share their block table and their slots
    spare_slot: int  # which takes the tokens that pad a batch, and is never read


class Step(NamedTuple):
    packing: Packing
    window: int | None = None  # how many keys a query sees, its own included
    pages: Pages | None = None  # if None, the layer's keys and values have been gathered end to end
    block_table: Tensor | None = None


def in_place(pages: Pages, packing: Packing, key: Tensor, value: Tensor, batch: dict[str, Any]) -> Step:
    """Writes the new tokens to their pages, so that attention can read the cache where it lies.

    transformers gives a block table only when every request is decoding. Otherwise it lists each key's slot, and
    would copy them all out. A page's first slot gives its number, so a table can be read off that list.
    """
    size, offsets = pages.keys.shape[1], packing.key_offsets
    if batch["block_table"] is None:
        slots, listed = batch["write_index"][pages.group], batch["read_index"][pages.group]
        firsts = offsets[:-1, None] + torch.arange(0, packing.longest_key, size, device=offsets.device)
        table = (listed[firsts.clamp(max=len(listed) - 1)] // size).int()
    else:
        table, last = batch["block_table"][pages.group], offsets.diff().long() - 1
        page = table.gather(1, last.clamp(min=0)[:, None] // size)[:, 0]
        slots = torch.where(last < 0, pages.spare_slot, page.long() * size + last % size)
    for cache, new in ((pages.keys, key), (pages.values, value)):
        cache.flatten(0, 1).index_copy_(0, slots, new[0].transpose(0, 1))
    return Step(packing, pages=pages, block_table=table)


def attend_step(step: Step, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """[1, H, tokens, D] queries give [1, tokens, H, Dv]."""
    query, packing = query[0].transpose(0, 1), step.packing
    output: Any
    if step.pages is None:
        key, value = (x[0].transpose(0, 1) for x in (key, value))
        window = (step.window - 1, 0) if step.window else None
        output = varlen_attention(query, key, value, *packing, causal="bottom_right", window=window, **options)
    else:
        key, value = (x.transpose(1, 2) for x in (step.pages.keys, step.pages.values))
        options |= {"cu_seqlens_q": packing.query_offsets, "max_seqlen_q": packing.longest_query}
        lengths = packing.key_offsets.diff()
        output = kvcache_attention(query, key, value, lengths, block_table=step.block_table, **options)
    return output[None]
