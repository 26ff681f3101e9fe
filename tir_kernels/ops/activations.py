"""Activations in training. Their gradient needs the value before them, which the fused kernels do not keep."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.ops import checks

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}
GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, before: torch.ops.aten.threshold_backward(grad, before, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "silu": torch.ops.aten.silu_backward,
}


def activated(product: Callable[[str | None], Tensor], activation: str | None, training: bool) -> Tensor:
    """Fused, unless a gradient will be wanted: a second product would cost more than keeping the first."""
    if activation is None:
        return product(None)
    checks.choice("activation", activation, (None, *FUNCTIONS))
    return FUNCTIONS[activation](product(None)) if training else product(activation)
