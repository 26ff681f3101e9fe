"""Saying what quantizing did to a model's size."""

import logging
import warnings
from collections import Counter
from typing import Any

from torch import nn

from tir_kernels.quantization.holder import Holder
from tir_kernels.quantization.selection import Left

logger = logging.getLogger("tir_kernels")

EMBEDDINGS = "embeddings"
# Shares of the float model's bytes. Embeddings and heads are always left, so it takes more of them to be worth a word.
MUCH, MUCH_WITH_EMBEDDINGS = 1 / 4, 1 / 2


def in_units(size: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def kind_of(module: nn.Module, weight: nn.Parameter, left: dict[Any, Left]) -> str:
    if module in left:
        return left[module].value
    if isinstance(module, nn.Embedding):
        return EMBEDDINGS
    if isinstance(module, nn.modules.conv._ConvNd):
        return "convolutions"
    return "experts and other 3-D weights" if weight.ndim == 3 else "other weights"


def report(model: nn.Module, left: dict[Any, Left]) -> None:
    """Logs the bytes of the model's weights before and after, and warns if much of it is not quantized."""
    layers = {id(layer._words): layer._quantized() for layer in model.modules() if isinstance(layer, Holder)}.values()
    floats: Counter[str] = Counter()
    seen = set()  # a tied weight counts once
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point() and weight not in seen:
                seen.add(weight)
                floats[kind_of(module, weight, left)] += weight.numel() * weight.itemsize

    kept = floats.total()
    before = kept + sum(layer.shape.numel() * layer.dtype.itemsize for layer in layers)
    after = kept + sum(x.numel() * x.itemsize for layer in layers for x in layer._packed.tensors().values())
    summary = f"quantized {len(layers)} layers: the weights took {in_units(before)}, and now take {in_units(after)}"
    logger.info("%s (%d bytes, then %d)", summary, before, after)

    unusual = kept - floats[EMBEDDINGS] - floats[Left.HEAD.value]
    if unusual > MUCH * before or kept > MUCH_WITH_EMBEDDINGS * before:
        largest = ", ".join(f"{in_units(size)} of {kind}" for kind, size in floats.most_common(3))
        warnings.warn(
            f"{summary}. {kept / before:.0%} of the model is left in 16 bits or more: {largest}", stacklevel=4
        )
