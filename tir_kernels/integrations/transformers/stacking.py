"""Checkpoints store a quantized layer for each expert, and transformers keeps all of a layer's experts in one tensor.

It has no way to join codes. So its conversions are asked where each layer goes, and the codes are joined here.
"""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tir_kernels.quantization import QuantizedWeight
from tir_kernels.quantization.experts import float_projections
from tir_kernels.quantization.layout import unpack
from tir_kernels.quantization.plain import concatenated, stacked


class Layer(NamedTuple):
    name: str  # in the checkpoint; or for a stack of experts, that of the model's parameter
    weight: QuantizedWeight
    bias: Tensor | None


class Conversions:
    """Where transformers puts a checkpoint's layers in a model."""

    def __init__(self, skeleton: Any) -> None:
        every = get_model_conversion_mapping(skeleton)
        self.renamings = [each for each in every if isinstance(each, WeightRenaming)]
        self.converters = [each for each in every if isinstance(each, WeightConverter)]
        self.parameters = dict(skeleton.named_parameters(remove_duplicate=False))
        self.prefix, self.ignored = skeleton.base_model_prefix, skeleton._keys_to_ignore_on_load_unexpected or ()

    def target(self, layer: str) -> tuple[str, str | None]:
        """The name of the parameter that takes the layer's weight, and the pattern of any converter on the way."""
        return rename_source_key(f"{layer}.weight", self.renamings, self.converters, self.prefix, self.parameters)

    def leaves_out(self, layer: str) -> bool:
        """Whether the model has no use for the layer, as DeepSeek's has none for its multi-token prediction.

        A family's patterns for such layers serve all its sizes, so they may also match one that this model has.
        """
        if not self.ignored or layer in self.parameters:
            return False
        target, _ = self.target(layer)
        return target not in self.parameters and any(re.search(pattern, target) for pattern in self.ignored)


def stack_experts(layers: list[Layer], skeleton: Any) -> list[Layer]:
    """Takes the experts' layers out of `layers`, and gives the stacks that they make, or that they already are."""
    stacks = {f"{path}.{name}": x for path, x in skeleton.named_modules() for name in float_projections(x)}
    conversions = Conversions(skeleton)
    members: dict[str, dict[str, list[Layer]]] = defaultdict(lambda: defaultdict(list))  # by stack, then projection
    linear: list[Layer] = []
    joined = [layer for layer in layers if layer.name in stacks]
    for layer in sorted((x for x in layers if x.name not in stacks), key=lambda layer: dot_natural_key(layer.name)):
        target, pattern = conversions.target(layer.name)
        (members[target][pattern] if pattern and target in stacks else linear).append(layer)
    layers[:] = linear

    for target in list(members):  # one at a time, so that no second copy of the whole model exists
        projections = members.pop(target)
        converter = next(each for each in conversions.converters if set(projections) <= set(each.source_patterns))
        try:
            check_conversion(converter, stacks[target])
            experts = len(conversions.parameters[target])
            weight = join([projections[pattern] for pattern in converter.source_patterns], experts)
        except ValueError as error:
            raise ValueError(f"{target}: {error}") from None
        joined.append(Layer(target, weight, None))
    return joined


def check_conversion(converter: WeightConverter, module: Any) -> None:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if module.is_transposed or steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
        raise ValueError("transformers does more than stack these experts, which cannot be done to their codes")


def join(projections: list[list[Layer]], experts: int) -> QuantizedWeight:
    """Each expert's projections one after the other, such as its gate and up."""
    for layers in projections:
        numbers = [[part for part in layer.name.split(".") if part.isdigit()][-1] for layer in layers]
        if numbers != [str(e) for e in range(experts)]:
            raise ValueError(f"{len(layers)} of its {experts} experts have a projection quantized; all must have it")
        if biased := next((layer for layer in layers if layer.bias is not None and layer.bias.any()), None):
            raise ValueError(f"{biased.name} has a bias, which the model's experts do not")  # AutoGPTQ saves zeros
    members = [
        concatenated([unpack(layer.weight._packed) for layer in expert]) for expert in zip(*projections, strict=True)
    ]
    return QuantizedWeight._from_plain(stacked(members))
