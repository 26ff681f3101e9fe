"""What `save_pretrained` writes of a quantized model: each layer's state, and a marker in the place of its weight."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from tir_kernels.quantization import QuantLinear
from tir_kernels.quantization.experts import PREFIX, PROJECTIONS, QuantStack
from tir_kernels.quantization.holder import Holder
from tir_kernels.quantization.state import KEYS, marker

# How a converter finds each key of a state. The lookahead stands for "$", which transformers would copy into new names.
PATTERNS = {key: rf"\.{key}(?!.)" for key in KEYS}
STACK_PATTERNS = {
    name: {key: rf"\.{PREFIX}{name}{pattern}" for key, pattern in PATTERNS.items()} for name in PROJECTIONS
}


class Unchanged(ConversionOps):
    def convert(self, input_dict: dict[str, Any], full_layer_name: str, **kwargs: Any) -> dict[str, Any]:
        (tensors,) = input_dict.values()
        return {full_layer_name: tensors}

    @property
    def reverse_op(self) -> "Unchanged":
        return self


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
    if not any(isinstance(step, Unchanged) for x in conversions for step in getattr(x, "operations", ())):
        shields = [WeightConverter(pattern, pattern, [Unchanged()]) for pattern in PATTERNS.values()]
        model._weight_conversions = [*conversions, *shields]
    return [conversion.reverse_transform() for conversion in reversed(model._weight_conversions)]


def state_to_save(model: Any) -> dict[str, Tensor]:
    conversions = shield_states(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]

    state = model.state_dict()
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, Holder):
            continue
        if isinstance(layer, QuantStack) and layer.is_shard:
            raise ValueError(f"{name} holds only this rank's share. Save a model that was loaded in one process")
        if layer._words.is_meta:  # offloaded, which only accelerate does
            from accelerate.utils import align_module_device

            with align_module_device(layer):
                state |= {key: tensor.cpu() for key, tensor in layer.state_dict(prefix=f"{name}.").items()}
        if isinstance(layer, QuantStack):
            continue
        # One marker stops a loader. So a layer goes without if its marker would be converted, or parted from its state.
        weight, converter = rename_source_key(f"{name}.weight", renamings, converters, reverse=True)
        codes, _ = rename_source_key(f"{name}.codes", renamings, converters, reverse=True)
        if converter is None and weight.removesuffix("weight") == codes.removesuffix("codes"):
            state[f"{name}.weight"] = marker()
        else:
            state.pop(f"{name}.weight", None)
    return state


def mark_if_a_part(module: Any) -> None:
    """A part of a transformers model may be saved with the whole, which we cannot reach to give it our quantizer.

    So the part adds its markers to its parent's state dict, and `from_pretrained` at worst refuses the folder.
    """
    models = [x for x in module.modules() if isinstance(x, PreTrainedModel)]
    if not any(model.base_model is not model or model.can_generate() for model in models):  # with a head it is whole
        module.register_state_dict_post_hook(add_markers)


def add_markers(part: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    if prefix:  # or else the part is being saved alone
        for name, layer in part.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            if isinstance(layer, QuantLinear):
                state[f"{name}.weight"] = marker()
