"""Swapping a model's linear layers for quantized ones."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from tir_kernels.quantization.module import QuantLinear
from tir_kernels.quantization.rounding import check_options
from tir_kernels.quantization.weight import QuantizedWeight, quantize

Model = TypeVar("Model", bound=nn.Module)

# These hand their children's weights to fused operators, and never call the children.
_FUSED_PARENTS = tuple(
    getattr(nn, name) for name in ("MultiheadAttention", "LinearCrossEntropyLoss") if hasattr(nn, name)
)


def quantize_model(
    model: Model,
    *,
    bits: int = 4,
    group_size: int | None = 128,
    symmetric: bool = True,
    skip: Iterable[str] = ("lm_head",),
) -> Model:
    """Replace each nn.Linear, and each of transformers' Conv1D, by a `QuantLinear`, in place.

    An entry of `skip` is one or more whole parts of a dotted name, such as "lm_head" or "layers.0", and spares that
    module with all inside it. The other options are those of `quantize`. After an error the model is unchanged.
    """
    check_options(bits, group_size, symmetric)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    if is_linear(model):
        raise TypeError(
            "model is itself a linear layer, which cannot be replaced in place: use QuantLinear.from_linear"
        )

    weights: dict[tuple[int, bool], QuantizedWeight] = {}  # tied weights stay one
    replacements = []
    for layer, names in _choose_layers(model, _read_skip(skip)).items():
        transposed = is_conv1d(layer)
        key = id(layer.weight), transposed
        try:
            if key not in weights:
                matrix = layer.weight.T if transposed else layer.weight
                weights[key] = quantize(matrix, bits=bits, group_size=group_size, symmetric=symmetric)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{names[0]}.{error}") from None
        replacement = QuantLinear._sharing(weights[key], layer.bias).train(layer.training)
        replacements += [(name, replacement) for name in names]

    for name, replacement in replacements:
        model.set_submodule(name, replacement)
    return model


def _read_skip(skip: Iterable[str]) -> list[str]:
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"skip is {skip!r}; it must hold names of modules")
    return names


def _choose_layers(model: nn.Module, skip: list[str]) -> dict[Any, list[str]]:
    """The layers to replace, each with all its names. One that is spared under any name is spared."""

    def spared(name: str) -> bool:
        parent = model.get_submodule(name.rpartition(".")[0])
        return isinstance(parent, _FUSED_PARENTS) or any(f".{entry}." in f".{name}." for entry in skip)

    layers: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            layers.setdefault(module, []).append(name)
    wanted = {layer: names for layer, names in layers.items() if not any(map(spared, names))}
    if customized := [names[0] for layer, names in wanted.items() if _is_customized(layer)]:
        warnings.warn(
            f"not quantized, as a subclass, a hook or a special weight would be lost: {', '.join(customized)}",
            stacklevel=3,
        )
    return {layer: names for layer, names in wanted.items() if not _is_customized(layer)}


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def _is_customized(layer: nn.Module) -> bool:
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return (
        not (type(layer) is nn.Linear or is_conv1d(layer))
        or type(layer.weight) is not nn.Parameter
        or "forward" in vars(layer)
        or any(hooks)
    )
