"""Which of a model's linear layers to quantize, and why each of the others is left."""

import warnings
from collections.abc import Iterable, Iterator
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from tir_kernels.ops.checks import HALVES
from tir_kernels.quantization.experts import float_projections, is_ordinary
from tir_kernels.quantization.linears import is_customized, is_linear, matrix_of

HEAD = "lm_head"  # in `skip` this stands for the output heads too, whatever their names
# These hand their children's weights to fused operators, and never call the children.
_FUSED_PARENTS = tuple(
    getattr(nn, name) for name in ("MultiheadAttention", "LinearCrossEntropyLoss") if hasattr(nn, name)
)


class Left(Enum):
    """Why a linear layer is not quantized, in the words of the report."""

    HEAD = "output heads"
    SKIPPED = "layers in skip"
    ADAPTER = "adapters"
    ROUTER = "routers"
    FLOAT32 = "layers kept in float32"
    FUSED = "layers that their parent fuses"
    CUSTOMIZED = "customized layers"
    TIED = "tied layers"


def read_skip(skip: Iterable[str]) -> list[str]:
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"skip is {skip!r}; it must hold names of modules")
    return names


def matches(entry: str, name: str) -> bool:
    """Whether the entry, which may be a glob, is one or more whole parts of the dotted name."""
    return f".{entry}." in f".{name}." or any(
        fnmatchcase(f".{name}.", pattern) for pattern in (f"*.{entry}.*", f"*.{entry.removeprefix('*.')}.*")
    )


def choose_layers(model: nn.Module, skip: list[str]) -> tuple[dict[Any, list[str]], dict[Any, Left]]:
    """The layers to quantize, each with all its names, and the layers to leave. One left under any name is left."""
    modules = dict(model.named_modules(remove_duplicate=False))
    heads = set(output_heads(model)) if HEAD in skip else set()
    adapters = set(adapter_modules(model))
    in_16_bits = sum(x.numel() * (1 if x.dtype in HALVES else -1) for x in model.parameters()) > 0

    def reason(name: str, layer: Any) -> Left | None:
        parent = name.rpartition(".")[0]
        if layer in adapters:
            return Left.ADAPTER
        if layer in heads:
            return Left.HEAD
        if any(matches(entry, name) for entry in skip):
            return Left.SKIPPED
        if isinstance(modules[parent], _FUSED_PARENTS):
            return Left.FUSED
        if skip and is_router(layer, modules[parent], modules[parent.rpartition(".")[0]]):
            return Left.ROUTER
        if is_customized(layer):
            return Left.CUSTOMIZED
        # transformers does this to layers whose results overflow float16, such as T5's last in each block.
        return Left.FLOAT32 if in_16_bits and layer.weight.dtype == torch.float32 else None

    layers: dict[Any, list[str]] = {}
    left: dict[Any, Left] = {}
    for name, module in modules.items():
        if is_linear(module):
            layers.setdefault(module, []).append(name)
            if (why := reason(name, module)) is not None:
                left[module] = why
    return {layer: names for layer, names in layers.items() if layer not in left}, left


def choose_experts(model: nn.Module, skip: list[str]) -> dict[str, tuple[Any, str]]:
    """The stacks of experts to quantize."""
    return {dotted: place for dotted, place in float_experts(model, skip).items() if is_ordinary(*place)}


def float_experts(model: nn.Module, skip: list[str]) -> dict[str, tuple[Any, str]]:
    """The stacks of experts that are not skipped, by their dotted names: each one's module, and its name there."""
    found = {}
    for path, module in model.named_modules():
        for name in float_projections(module):
            dotted = f"{path}.{name}".removeprefix(".")
            if not any(matches(entry, dotted) for entry in skip):
                found[dotted] = module, name
    return found


def warn_of_surprises(model: nn.Module, skip: list[str], left: dict[Any, Left]) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    names[:0] = float_experts(model, [])
    if unmatched := [entry for entry in skip if entry != HEAD and not any(matches(entry, name) for name in names)]:
        warnings.warn(
            f"skip holds {', '.join(map(repr, unmatched))}, which matches no module. An entry is whole parts of a "
            f"dotted name such as {names[-1]!r}, or a glob",
            stacklevel=4,
        )
    customized = [name for name, module in model.named_modules() if left.get(module) is Left.CUSTOMIZED]
    customized += [dotted for dotted, place in float_experts(model, skip).items() if not is_ordinary(*place)]
    if customized:
        warnings.warn(
            f"not quantized, as a subclass, a hook or a special weight would be lost: {', '.join(customized)}",
            stacklevel=4,
        )


def output_heads(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that make logits, where rounding costs the most accuracy."""
    declared = False
    module: Any
    for module in model.modules():
        if not hasattr(type(module), "get_output_embeddings"):
            continue
        # A transformers model names its head over the vocabulary. Its other heads are beside its base model.
        declared = True
        if isinstance(head := module.get_output_embeddings(), nn.Module):
            yield from head.modules()
        base = set(getattr(module, "base_model", module).modules())
        beside = [layer for layer in module.modules() if is_linear(layer) and layer not in base]
        yield from beside[-1:]
        labels = getattr(module.config, "num_labels", None)
        yield from (x for x in (*beside, *module.children()) if is_linear(x) and outputs_of(x) == labels)

    # In any other model, it is a last layer with one output for each row of an embedding.
    linears = [module for module in model.modules() if is_linear(module)]
    if linears and not declared:
        rows = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
        widths = {x.embedding_dim for x in model.modules() if isinstance(x, nn.Embedding)}
        if outputs_of(linears[-1]) in rows - widths:
            yield linears[-1]


def outputs_of(layer: nn.Module) -> int:
    return matrix_of(layer, layer.weight).shape[0]


def is_router(layer: nn.Module, parent: nn.Module, grandparent: nn.Module) -> bool:
    """Whether it has one output for each of the experts beside it. Rounding it would send tokens to other experts."""
    if type(layer).__name__.endswith("Router") or type(parent).__name__.endswith("Router"):
        return True
    siblings = [x for x in (*parent.children(), *grandparent.children()) if x is not layer and x is not parent]
    # Experts are a list of modules, or are stacked in 3-D weights. A convolution has a 3-D weight too.
    counts = {len(x) for x in siblings if isinstance(x, nn.ModuleList | nn.ModuleDict)}
    for holder in (parent, *siblings):
        if not isinstance(holder, nn.Conv1d | nn.ConvTranspose1d):
            counts |= {len(weight) for weight in holder.parameters(recurse=False) if weight.ndim == 3}
    return outputs_of(layer) in counts


def adapter_modules(model: nn.Module) -> Iterator[nn.Module]:
    """What PEFT added in order to train it."""
    for module in model.modules():
        if hasattr(type(module), "adapter_layer_names"):  # a wrapper of one layer, or of one of `modules_to_save`
            for name, child in module.named_children():
                if name != "base_layer":
                    yield from child.modules()
        if (encoder := module._modules.get("prompt_encoder")) is not None and "base_model" in module._modules:
            yield from encoder.modules()
