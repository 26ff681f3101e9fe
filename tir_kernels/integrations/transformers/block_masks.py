"""Attention for a model that is given, or makes, one of PyTorch's BlockMasks in place of a mask."""

from typing import Any

import torch
from torch import Tensor

from tir_kernels.ops.attention.flex import flex_attention


def attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_mask: Any,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    dropout: float,
) -> Tensor:
    """Gives [B, L, H, Dv]. The block mask holds causality and any window."""
    if dropout:
        raise ValueError(f"attention's dropout is {dropout}; with a BlockMask it must be 0, as for flex_attention")
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        # An index past a dimension of size 1 reads its only element, which broadcasts the bias.
        return score if bias is None else score + bias[b, h, q_idx, kv_idx]

    changes = None if softcap is None and bias is None else score_mod
    output, lse = flex_attention(query, key, value, changes, block_mask, scale, enable_gqa=True, return_lse=True)
    if sinks is not None:  # the keys keep this share of the weight
        sinks = sinks if sinks.ndim == 4 else sinks.view(-1, 1, 1)
        output = (output * torch.sigmoid(lse[..., None] - sinks)).to(output.dtype)
    return output.transpose(1, 2).contiguous()
