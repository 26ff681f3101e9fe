"""Our quantizer, as transformers' `from_pretrained` and `save_pretrained` call it. Importing this registers it.

The model is built with its ordinary linear layers, on the meta device. transformers reads, renames and places the
checkpoint's tensors, and hands us each weight that is quantized or is to be. We hand back the packed codes as a
parameter of that layer, so that they are placed or offloaded as any weight is. When all is loaded, each such layer
becomes a `QuantLinear`. Stacks of experts take the same way, in a child module that is made for them.
"""

import re
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tir_kernels.integrations.transformers import NAME, config, saving
from tir_kernels.integrations.transformers.experts import switch_quantized_experts
from tir_kernels.integrations.transformers.guards import SAVED_CHOICE, name_us_in_configs, refuse_unread_layers
from tir_kernels.quantization import QuantizedWeight, QuantLinear, experts, quantize
from tir_kernels.quantization.checks import Options
from tir_kernels.quantization.holder import Holder
from tir_kernels.quantization.layout import Packed, is_distributed
from tir_kernels.quantization.linears import is_linear, matrix_of
from tir_kernels.quantization.report import report
from tir_kernels.quantization.selection import Left, choose_experts, choose_layers, warn_of_surprises
from tir_kernels.quantization.state import KEYS, read_state
from tir_kernels.quantization.values import scales_dtype
from tir_kernels.specs.formats import format_of

VERSION = 1  # of the entry in config.json


@register_quantization_config(NAME)
class QuantizationConfig(config.QuantizationConfig, QuantizationConfigMixin):
    """What `tk.QuantizationConfig(...)` gives."""

    quant_method = NAME

    def to_dict(self) -> dict[str, Any]:
        names = [name for name in config.FIELDS if name not in config.SAVED_IF_SET or getattr(self, name)]
        return {"quant_method": NAME, "format_version": VERSION} | {name: getattr(self, name) for name in names}

    def get(self, name: str, default: Any = None) -> Any:
        """`from_pretrained` reads a model config's entry as a dict, even where it is this object."""
        return self.to_dict().get(name, default)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if (version := settings.pop("format_version", VERSION)) != VERSION:
            raise ValueError(
                f"quantization_config has format_version {version!r}; this release of tir-kernels reads version "
                f"{VERSION}, and a later version needs a later release"
            )
        if unknown := sorted(set(settings) - set(config.FIELDS)):
            raise ValueError(f"quantization_config has {unknown[0]!r}, which this release of tir-kernels does not know")
        return super().from_dict(settings, return_unused_kwargs, **kwargs)


class Arrival(ConversionOps):
    """Passes one layer's tensors, a float weight or a saved state, from transformers' loader to the quantizer."""

    def __init__(self, hf_quantizer: "Quantizer") -> None:
        self.hf_quantizer = hf_quantizer

    def __deepcopy__(self, memo: Any) -> "Arrival":
        return self  # transformers copies its converters for each weight

    def convert(self, input_dict: dict[str, Any], full_layer_name: str, model: Any, **kwargs: Any) -> dict[str, Any]:
        tensors = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        missing = kwargs["missing_keys"]
        for patterns in (saving.PATTERNS, *saving.STACK_PATTERNS.values()):
            if state := {key: tensors[pattern] for key, pattern in patterns.items() if pattern in tensors}:
                return self.hf_quantizer.receive(model, full_layer_name, state, missing)
        placed: dict[str, Tensor] = {}
        for name, tensor in tensors.items():  # a fused weight may have been split into several
            wanted = name in self.hf_quantizer.chosen
            placed |= self.hf_quantizer.receive(model, name, tensor, missing) if wanted else {name: tensor}
        return placed


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: QuantizationConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.forget()

    def forget(self) -> None:
        """Empties what is known of the model being loaded."""
        self.chosen: set[str] = set()  # names of weights
        self.dtypes: dict[str, torch.dtype] = {}  # that each parameter is to have
        self.left: dict[Any, Left] = {}
        self.arrived: dict[Any, QuantizedWeight] = {}  # by layer; the words, which the layer holds, are on meta here
        self.arrived_stacks: dict[tuple[Any, str], QuantizedWeight] = {}  # the same, by module and name
        self.errors: list[str] = []
        self.conversions: list[Any] = []  # those of ours, which saving must not run backwards

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # A folder of release 0.1.0 does not say in its config that it is quantized.
        self.pre_quantized |= any(map(holds_saved_layers, kwargs.get("checkpoint_files") or ()))
        check_parallelism(model.config, self.pre_quantized)
        skip = self.quantization_config.entries_to_skip()
        layers, self.left = choose_layers(model, skip)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        kept = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(model.config.dtype)]
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.dtypes[name] = torch.float32 if any(re.search(x, name) for x in kept) else parameter.dtype
        for layer, names in layers.items():
            weight = f"{names[0]}.weight"
            if len(names) > 1 or weight in tied:  # transformers ties parameters, and only after loading them
                self.left[layer] = Left.TIED
            elif self.dtypes[weight] != layer.weight.dtype:
                self.left[layer] = Left.FLOAT32
            else:
                self.chosen.add(weight)
        self.chosen.update(choose_experts(model, skip).keys() - tied)
        if not self.pre_quantized:
            warn_of_surprises(model, skip, self.left)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return not self.pre_quantized and param_name in self.chosen

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map="auto"`."""
        if param_name not in self.chosen:
            return param.element_size()
        options = self.quantization_config
        scale = scales_dtype(format_of(options.format, options.bits), param.dtype)
        group_bytes = scale.itemsize + (0 if options.symmetric else 1)
        return options.bits / 8 + group_bytes / (options.group_size or max(param.shape))

    def get_quantize_ops(self) -> Arrival:
        return Arrival(self)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Renamings all run, in order. Then the first converter that matches takes the key."""
        collect = WeightConverter(list(saving.PATTERNS.values()), ".weight", [Arrival(self)])
        # Where a family's checkpoints have a bare "proj" for "proj.weight", its renaming made "proj.weight.codes".
        repairs = [WeightRenaming(rf"\.weight{pattern}", f".{key}") for key, pattern in saving.PATTERNS.items()]
        stacks = [
            WeightConverter(list(x.values()), f".{name}", [Arrival(self)]) for name, x in saving.STACK_PATTERNS.items()
        ]
        self.conversions = [*stacks, collect, *repairs]
        return [*stacks, collect, *weight_conversions, *repairs]

    def receive(
        self, model: Any, name: str, source: Tensor | dict[str, Tensor], missing: set[str]
    ) -> dict[str, Tensor]:
        """Packs the weight called `name`, and gives the parameter that transformers is to place instead."""
        path, _, leaf = name.rpartition(".")
        layer = model.get_submodule(path)
        try:
            weight = self.weight_from(layer, leaf, source)
        except (TypeError, ValueError) as error:
            # Raised from here, it would reach the caller as "some issues during automatic conversion".
            self.errors.append(f"{path}.{error}")
            return {}
        missing.discard(name)
        for target, origin in list(model.all_tied_weights_keys.items()):
            if name in (target, origin):  # a saved model has a state for each of its tied layers
                del model.all_tied_weights_keys[target]
        if layer in self.arrived:  # under another of its names
            return {}

        # The float weight stays as a meta tensor, which the model's own initialization may write to without effect.
        vars(layer)[leaf] = layer._parameters.pop(leaf).detach()
        placeholder = weight._packed.words.to("meta")
        rest = QuantizedWeight(weight._packed._replace(words=placeholder), getattr(layer, leaf).dtype)
        if is_linear(layer):
            self.arrived[layer] = rest
        else:
            self.arrived_stacks[layer, leaf], path = rest, f"{path}.{experts.PREFIX}{leaf}"
            model.set_submodule(path, layer := nn.Module())
        layer._words = nn.Parameter(placeholder, requires_grad=False)
        return {f"{path}._words": weight._packed.words}

    def weight_from(self, layer: Any, leaf: str, source: Tensor | dict[str, Tensor]) -> QuantizedWeight:
        is_stack = leaf in experts.float_projections(layer)
        if not (is_stack or is_linear(layer)):
            raise ValueError(f"weight is quantized, but the module is a {type(layer).__name__} and no linear layer")
        expected, as_quantized = getattr(layer, leaf), experts.stack_of if is_stack else matrix_of
        if isinstance(source, Tensor):
            expected = expected.to_local() if is_distributed(expected) else expected
            options = {name: getattr(self.quantization_config, name) for name in Options._fields}
            weight = quantize(as_quantized(layer, source), **options)
        elif lacking := [key for key in KEYS if key not in source]:
            raise ValueError(f"{lacking[0]} is missing")
        else:
            weight = QuantizedWeight._from_plain(read_state(source))
        if weight.shape != (shape := as_quantized(layer, expected).shape):
            raise ValueError(f"{leaf} has shape {list(weight.shape)}, but by config.json it must be {list(shape)}")
        return weight

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.errors:
            raise ValueError(f"cannot load {model.name_or_path or 'the checkpoint'}: {self.errors[0]}")
        for layer, weight in self.arrived.items():
            layer.fp8_activations = self.quantization_config.fp8_activations
            install(layer, weight)  # which turns them off again for a layer that a merge has left in integers
        for (module, name), weight in self.arrived_stacks.items():
            install_stack(module, name, weight)
        switch_quantized_experts(model)
        name_us_in_configs(model)
        for name, parameter in model.named_parameters():
            # Of a quantized checkpoint, transformers 5.17 casts no tensor that it renamed.
            if parameter.dtype != self.dtypes.get(name, parameter.dtype):
                parameter.data = parameter.data.to(self.dtypes[name])
        model._weight_conversions = [x for x in model._weight_conversions if x not in self.conversions]
        if not self.pre_quantized:
            report(model, self.left)
        mark_for_peft(model)
        self.forget()
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        return None if only_adapters else saving.state_to_save(model), {}

    def is_serializable(self, **kwargs: Any) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # as saving leaves it in the config
        for name, layer in list(model.named_modules(remove_duplicate=False)):
            if isinstance(layer, QuantLinear):
                model.set_submodule(name, dequantized(layer, dtype))
            for projection, view in experts.views(layer):
                experts.restore(layer, projection, view.dequantize(dtype))
            if hasattr(layer, "config"):
                vars(layer.config).pop(SAVED_CHOICE, None)
        del model.hqq_quantized
        return model


def holds_saved_layers(file: str) -> bool:
    if not file.endswith(".safetensors"):
        return False
    with safe_open(file, "pt") as tensors:
        return any(name.endswith(".format_version") for name in tensors.keys())  # noqa: SIM118, as it is no dict


def check_parallelism(model_config: Any, pre_quantized: bool) -> None:
    """transformers would cut a saved state, or let FSDP2 take hold of a weight, before we have seen it."""
    parallel = getattr(model_config, "distributed_config", None)
    if parallel is not None and (pre_quantized or (getattr(parallel, "fsdp_size", None) or 1) > 1):
        raise ValueError(
            "distributed_config works only for tensor parallelism, on a checkpoint that is not yet quantized. Load the "
            "model without it, then call PyTorch's fully_shard or parallelize_module"
        )


def dequantized(layer: QuantLinear, dtype: torch.dtype | None) -> nn.Module:
    with torch.device("meta"):
        sizes = layer.in_features, layer.out_features
        linear = Conv1D(*reversed(sizes)) if layer._was_conv1d else nn.Linear(*sizes)
    linear.weight = nn.Parameter(matrix_of(linear, layer.weight.dequantize(dtype)).contiguous())
    linear.bias = layer.bias
    return linear.train(layer.training)


def placed(layer: Any, weight: QuantizedWeight) -> Packed:
    """The weight with the words that transformers has placed in the layer, and all else where they are used."""
    hook: Any = getattr(layer, "_hf_hook", None)  # accelerate's, if the model is spread over devices
    words = layer._words.data
    device = hook.execution_device if words.is_meta else words.device
    if not words.is_meta:  # offloaded words stay a parameter, which the hook fetches for each call
        del layer._words
    return weight._packed.map(lambda tensor: words if tensor is weight._packed.words else tensor.to(device))


def install_stack(module: Any, name: str, weight: QuantizedWeight) -> None:
    """Under expert or tensor parallelism each rank was handed its own part, which is what `forward` wants."""
    hook: Any = getattr(module, "_hf_hook", None)
    if getattr(hook, "offload", False):  # it would fetch the stand-in for the codes too, so the biases come to stay
        hook.pre_forward(module)
        hook.offload = False
    is_shard, holder = is_distributed(getattr(module, name)), getattr(module, experts.PREFIX + name)
    experts.install(module, name, QuantizedWeight(placed(holder, weight), weight.dtype)).is_shard = is_shard
    if hasattr(holder, "_hf_hook"):
        holder._old_forward = experts.QuantStack.forward.__get__(holder)


def install(layer: Any, weight: QuantizedWeight) -> None:
    """Makes a `QuantLinear` of a layer whose words transformers has placed."""
    packed = placed(layer, weight)
    if is_distributed(layer.weight):  # under a `tp_plan`, each rank was handed its own part of the weight
        from tir_kernels.quantization.sharding import assemble

        packed = assemble(packed, layer.weight)
    QuantLinear._convert(layer, QuantizedWeight(packed, weight.dtype))
    if hasattr(layer, "_hf_hook"):
        layer._old_forward = QuantLinear.forward.__get__(layer)


def mark_for_peft(model: Any) -> None:
    """`prepare_model_for_kbit_training` turns on gradient checkpointing only for the quantizers that it knows.

    It has no way to register another. This flag is the one that it reads, and that has no other effect in PEFT,
    transformers or accelerate; `is_loaded_in_4bit` makes them import bitsandbytes.
    """
    model.hqq_quantized = True


def adopt(module: nn.Module, options: Any) -> None:
    """Makes a module that was quantized after loading run and save as one that was quantized while loading."""
    switch_quantized_experts(module)
    name_us_in_configs(module)
    give_quantizers(module, options)


def give_quantizers(module: nn.Module, options: Any) -> None:
    """To each outermost transformers model in `module`.

    It does not become `is_quantized`, for which transformers refuses `half()`, and training without an adapter.
    """
    model: Any = module
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            give_quantizers(child, options)
    elif any(isinstance(x, Holder) for x in model.modules()) and getattr(model, "hf_quantizer", None) is None:
        model.config.quantization_config = options
        model.quantization_method = NAME
        for part in model.modules():  # a few families then call a layer, where they would read its weight
            if isinstance(part, PreTrainedModel):
                part.config._is_quantized = True
        model.hf_quantizer = Quantizer(options)
        mark_for_peft(model)


refuse_unread_layers()
