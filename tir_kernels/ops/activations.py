"""Activations in training. Their gradient needs the value before them, which the fused kernels do not keep."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.shortcuts import step


def silu_gradient(grad: Tensor, before: Tensor) -> Tensor:
    """Written out, since `aten.silu_backward` cannot be differentiated again."""
    sigmoid = before.float().sigmoid()
    return (grad * sigmoid * (1 + before * (1 - sigmoid))).to(grad.dtype)


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
# Each multiplies a gradient or a tangent by the slope at the value before the activation.
GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, before: torch.ops.aten.threshold_backward(grad, before, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda grad, before: torch.ops.aten.gelu_backward(grad, before, approximate="tanh"),
    "silu": silu_gradient,
}


def activated(product: Callable[[str | None], Tensor], activation: str | None, training: bool) -> Tensor:
    """Fused, unless a gradient will be wanted: a second product would cost more than keeping the first."""
    if activation is None:
        return product(None)
    checks.choice("activation", activation, (None, *FUNCTIONS))
    return step(FUNCTIONS[activation], product(None)) if training else product(activation)
