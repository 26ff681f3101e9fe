"""Which modules are linear layers that a `QuantLinear` can stand for with nothing lost."""

import copy
import inspect
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tir_kernels.quantization.module import QuantLinear

aten = torch.ops.aten
_LINEAR_OPERATORS = (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.add, aten.t, aten.transpose, aten.permute)
_RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.detach, aten.alias, aten.numpy_T)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    """A linear layer that is not yet quantized."""
    return (isinstance(module, nn.Linear) and not isinstance(module, QuantLinear)) or is_conv1d(module)


def matrix_of(layer: nn.Module, weight: Any) -> Any:
    """The layer's `weight` as [N, K]."""
    return weight.T if is_conv1d(layer) else weight


def is_customized(layer: nn.Module) -> bool:
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    if type(layer._parameters.get("weight")) is not nn.Parameter or "forward" in vars(layer) or any(hooks):
        return True
    return not (type(layer) is nn.Linear or is_conv1d(layer) or only_multiplies(layer))


class OnlyProducts(TorchDispatchMode):
    """Stops at the first operator that a plain linear layer has no use for."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in (*_LINEAR_OPERATORS, *_RESHAPES):
            raise NotImplementedError(func)
        return func(*args, **(kwargs or {}))


def only_multiplies(layer: Any) -> bool:
    """Whether a subclass of nn.Linear is just another spelling of it, as Falcon's is.

    It must have nothing that nn.Linear lacks. Its `forward` is then tried on a tiny weight, and must give the product
    with no other operator: a clamp or a cast might not show in these few numbers.
    """
    extras = {name for name in dir(layer) if not name.startswith("_")} - set(dir(nn.Linear(1, 1, device="meta")))
    has_state = len([*layer.parameters(), *layer.buffers()]) > 1 + (layer.bias is not None)
    if extras or has_state or layer._modules or len(inspect.signature(layer.forward).parameters) != 1:
        return False

    # Small integers, whose products and sums are exact in 16 bits.
    weight, bias, input = (
        torch.tensor(values, dtype=torch.bfloat16, device="cpu")
        for values in ([[1, -2, 3], [5, 7, -4]], [9, -6], [[[2, 3, -1], [-5, 1, 4]]])
    )
    probe = copy.copy(layer)
    probe._parameters = {"weight": weight, "bias": None if layer.bias is None else bias}
    expected = nn.functional.linear(input, probe.weight, probe.bias)
    try:
        with OnlyProducts():
            outputs = [probe.train(training).forward(input) for training in (False, True)]
        return all(torch.equal(output, expected) for output in outputs)
    except Exception:  # another operator, or a use of the layer's real sizes
        return False
