"""`load_quantized`: a checkpoint of another quantizer, or a folder that we saved, as a transformers model.

transformers does the loading, with its own renaming and tying. Our quantizer reads our own format for it. For a weight
in another format it is given a stand-in, one number seen as a matrix. The layer in which a stand-in ends up is the one
to replace, so no float weight ever exists.
"""

import copy
import os
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers import AutoQuantizationConfig

from tir_kernels.integrations.transformers import NAME
from tir_kernels.integrations.transformers.config import QuantizationConfig
from tir_kernels.integrations.transformers.families import has_its_own_attention
from tir_kernels.integrations.transformers.files import Tensors, folder_of, read_json
from tir_kernels.integrations.transformers.quantizer import adopt
from tir_kernels.integrations.transformers.schemes import SAVED, take_scheme
from tir_kernels.integrations.transformers.settings import Scheme
from tir_kernels.integrations.transformers.stacking import Conversions, Layer, stack_experts
from tir_kernels.ops.checks import HALVES
from tir_kernels.quantization import QuantizedWeight, QuantLinear, experts
from tir_kernels.quantization.linears import is_linear, matrix_of


def load(source: str | os.PathLike[str], device: torch.device, dtype: torch.dtype | None, revision: str | None) -> Any:
    if dtype is not None and dtype not in HALVES:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, torch.bfloat16 or None")
    folder = folder_of(source, revision)
    settings = read_json(folder / "config.json")
    options = take_our_options(settings)
    scheme = SAVED if options else take_scheme(folder, settings)
    kind, config = architecture(folder, settings)
    with torch.device("meta"):
        skeleton = kind._from_config(copy.deepcopy(config))
    tensors = Tensors(folder)
    names = layer_names(folder, scheme, tensors)
    if scheme is SAVED:
        first = read_layer(folder, scheme, tensors, names[0], device).weight
        config.quantization_config = options or options_of(first)  # release 0.1.0 saved no options
        names, layers = [], []  # our quantizer reads them
    else:
        used = list(filterfalse(Conversions(skeleton).leaves_out, names))
        if not used:
            raise ValueError(f"{folder}: a {kind.__name__} uses none of the quantized layers, such as {names[0]}")
        layers = [read_layer(folder, scheme, tensors, name, device) for name in used]
        first = layers[0].weight
    dtype = dtype or next((x for x in (config.dtype, first.dtype) if x in HALVES), torch.float16)

    read = {name + scheme.separator + part for name in names for part in (*scheme.required, *scheme.optional)}
    read |= {f"{name}.bias" for name in names}
    state = {name: tensors[name] for name in tensors if name not in read}
    if unscaled := next((name for name, x in state.items() if x.is_floating_point() and x.itemsize == 1), None):
        raise ValueError(f"{folder}: {unscaled} is in FP8, but is no linear layer's weight with a scale beside it")
    try:
        stacks = stack_experts(layers, skeleton)
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None
    stand_ins = add_stand_ins(state, layers, skeleton, dtype)
    for stack in stacks:
        module = skeleton.get_submodule(stack.name.rpartition(".")[0])
        state[stack.name] = experts.stack_of(module, torch.zeros((), dtype=dtype).expand(stack.weight.shape))
    families = {type(x).__module__ for x in skeleton.modules() if isinstance(x, transformers.PreTrainedModel)}
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        # Repacking is far quicker on a GPU. But moving a stand-in there would make a whole matrix of it.
        device_map={"": device} if scheme is SAVED and transformers.utils.is_accelerate_available() else None,
        attn_implementation=None if any(map(has_its_own_attention, families)) else NAME,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # refused below, by name
    )
    check_report(folder, report)
    model.is_quantized = False  # as after `quantize_model`: see `give_quantizers`
    replace_layers(folder, model, stand_ins, dtype)
    for stack in stacks:
        path, _, name = stack.name.rpartition(".")
        experts.install(model.get_submodule(path), name, QuantizedWeight(stack.weight._packed, dtype))
    adopt(model, options_of(first))
    if model.can_generate() and (generation := folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(generation))
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return model.to(device)


def take_our_options(settings: dict[str, Any]) -> QuantizationConfig | None:
    """Removes them from the contents of config.json, if it has any."""
    options = settings.get("quantization_config")
    if not isinstance(options, dict) or options.get("quant_method") != NAME:
        return None
    return AutoQuantizationConfig.from_dict(settings.pop("quantization_config"))


def options_of(weight: QuantizedWeight) -> QuantizationConfig:
    return QuantizationConfig(
        weight.bits, weight.group_size, symmetric=weight._packed.zeros is None, format=weight.format
    )


def add_stand_ins(state: dict[str, Tensor], layers: list[Layer], skeleton: Any, dtype: torch.dtype) -> dict[int, Layer]:
    """Gives the layers by the addresses of their stand-ins."""
    modules, stand_ins = dict(skeleton.named_modules()), {}
    for layer in layers:
        module = modules.get(layer.name, modules.get(f"{skeleton.base_model_prefix}.{layer.name}"))
        matrix = torch.zeros((), dtype=dtype).expand(layer.weight.shape)
        state[f"{layer.name}.weight"] = matrix if module is None else matrix_of(module, matrix)
        if layer.bias is not None and getattr(module, "bias", True) is not None:
            state[f"{layer.name}.bias"] = layer.bias
        stand_ins[matrix.data_ptr()] = layer
    return stand_ins


def architecture(folder: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{folder / 'config.json'}: model_type is {model_type!r}, which transformers {transformers.__version__} "
            "does not have. A checkpoint's own code is never run"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class.from_dict(config_class._decode_special_floats(settings))  # JSON has no infinity
    for name in settings.get("architectures") or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind, config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{folder / 'config.json'}: architectures names no model that transformers has")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def layer_names(folder: Path, scheme: Scheme, tensors: Tensors) -> list[str]:
    """Those of the quantized layers, as the checkpoint has them."""
    mark = scheme.separator + scheme.required[0]
    names = [name.removesuffix(mark) for name in tensors if name.endswith(mark)]
    if not names and scheme is SAVED:
        raise ValueError(
            f"{folder} has no quantization_config in config.json, and no quantize_config.json or quant_config.json. "
            "Load a checkpoint that is not quantized with transformers, then call tk.quantize_model"
        )
    if not names:
        raise ValueError(f"{folder} has no tensor named *{mark}, though its config says that it is quantized")
    return names


def read_layer(folder: Path, scheme: Scheme, tensors: Tensors, name: str, device: torch.device) -> Layer:
    try:
        prefix = name + scheme.separator
        if lacking := [part for part in scheme.required if prefix + part not in tensors]:
            raise ValueError(f"{lacking[0]} is missing")
        parts = [part for part in (*scheme.required, *scheme.optional) if prefix + part in tensors]
        held = {part: tensors[prefix + part].to(device) for part in parts}
        return Layer(name, scheme.read(name, held), tensors.get(f"{name}.bias"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder}: {name}{scheme.separator}{error}") from None


def check_report(folder: Path, report: dict[str, Any]) -> None:
    """transformers would go on with random weights, or without a scale."""
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    if mismatched := sorted(report["mismatched_keys"]):
        name, saved, wanted = mismatched[0]
        raise ValueError(f"{folder}: {name} has shape {list(saved)}, but by config.json it must be {list(wanted)}")
    if scales := sorted(name for name in report["unexpected_keys"] if "scale" in name.rpartition(".")[2]):
        raise ValueError(f"{folder}: {scales[0]} scales something other than a linear weight, which is not supported")


def replace_layers(folder: Path, model: nn.Module, stand_ins: dict[int, Layer], dtype: torch.dtype) -> None:
    left = dict(stand_ins)
    module: Any
    for name, module in model.named_modules():
        weight: Any = getattr(module, "weight", None)
        if type(weight) is not nn.Parameter or (layer := stand_ins.get(weight.data_ptr())) is None:
            continue
        if not is_linear(module):
            raise ValueError(f"{folder}: {name} is a quantized {type(module).__name__}; only linear layers can be")
        if module.bias is None and layer.bias is not None and layer.bias.any():  # AutoGPTQ saves zeros for no bias
            module.bias = nn.Parameter(layer.bias.to(dtype))
        QuantLinear._convert(module, QuantizedWeight(layer.weight._packed, dtype))
        left.pop(weight.data_ptr(), None)
    if lost := next(iter(left.values()), None):
        raise ValueError(f"{folder}: {lost.name} is quantized, but is no linear layer that the model uses as it is")
