"""A quantized checkpoint as a transformers model.

transformers does the loading, with its own renaming and tying. For each quantized weight it is given a stand-in, one
number seen as a matrix. The layer in which a stand-in ends up is the one to replace, so no float weight ever exists.
"""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from tir_kernels.integrations.transformers.families import has_its_own_attention
from tir_kernels.integrations.transformers.files import Tensors, folder_of, read_json
from tir_kernels.integrations.transformers.schemes import SAVED, Scheme, take_scheme
from tir_kernels.ops.checks import HALVES
from tir_kernels.quantization import QuantizedWeight, QuantLinear
from tir_kernels.quantization.model import is_conv1d, is_linear


class Layer(NamedTuple):
    name: str  # in the checkpoint
    weight: QuantizedWeight
    bias: Tensor | None


def load(
    source: str | os.PathLike[str], device: torch.device, dtype: torch.dtype | None, revision: str | None, backend: str
) -> Any:
    if dtype is not None and dtype not in HALVES:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, torch.bfloat16 or None")
    folder = folder_of(source, revision)
    settings = read_json(folder / "config.json")
    scheme = take_scheme(folder, settings)
    kind, config = architecture(folder, settings)
    tensors = Tensors(folder)
    layers = read_layers(folder, scheme, tensors, device)
    dtype = dtype or next((x for x in (config.dtype, layers[0].weight.dtype) if x in HALVES), torch.float16)

    ours = {f"{layer.name}.{part}" for layer in layers for part in (*scheme.required, *scheme.optional, "bias")}
    state = {name: tensors[name] for name in tensors if name not in ours}
    with torch.device("meta"):
        modules = dict(kind._from_config(type(config).from_dict(settings)).named_modules())
    stand_ins = {}
    for layer in layers:
        module = modules.get(layer.name, modules.get(f"{kind.base_model_prefix}.{layer.name}"))
        matrix = torch.zeros((), dtype=dtype).expand(layer.weight.shape)
        state[f"{layer.name}.weight"] = matrix.T if module is not None and is_conv1d(module) else matrix
        if layer.bias is not None and getattr(module, "bias", True) is not None:
            state[f"{layer.name}.bias"] = layer.bias
        stand_ins[matrix.data_ptr()] = layer

    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # refused below, by name
    attention = None if has_its_own_attention(kind.__module__) else backend
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, attn_implementation=attention, **options
    )
    check_report(folder, report)
    replace_layers(folder, model, stand_ins, dtype)
    if model.can_generate() and (generation := folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(generation))
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return model.to(device)


def architecture(folder: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{folder / 'config.json'}: model_type is {model_type!r}, which transformers {transformers.__version__} "
            "does not have. A checkpoint's own code is never run"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(settings))
    for name in settings.get("architectures") or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind, config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{folder / 'config.json'}: architectures names no model that transformers has")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def read_layers(folder: Path, scheme: Scheme, tensors: Tensors, device: torch.device) -> list[Layer]:
    mark = f".{scheme.required[0]}"
    names = [name.removesuffix(mark) for name in tensors if name.endswith(mark)]
    if not names and scheme is SAVED:
        raise ValueError(
            f"{folder} has no quantization_config in config.json, and no quantize_config.json or quant_config.json. "
            "Load a checkpoint that is not quantized with transformers, then call tk.quantize_model"
        )
    if not names:
        raise ValueError(f"{folder} has no tensor named *{mark}, though its config says that it is quantized")
    if expert := next((name for name in names if re.search(r"\.experts\.\d+\.", name)), None):
        raise ValueError(f"{folder}: {expert} is a quantized expert, which is not supported: transformers fuses them")

    layers = []
    for name in names:
        try:
            if lacking := [part for part in scheme.required if f"{name}.{part}" not in tensors]:
                raise ValueError(f"{lacking[0]} is missing")
            parts = [part for part in (*scheme.required, *scheme.optional, "bias") if f"{name}.{part}" in tensors]
            held = {part: tensors[f"{name}.{part}"].to(device) for part in parts if part != "bias"}
            layers.append(Layer(name, scheme.read(name, held), tensors.get(f"{name}.bias")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{folder}: {name}.{error}") from None
    return layers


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
    for name, module in list(model.named_modules(remove_duplicate=False)):
        weight: Any = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or (layer := stand_ins.get(weight.data_ptr())) is None:
            continue
        if not is_linear(module):
            raise ValueError(f"{folder}: {name} is a quantized {type(module).__name__}; only linear layers can be")
        bias: Any = module.bias
        if bias is None and layer.bias is not None and layer.bias.any():  # AutoGPTQ saves zeros for no bias
            bias = nn.Parameter(layer.bias.to(dtype))
        replacement = QuantLinear._sharing(QuantizedWeight(layer.weight._packed, dtype), bias)
        model.set_submodule(name, replacement.eval())
        left.pop(weight.data_ptr(), None)
    if lost := next(iter(left.values()), None):
        raise ValueError(f"{folder}: {lost.name} is quantized, but is no linear layer that the model uses as it is")
