"""Swapping a model's linear layers and experts for quantized ones."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from tir_kernels.ops.fp8_linear import check_fp8_activations
from tir_kernels.quantization import experts
from tir_kernels.quantization.checks import Bits, GroupSize, Options, read_options
from tir_kernels.quantization.linears import is_conv1d, is_linear, matrix_of
from tir_kernels.quantization.module import Model, QuantLinear
from tir_kernels.quantization.report import report
from tir_kernels.quantization.rounding import round_to_nearest
from tir_kernels.quantization.selection import HEAD, Left, choose_experts, choose_layers, read_skip, warn_of_surprises
from tir_kernels.quantization.state import KEYS, read_state, write_state
from tir_kernels.quantization.weight import QuantizedWeight, quantize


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
    """`tk.quantize_model`, less what that tells transformers."""
    options = read_options(bits, group_size, symmetric, format)._asdict()
    check_fp8_activations(fp8_activations, options["format"], options["group_size"])
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    if is_linear(model):
        raise TypeError(
            "model is itself a linear layer, which cannot be replaced in place: use QuantLinear.from_linear"
        )
    skip = read_skip(skip)
    chosen, left = choose_layers(model, skip)
    warn_of_surprises(model, skip, left)

    weights: dict[tuple[int, bool], QuantizedWeight] = {}  # tied weights stay one
    replacements = []
    for layer, names in chosen.items():
        key = id(layer.weight), is_conv1d(layer)
        try:
            if key not in weights:
                matrix = matrix_of(layer, layer.weight)
                weights[key] = quantize(matrix, **options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{names[0]}.{error}") from None
        replacement = QuantLinear._sharing(weights[key], layer.bias).train(layer.training)
        replacement._was_conv1d, replacement.fp8_activations = is_conv1d(layer), fp8_activations
        if not (type(layer) is nn.Linear or is_conv1d(layer)):
            replacement.register_load_state_dict_pre_hook(partial(take_float_state, symmetric))
        replacements += [(name, replacement) for name in names]

    stacks = []
    for dotted, (module, name) in choose_experts(model, skip).items():
        key = id(getattr(module, name)), module.is_transposed
        try:
            if key not in weights:
                weights[key] = quantize(experts.stack_of(module, getattr(module, name)), **options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{dotted}: {error}") from None
        stacks.append((module, name, weights[key]))

    for module, name, weight in stacks:
        experts.install(module, name, weight)
    for name, replacement in replacements:
        model.set_submodule(name, replacement)
        if name.endswith(".base_layer"):
            untranspose_adapters(model.get_submodule(name.removesuffix(".base_layer")))
    for layer, why in left.items():
        if why in (Left.HEAD, Left.ROUTER, Left.ADAPTER, Left.FLOAT32):
            layer.register_load_state_dict_pre_hook(take_quantized_state)
    report(model, left)
    return model


def untranspose_adapters(wrapper: nn.Module) -> None:
    """PEFT notes that a Conv1D's weight is [K, N], and merges by that. A `QuantLinear`'s is always [N, K]."""
    module: Any
    for module in wrapper.modules():
        if vars(module).get("fan_in_fan_out"):
            module.fan_in_fan_out = False


# Release 0.1.0 chose layers by their names and exact classes. These two hooks let a state that it saved load into the
# same model quantized today, where the choice differs.


def take_quantized_state(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """A head or a router that is quantized in the state becomes so in the model."""
    if not is_linear(layer) or not all(prefix + key in state for key in KEYS):
        return
    weight = QuantizedWeight._from_plain(read_state({key: state.pop(prefix + key) for key in KEYS}), layer.weight.dtype)
    if weight.shape != (shape := matrix_of(layer, layer.weight).shape):
        raise ValueError(f"{prefix}shape is {list(weight.shape)} in the state and {list(shape)} in the layer")
    if not metadata.get("assign_to_params_buffers"):
        weight = QuantizedWeight(weight._packed.to(layer.weight.device), layer.weight.dtype)
    state.pop(f"{prefix}weight", None)
    QuantLinear._convert(layer, weight)


def take_float_state(symmetric: bool, layer: QuantLinear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The weight of a subclass of nn.Linear, which that release left, is quantized as it arrives."""
    if not is_linear(layer) and f"{prefix}weight" in state and f"{prefix}codes" not in state:
        options = Options(layer.bits, layer.group_size, symmetric, layer.format)
        plain = round_to_nearest(state.pop(f"{prefix}weight"), options)
        state.update({prefix + key: tensor for key, tensor in write_state(plain).items()})
