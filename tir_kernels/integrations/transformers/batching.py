"""Lets transformers' continuous batching (`generate_batch`) run on our attention.

It has no hook for a registered function: it replaces or refuses any that it does not know, and keeps block tables and
CUDA graphs for FlashAttention. So the few places that decide this are wrapped, and other models pass through as before.

In 5.17 a model is switched to a second function, "paged|...", which updates the cache. In 5.27 each layer updates the
cache itself, and then calls its usual function.
"""

import inspect
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache, initialization
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

from tir_kernels.integrations.transformers import NAME
from tir_kernels.integrations.transformers.attention import attention_forward
from tir_kernels.integrations.transformers.masks import Packing
from tir_kernels.integrations.transformers.paged import STEP, Pages, Step, in_place
from tir_kernels.specs.attention import PAGE_ROWS

PAGED_NAME = f"paged|{NAME}"
LAYERS_UPDATE_THE_CACHE = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters


def is_ours(config: Any) -> bool:
    return config._attn_implementation in (NAME, PAGED_NAME)


@cache
def accept_in_continuous_batching() -> None:
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @wraps(switch)
    def keep_ours(manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if not is_ours(model.config):
            switch(manager, model, *arguments, **options)
            return
        prepare_for_ours()
        if not LAYERS_UPDATE_THE_CACHE and model.config._attn_implementation == NAME:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME  # which it gives back to the model when it stops

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_ours


@cache
def prepare_for_ours() -> None:
    """Waits for the first model that needs it, so that a change in transformers can break nothing else."""
    is_flash = initialization.is_flash_attention_requested
    name = "ensure_block_table_is_available" if LAYERS_UPDATE_THE_CACHE else "ensure_decode_fast_path_is_available"
    ensure_block_table = getattr(initialization, name)

    def needs_no_mask(config: Any, **version: Any) -> bool:
        """That is all that the answer stands for here. It turns on CUDA graphs and asynchronous batching."""
        return is_ours(config) or is_flash(config, **version)

    def allow_block_table(config: Any, batching: Any, *arguments: Any) -> None:
        if not is_ours(config):
            ensure_block_table(config, batching, *arguments)
        elif not all_in_pages(config, batching.page_size if LAYERS_UPDATE_THE_CACHE else batching.block_size):
            batching.max_blocks_per_request = 0

    initialization.is_flash_attention_requested = needs_no_mask
    setattr(initialization, name, allow_block_table)
    if LAYERS_UPDATE_THE_CACHE:
        update_in_place()
    else:
        AttentionInterface.register(PAGED_NAME, update_and_attend)
        wait_after_reset()


def wait_after_reset() -> None:
    """5.17 clears its inputs on the default stream and waits only for its own streams.

    On a busy GPU the first asynchronous batch could then be copied in first, and be cleared. 5.27 waits for the device.
    """
    reset = ContinuousBatchProcessor.reset

    @wraps(reset)
    def reset_and_wait(processor: Any) -> None:
        reset(processor)
        if processor.cache.device.type == "cuda":
            torch.cuda.synchronize(processor.cache.device)

    ContinuousBatchProcessor.reset = reset_and_wait


def all_in_pages(config: Any, page_size: int) -> bool:
    """A sliding layer's cache is a ring, and a latent one's is expanded to heads after it is read."""
    usual = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    is_full = set(getattr(config, "layer_types", None) or [usual]) == {"full_attention"}
    return is_full and getattr(config, "kv_lora_rank", None) is None and page_size % PAGE_ROWS == 0


def reads_pages(batch: dict[str, Any], group: int, page_size: int) -> bool:
    """A batch in which every request begins has nothing to read but its own keys."""
    return page_size % PAGE_ROWS == 0 and (batch["block_table"] is not None or len(batch["read_index"][group]) > 0)


def update_in_place() -> None:
    gather = PagedAttentionCache.update

    @wraps(gather)
    def update(cache: Any, key: Tensor, value: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if not is_ours(cache.config):
            return gather(cache, key, value, layer_idx, kwargs)
        layers = cache.layer_to_allocator[layer_idx]
        key_offsets, longest_key = (kwargs[name][layers.layer_type] for name in ("cu_seq_lens_k", "max_length_k"))
        packing = Packing(kwargs["cu_seq_lens_q"], key_offsets, kwargs["max_length_q"], longest_key)
        if layers.supports_block_table and reads_pages(kwargs, layers.index, layers.tokens_per_page):
            keys, values = layers.get_cache_for_block_table(layer_idx)
            pages = Pages(keys, values, layers.index, layers.write_trash_index)
            kwargs[STEP] = in_place(pages, packing, key, value, kwargs)
            return key, value
        kwargs[STEP] = Step(packing, getattr(layers, "sliding_window", None))
        return gather(cache, key, value, layer_idx, kwargs)

    PagedAttentionCache.update = update


def update_and_attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **batch: Any
) -> tuple[Tensor, None]:
    cache, layer = batch["cache"], module.layer_idx
    (group, member), window = cache.layer_index_to_group_indices[layer], cache.sliding_windows[layer]
    is_full = window == 1  # transformers' mark for a layer with no window
    key_offsets, longest_key = batch["cu_seq_lens_k"], batch["max_seqlen_k"]
    if isinstance(key_offsets, dict):
        layer_type = "full_attention" if is_full else "sliding_attention"
        key_offsets, longest_key = key_offsets[layer_type], longest_key[layer_type]
    packing = Packing(batch["cu_seq_lens_q"], key_offsets, batch["max_seqlen_q"], longest_key)
    if is_full and reads_pages(batch, group, cache.block_size):
        keys, values = (
            torch.unflatten(x[member], 0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)
        )
        step = in_place(Pages(keys, values, group, cache.write_trash_index), packing, key, value, batch)
    else:
        gathered = cache.update(key, value, layer, batch["read_index"], batch["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in gathered)
        step = Step(packing, None if is_full else window)
    batch[STEP] = step
    return attention_forward(module, query, key, value, attention_mask, **batch)
