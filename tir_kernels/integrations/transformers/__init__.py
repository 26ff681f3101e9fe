"""Hugging Face transformers, which is imported only when one of these functions is called."""

import os
from importlib.util import find_spec
from typing import Any

import torch

NAME = "tir_kernels"


def register_transformers() -> None:
    """Makes `attn_implementation="tir_kernels"` known to transformers."""
    if find_spec("transformers") is None:
        raise ModuleNotFoundError("transformers is not installed: pip install 'tir-kernels[transformers]'")
    from transformers import AttentionInterface, AttentionMaskInterface

    from tir_kernels.integrations.transformers.attention import attention_forward
    from tir_kernels.integrations.transformers.masks import make_mask

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without this, padding would vanish silently


def load_quantized(
    path_or_hub_name: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """A transformers model from a GPTQ, AWQ or compressed-tensors checkpoint, or one saved after `quantize_model`.

    dtype: float16 or bfloat16; by default the checkpoint's. revision: a branch, tag or commit on the hub.
    """
    register_transformers()
    from tir_kernels.integrations.transformers.loading import load

    return load(path_or_hub_name, torch.device(device), dtype, revision, NAME)
