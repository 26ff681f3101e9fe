"""Hugging Face transformers, which is imported only when one of these functions is called."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch

from tir_kernels import quantization
from tir_kernels.integrations.transformers.config import QuantizationConfig
from tir_kernels.quantization.checks import Bits, GroupSize
from tir_kernels.quantization.module import Model
from tir_kernels.quantization.selection import HEAD, read_skip

NAME = "tir_kernels"


def register_transformers() -> None:
    """Makes "tir_kernels" an `attn_implementation` and an `experts_implementation`, and lets our saved models load."""
    if find_spec("transformers") is None:
        raise ModuleNotFoundError("transformers is not installed: pip install 'tir-kernels[transformers]'")
    from transformers import AttentionInterface, AttentionMaskInterface

    from tir_kernels.integrations.transformers import experts, quantizer  # noqa: F401, as importing them registers them
    from tir_kernels.integrations.transformers.attention import attention_forward
    from tir_kernels.integrations.transformers.batching import accept_in_continuous_batching
    from tir_kernels.integrations.transformers.families import check_families_on_loading
    from tir_kernels.integrations.transformers.masks import make_mask
    from tir_kernels.integrations.transformers.stop_check import defer_for_static_caches

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without this, padding would vanish silently
    check_families_on_loading()
    accept_in_continuous_batching()
    defer_for_static_caches()


def quantize_model(
    model: Model,
    *,
    bits: Bits = ...,
    group_size: GroupSize = ...,
    symmetric: bool = True,
    format: str | None = None,
    skip: Iterable[str] = (HEAD,),
    fp8_activations: bool = False,
) -> Model:
    """Replace each nn.Linear, and each of transformers' Conv1D, by a `QuantLinear`, and quantize its experts, in place.

    An entry of `skip` is one or more whole parts of a dotted name, such as "layers.0", or a glob. It spares that module
    with all inside it; "lm_head" also spares an output head of another name. `fp8_activations` is that of
    `quantized_linear`, and leaves experts alone. The other options are those of `quantize`.
    After an error the model is unchanged.
    """
    skip = read_skip(skip)
    quantization.quantize_model(
        model,
        bits=bits,
        group_size=group_size,
        symmetric=symmetric,
        format=format,
        skip=skip,
        fp8_activations=fp8_activations,
    )
    classes = {base for module in model.modules() for base in type(module).__mro__}
    if any(kind.__module__.startswith(("transformers.models.", "transformers.modeling_utils")) for kind in classes):
        from tir_kernels.integrations.transformers.quantizer import adopt
        from tir_kernels.integrations.transformers.saving import mark_if_a_part

        adopt(
            model, QuantizationConfig(bits, group_size, symmetric, skip, format=format, fp8_activations=fp8_activations)
        )
        mark_if_a_part(model)
    return model


def load_quantized(
    path_or_hub_name: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """A transformers model from a quantized checkpoint, or from one saved after `quantize_model`.

    It reads GPTQ, AWQ, compressed-tensors, FP8, gpt-oss's MXFP4 and bitsandbytes' NF4.
    dtype: float16 or bfloat16; by default the checkpoint's. revision: a branch, tag or commit on the hub.
    """
    register_transformers()
    from tir_kernels.integrations.transformers.loading import load

    return load(path_or_hub_name, torch.device(device), dtype, revision)
