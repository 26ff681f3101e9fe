"""What `save_pretrained` writes of a quantized model: each layer's state, and a marker in the place of its weight."""

from typing import Any

from accelerate.utils import align_module_device
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from tir_kernels.quantization import QuantLinear
from tir_kernels.quantization.state import KEYS, marker

# How a converter finds each key of a state. The lookahead stands for "$", which transformers would copy into new names.
PATTERNS = {key: rf"\.{key}(?!.)" for key in KEYS}


class Unchanged(ConversionOps):
    def convert(self, input_dict: dict[str, Any], full_layer_name: str, **kwargs: Any) -> dict[str, Any]:
        (tensors,) = input_dict.values()
        return {full_layer_name: tensors}

    @property
    def reverse_op(self) -> "Unchanged":
        return self


def uses(conversion: Any, operation: type) -> bool:
    return any(isinstance(step, operation) for step in getattr(conversion, "operations", ()))


def shield_states(model: Any) -> list[Any]:
    """Keeps the layers' states from being fused, split or permuted on saving. Gives the conversions of saving.

    transformers saves a model in the layout of its original checkpoints, by running its conversions backwards. Names
    may change, but codes cannot be treated as a float weight is. The last converter in the list is the first to be
    tried, and ours changes nothing.
    """
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # it was not loaded from a checkpoint: these are what transformers would take
        every = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [conversion for conversion in every if not isinstance(conversion, PrefixChange)]
    model._weight_conversions = [conversion for conversion in conversions if not uses(conversion, Unchanged)]
    model._weight_conversions += [WeightConverter(pattern, pattern, [Unchanged()]) for pattern in PATTERNS.values()]
    return [conversion.reverse_transform() for conversion in reversed(model._weight_conversions)]


def state_to_save(model: Any) -> dict[str, Tensor]:
    conversions = shield_states(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]

    state = model.state_dict()
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, QuantLinear):
            continue
        if layer._words.is_meta:  # offloaded
            with align_module_device(layer):
                state |= {key: tensor.cpu() for key, tensor in layer.state_dict(prefix=f"{name}.").items()}
        # One marker stops a loader. So a layer goes without if its marker would be converted, or parted from its state.
        weight, converter = rename_source_key(f"{name}.weight", renamings, converters, reverse=True)
        codes, _ = rename_source_key(f"{name}.codes", renamings, converters, reverse=True)
        if converter is None and weight.removesuffix("weight") == codes.removesuffix("codes"):
            state[f"{name}.weight"] = marker()
        else:
            state.pop(f"{name}.weight", None)
    return state
