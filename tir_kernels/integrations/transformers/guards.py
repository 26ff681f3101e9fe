"""Keeps `from_pretrained` from passing over our saved layers and drawing random weights in their place.

A process that has imported our quantizer refuses such a load itself. Any other is stopped by what is in the folder: our
name in config.json, and failing that the markers of `saving.py`, which `ignore_mismatched_sizes` overrules.
"""

from functools import wraps
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tir_kernels.integrations.transformers import NAME
from tir_kernels.quantization.experts import QuantStack, is_experts
from tir_kernels.quantization.holder import Holder

SAVED_CHOICE = "experts_implementation"  # the key by which config.json names one


def name_us_in_configs(model: nn.Module) -> None:
    """transformers skips a quantizer that it does not know, but refuses an unknown experts implementation.

    It checks that name for every model, with experts or without. A model whose experts are all floats goes without the
    name, or saving and loading would move those experts to our kernels.
    """
    modules: list[Any] = list(model.modules())
    if any(map(is_experts, modules)) and not any(isinstance(x, QuantStack) for x in modules):
        return
    for module in modules:
        has_config = isinstance(module, PreTrainedModel) or is_experts(module)
        if has_config and any(isinstance(x, Holder) for x in module.modules()):
            vars(module.config)[SAVED_CHOICE] = NAME  # outer configs too, since on loading they overrule the inner ones


def refuse_unread_layers() -> None:
    """transformers has no hook for a load without a quantizer, so this wraps the step that draws what is missing."""
    unchecked = PreTrainedModel._finalize_model_loading

    @wraps(unchecked)
    def checked(model: Any, load_config: Any, loading_info: Any) -> Any:
        unread = loading_info.unexpected_keys
        layers = sorted(key.removesuffix(".codes") for key in unread if key.endswith(".codes"))
        ours = [layer for layer in layers if f"{layer}.format_version" in unread]
        if ours and loading_info.missing_and_mismatched():
            raise ValueError(
                f"{model.name_or_path or 'the checkpoint'} has layers that tir-kernels quantized, such as {ours[0]}, "
                "but its config does not say so, and their weights would be drawn at random. Load it with "
                "tk.load_quantized, or pass quantization_config=tk.QuantizationConfig()"
            )
        return unchecked(model, load_config, loading_info)

    PreTrainedModel._finalize_model_loading = staticmethod(checked)
