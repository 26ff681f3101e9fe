"""The mask that a model makes once a forward pass.

It is transformers' own, whole, because some models slice or extend it. Where a band of keys says the same, a `Pattern`
rides on that tensor, and attention skips what the band leaves out. A tensor derived from it has no pattern.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from tir_kernels.integrations.transformers.families import follows_sdpa, misreads_our_masks, own_attention_message
from tir_kernels.ops.attention.options import Window
from tir_kernels.ops.tensors import VECTOR

PATTERN = "_tir_kernels_pattern"


class Packing(NamedTuple):
    """Sequences end to end in the flattened batch, as `varlen_attention` takes them."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int


class Pattern(NamedTuple):
    causal: bool  # from the bottom right
    window: Window | None = None
    unused: int = 0  # keys at the end of a static cache, which are cut off before all else
    keys: Tensor | None = None  # [B, 1, 1, S or more], the mask of every query: see `in_whole_vectors`
    runs: list[tuple[int, int]] | None = None  # the same as a range of keys for each entry, if it can be said so
    packing: Packing | None = None


def pattern_of(mask: Tensor) -> Pattern | None:
    return getattr(mask, PATTERN, None)


def make_mask(**request: Any) -> Tensor | None:
    config = request.get("config")
    family = type(config).__module__
    if misreads_our_masks(family):
        raise ValueError(own_attention_message(config))
    if not follows_sdpa(family):
        mask = masking_utils.eager_mask(**{**request, "allow_is_bidirectional_skip": False})
    elif is_static_decoding(request):
        return static_decoding_mask(request)
    else:
        mask = masking_utils.sdpa_mask(**{**request, "allow_is_causal_skip": may_leave_out(request)})
    if mask is None:
        return None
    if mask.shape[2] == 1:
        setattr(mask, PATTERN, Pattern(causal=False, keys=in_whole_vectors(mask)))
    elif (pattern := describe(mask, request)) is not None:
        setattr(mask, PATTERN, pattern)
    return mask


def may_leave_out(request: dict[str, Any]) -> bool:
    """Whether a causal mask may be None, which attention takes to mean that the queries are the last tokens.

    For sdpa, transformers also leaves it out for the first tokens of an empty static cache. Attention could not tell
    those from the last queries of a prompt, which are all that some layers keep (`logits_to_keep` in Gemma 4).
    """
    if getattr(request.get("config"), "use_bidirectional_attention", None) is True:
        return False  # such layers say that they are not causal, and rely on the mask where they are
    return request.get("allow_is_causal_skip", True) and request["q_length"] in (1, request["kv_length"])


def in_whole_vectors(keys: Tensor) -> Tensor:
    """A copy whose rows run on, past the last key, to a whole number of the vectors that the kernels load.

    The operator would otherwise make this copy in every layer.
    """
    return F.pad(keys, (0, -keys.shape[-1] % VECTOR)).contiguous()


def is_static_decoding(request: dict[str, Any]) -> bool:
    """One causal query, whose position is on the device."""
    causal = request.get("mask_function") is masking_utils.causal_mask_function
    position, first_key = request.get("q_offset"), request.get("kv_offset", 0)
    on_device = isinstance(position, Tensor) and position.ndim == 0 and not isinstance(first_key, Tensor)
    return causal and on_device and request["q_length"] == 1


def static_decoding_mask(request: dict[str, Any]) -> Tensor:
    """transformers' mask in a quarter of its operations. `generate` makes it between CUDA graphs, as the GPU idles."""
    S, first_key, position = request["kv_length"], request.get("kv_offset", 0), request["q_offset"]
    width = S + -S % VECTOR
    keys = torch.arange(first_key, first_key + width, device=position.device) <= position
    if (padding := request.get("attention_mask")) is not None:
        keys = keys & F.pad(padding, (-first_key, first_key + width - padding.shape[1]))
    keys = keys.view(-1, 1, 1, width).expand(request["batch_size"], -1, -1, -1)
    mask = keys[..., :S].contiguous()  # or `generate` would copy it, and the copy would have no pattern
    setattr(mask, PATTERN, Pattern(causal=False, keys=keys))
    return mask


def may_read(x: Tensor) -> bool:
    """Whether the host may wait for values, as transformers' own masks do once a pass."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def describe(mask: Tensor, request: dict[str, Any]) -> Pattern | None:
    """The pattern that says the same as a mask of several queries, if there is one."""
    (L, S), readable = mask.shape[2:], may_read(mask)
    first_query, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    if isinstance(first_query, Tensor):
        if not readable:
            return None
        first_query = int(first_query)
    padding, unused = request.get("attention_mask"), S - L - (first_query - first_key)
    if (pattern := band(request)) is None:
        return packed(mask) if readable and padding is None and L == S and mask.dtype == torch.bool else None
    if pattern.causal and unused >= 0:
        pattern = pattern._replace(unused=unused)
    elif pattern.causal or (pattern.window is not None and first_query != first_key):
        return None
    if padding is None:
        return pattern
    keys = masking_utils.prepare_padding_mask(padding, S, first_key)[:, first_key : first_key + S - pattern.unused]
    runs = runs_of(keys) if readable else None
    if runs is not None and all(run == (0, keys.shape[1]) for run in runs):
        return pattern
    return pattern._replace(keys=in_whole_vectors(keys[:, None, None]), runs=runs)


def band(request: dict[str, Any]) -> Pattern | None:
    """The band that the request describes, if that is all of its rule.

    A window's `mask_function` is opaque. But transformers clears both `allow_is_*_skip` flags when a model adds a rule
    of its own to it, so a flag that is still set shows a plain window.
    """
    function, size, config = request.get("mask_function"), request.get("local_size"), request.get("config")
    if function is masking_utils.causal_mask_function or function is masking_utils.bidirectional_mask_function:
        return Pattern(function is masking_utils.causal_mask_function)
    if not size or size != getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None):
        return None
    if request.get("allow_is_causal_skip"):
        return Pattern(True, (size - 1, 0))
    return Pattern(False, (size, size)) if request.get("allow_is_bidirectional_skip") else None


def runs_of(keys: Tensor) -> list[tuple[int, int]] | None:
    """None if some entry has padding between its tokens."""
    flags = keys.to(torch.uint8)
    ends = flags.argmax(1), keys.shape[1] - flags.flip(1).argmax(1), flags.sum(1)
    entries = list(zip(*torch.stack(ends).tolist(), strict=True))
    if any(count not in (0, stop - start) for start, stop, count in entries):
        return None
    return [(start, start + count) for start, _, count in entries]


def packed(mask: Tensor) -> Pattern | None:
    """The pattern of causal sequences end to end, which transformers finds in `position_ids`, if the mask is that."""
    at = torch.arange(mask.shape[2], device=mask.device)
    starts = mask[:, 0].to(torch.uint8).argmax(2) == at
    first = torch.where(starts, at, 0).cummax(1).values
    if mask.shape[1] != 1 or not torch.equal(mask[:, 0], (first[..., None] <= at) & (at <= at[:, None])):
        return None
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
    longest = int(offsets.diff().max())
    return Pattern(True, packing=Packing(offsets, offsets, longest, longest))
