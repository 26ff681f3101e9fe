"""Checkpoints store a quantized layer for each expert, and transformers keeps all of a layer's experts in one tensor.

It has no way to join codes. So its conversions are asked where each layer goes, and the codes are joined here.
"""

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


def stack_experts(layers: list[Layer], skeleton: Any) -> list[Layer]:
    """Takes the experts' layers out of `layers`, and gives the stacks that they make, or that they already are."""
    stacks = {f"{path}.{name}": x for path, x in skeleton.named_modules() for name in float_projections(x)}
    conversions = get_model_conversion_mapping(skeleton) if stacks else []
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    names = dict(skeleton.named_parameters())
    members: dict[str, dict[str, list[Layer]]] = defaultdict(lambda: defaultdict(list))  # by stack, then projection
    linear: list[Layer] = []
    joined = [layer for layer in layers if layer.name in stacks]
    for layer in sorted((x for x in layers if x.name not in stacks), key=lambda layer: dot_natural_key(layer.name)):
        target, pattern = rename_source_key(
            f"{layer.name}.weight", renamings, converters, skeleton.base_model_prefix, names
        )
        (members[target][pattern] if pattern and target in stacks else linear).append(layer)
    layers[:] = linear

    for target in list(members):  # one at a time, so that no second copy of the whole model exists
        projections = members.pop(target)
        converter = next(each for each in converters if set(projections) <= set(each.source_patterns))
        try:
            check_conversion(converter, stacks[target])
            weight = join([projections[pattern] for pattern in converter.source_patterns], len(names[target]))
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
