"""Builds a model's kernels before its first call.

A kernel serves all sizes, so a few tiny calls show which ones a model needs. They are made with every launch left out.
"""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tir_kernels import runtime
from tir_kernels.integrations.transformers import NAME
from tir_kernels.kinds.fp8_linear import FEWEST_ROWS
from tir_kernels.quantization import QuantLinear
from tir_kernels.quantization.experts import is_experts

TOKENS = 8  # in a made-up sequence


class Call(NamedTuple):
    module: nn.Module
    inputs: Mapping[str, Any]
    positional: tuple[Tensor, ...] = ()


def warm_up(model: nn.Module, examples: Iterable[Mapping[str, Any]] = (), *, training: bool | None = None) -> None:
    """Builds, side by side, every kernel that the model can ask for. Weights, gradients and seeds stay as they are.

    examples: keyword arguments of further calls of the model, for inputs other than text and plain images.
    training: whether to build the backward pass too. By default, if the model is in training mode.

    Call it under the autocast that the model will run under, and while no other thread uses tir_kernels.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    examples = list(examples)
    if not all(isinstance(inputs, Mapping) for inputs in examples):
        raise TypeError("examples must be a list of dicts, each the keyword arguments of one call of the model")
    if training is None:
        training = any(module.training for module in model.modules())
    training = training and any(parameter.requires_grad for parameter in model.parameters())
    devices = {x.device for x in (*model.parameters(), *model.buffers()) if not x.is_meta}
    targets = {device.type: runtime.target_of(device) for device in devices}
    dry_runs = {device_type: runtime.DryRun(target.card, target.arch) for device_type, target in targets.items()}

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device for device in devices if device.type == "cuda"]))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # a CUDA graph would record the missing launches
        for device_type, dry_run in dry_runs.items():
            stack.enter_context(runtime.using(dry_run, device_type))
        for backward in (False, True) if training else (False,):
            with in_mode(model, training=backward):
                for inputs in examples:
                    rehearse(Call(model, inputs), backward)
                for call in made_up_calls(model):
                    try:
                        rehearse(call, backward)
                    except Exception as error:  # a model may want inputs that its signature does not tell of
                        name = type(call.module).__name__
                        message = f"warm_up could not call {name}, so give it `examples` of its inputs: {error!r}"
                        warnings.warn(message, stacklevel=2)
    for device in devices:
        runtime.build_ahead((spec for spec, _ in dry_runs[device.type].calls), device)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """With launches left out every activation is garbage, so no layer may keep statistics of them."""
    with ExitStack() as undo, torch.inference_mode(False), torch.set_grad_enabled(training):
        for module in model.modules():
            flags = {"training": training and not getattr(module, "track_running_stats", False)}
            if vars(module).get("gradient_checkpointing"):  # the reentrant kind refuses `torch.autograd.grad`
                flags["gradient_checkpointing"] = False
            for name, value in flags.items():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)
        yield


def rehearse(call: Call, backward: bool) -> None:
    """Unlike `Tensor.backward`, `torch.autograd.grad` leaves `.grad` alone, and runs no optimizer that hooks on it."""

    def differentiable(values: Iterable[Any]) -> list[Tensor]:
        return [x for x in values if isinstance(x, Tensor) and x.requires_grad]

    outputs = differentiable(tree_leaves(call.module(*call.positional, **call.inputs)))
    if backward and outputs:
        leaves = differentiable([*call.module.parameters(), *call.positional, *call.inputs.values()])
        torch.autograd.grad(outputs, leaves, [torch.zeros_like(x) for x in outputs], allow_unused=True)


def made_up_calls(model: nn.Module) -> Iterator[Call]:
    """For the outermost transformers models that take text and images, each quantized layer, and all experts."""
    models: list[Any] = [module for module in model.modules() if hasattr(type(module), "main_input_name")]
    if reader := next((x for x in models if x.main_input_name == "input_ids"), None):
        yield from (Call(reader, inputs) for inputs in texts(reader))
    if viewer := next(filter(takes_plain_images, models), None):
        size = viewer.config.image_size
        sides = (size, size) if isinstance(size, int) else size
        pixels = torch.zeros(1, viewer.config.num_channels, *sides, dtype=viewer.dtype, device=viewer.device)
        yield Call(viewer, {"pixel_values": pixels})
    layer: Any
    for layer in model.modules():  # a router may send no token to an expert
        if isinstance(layer, QuantLinear) and (weight := layer.weight).device.type != "meta":
            tokens = FEWEST_ROWS if layer.fp8_activations else TOKENS  # fewer would take the 16-bit kernels
            rows = torch.zeros(tokens, layer.in_features, dtype=weight.dtype, device=weight.device)
            yield Call(layer, {"input": rows.requires_grad_()})
        elif is_experts(layer) and layer.config._experts_implementation == NAME:
            # By position, as models call them: a family's names for these need not be those of the experts interface.
            yield from (Call(layer, {}, inputs) for inputs in routings(layer))


def routings(experts: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """One token, whose choices are not sorted, and enough that they are. Routers give their weights in either dtype."""
    down = experts.down_proj
    if down.device.type == "meta":
        return
    width = down.shape[1 + experts.is_transposed]
    for tokens, dtype in product((1, 1 + len(down)), {down.dtype, torch.float32}):
        x = torch.zeros(tokens, width, dtype=down.dtype, device=down.device, requires_grad=True)
        ids = torch.zeros(tokens, 1, dtype=torch.long, device=down.device)
        yield x, ids, torch.ones_like(ids, dtype=dtype, requires_grad=True)


def takes_plain_images(model: Any) -> bool:
    has_sizes = getattr(model.config, "image_size", None) and getattr(model.config, "num_channels", None)
    return model.main_input_name == "pixel_values" and bool(has_sizes)


def texts(model: Any) -> Iterator[dict[str, Tensor | bool]]:
    """Prompts and single tokens, with and without padding; then sequences packed end to end.

    A single token with padding has the mask of a decoding step, whether the cache is dynamic or static.
    """
    for length in (TOKENS, 1) if model.can_generate() else (TOKENS,):
        for padded in (False, True):
            tokens = torch.ones(2, length, dtype=torch.long, device=model.device)
            mask = torch.ones_like(tokens)
            mask[0, 0] = not padded
            inputs: dict[str, Tensor | bool] = {"input_ids": tokens, "attention_mask": mask}
            if getattr(model.config, "is_encoder_decoder", False):
                inputs |= {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
            yield inputs
    parameters = inspect.signature(model.forward).parameters
    if "position_ids" in parameters and "use_cache" in parameters and "decoder_input_ids" not in parameters:
        positions = torch.arange(TOKENS, device=model.device).repeat(1, 2)
        yield {"input_ids": torch.ones_like(positions), "position_ids": positions, "use_cache": False}
