"""`experts_implementation="tir_kernels"`. Importing this registers it.

A gated layer is one call of `moe`. What that cannot express takes two grouped products, with the module's own code
around them: experts with no gate, a norm after each expert, a gate that cannot be traced, and adapters on codes.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe as interface

from tir_kernels.integrations.transformers import NAME
from tir_kernels.ops.moe import gate_arguments, route
from tir_kernels.ops.tensors import autocast_dtype
from tir_kernels.quantization.experts import PREFIX, AdaptedWeight, ExpertsWeight, QuantStack, stack_of
from tir_kernels.quantization.grouped import grouped_matmul, moe
from tir_kernels.quantization.weight import QuantizedWeight, product_dtype

ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    nn.ReLU: "relu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
# What transformers' decorator may say of a module. Any other flag could change the result, so it is refused.
FLAGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm"}
DEFAULT_FLAGS = {
    name: default
    for name, default in (interface.use_experts_implementation.__kwdefaults__ or {}).items()
    if isinstance(default, bool) and name not in FLAGS
}

_traceable: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Projection:
    """One of the module's two products."""

    def __init__(self, module: Any, name: str) -> None:
        self.bias = getattr(module, f"{name}_bias") if module.has_bias else None
        self.weight: Tensor | QuantizedWeight
        self.adapter: AdaptedWeight | None = None
        holder = module._modules.get(PREFIX + name)
        if holder is not None and torch.compiler.is_compiling() and name in module._parameters:
            self.weight = holder()  # the compiler cannot trace the parameter that stands for it
        elif isinstance(weight := getattr(module, name), ExpertsWeight):
            self.weight, self.adapter = weight._holder(), weight if isinstance(weight, AdaptedWeight) else None
        else:
            self.weight = stack_of(module, weight)

    def cast(self, dtype: torch.dtype) -> None:
        self.weight = self.weight.to(dtype) if isinstance(self.weight, Tensor) else self.weight
        self.bias = None if self.bias is None else self.bias.to(dtype)

    def __call__(self, rows: Tensor, offsets: Tensor, experts: Tensor) -> Tensor:
        out = grouped_matmul(rows, self.weight.mT if isinstance(self.weight, Tensor) else self.weight, offsets)
        if self.adapter is not None:
            first, second = (factor.to(rows.dtype) for factor in self.adapter.factors)
            out = out.add(
                grouped_matmul(grouped_matmul(rows, first, offsets), second, offsets), alpha=self.adapter.alpha
            )
        return out if self.bias is None else out + self.bias.to(out.dtype).index_select(0, experts)


class Pair:
    """Stands for the first product's result while a module's `_apply_gate` is traced, which starts by parting it."""

    def __init__(self, gate: Any, up: Any, interleaved: bool) -> None:
        self.parts, self.interleaved = (gate, up), interleaved

    def chunk(self, chunks: int, dim: int) -> tuple[Any, Any]:
        if self.interleaved or (chunks, dim) != (2, -1):
            raise ValueError("the gate does not part its columns as the module's flags say")
        return self.parts

    def __getitem__(self, index: Any) -> Any:
        rows, columns = index
        if not self.interleaved or rows is not Ellipsis or (columns.stop, columns.step) != (None, 2):
            raise ValueError("the gate does not part its columns as the module's flags say")
        return self.parts[columns.start or 0]


def own_gate(module: Any, gate: Any, up: Any) -> Any:
    return module._apply_gate(Pair(gate, up, not module.is_concatenated))


def is_traceable(module: Any) -> bool:
    if module not in _traceable:
        try:
            gate_arguments(partial(own_gate, module))
            _traceable[module] = True
        except Exception:  # whatever the module's code made of a stand-in, it will be given real tensors instead
            _traceable[module] = False
    return _traceable[module]


is_traceable._dynamo_marked_constant = True  # type: ignore[attr-defined]  # torch.compile runs it, and does not trace it


def activation_of(module: Any) -> Any:
    """As `moe` takes it, or None if it cannot."""
    is_usual = type(module)._apply_gate is interface._default_apply_gate and "_apply_gate" not in module.__dict__
    if is_usual and module.is_concatenated and type(module.act_fn) in ACTIVATIONS:
        return ACTIVATIONS[type(module.act_fn)]
    return partial(own_gate, module) if is_traceable(module) else None


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    for flag, default in DEFAULT_FLAGS.items():
        if getattr(module, flag, default) != default:
            raise NotImplementedError(f"{type(module).__name__} sets {flag}, which {NAME}' experts do not know")
    first, second = (
        Projection(module, "gate_up_proj" if module.has_gate else "up_proj"),
        Projection(module, "down_proj"),
    )
    x, weights = hidden_states, top_k_weights
    quantized = [each.weight for each in (first, second) if isinstance(each.weight, QuantizedWeight)]
    if quantized and x.dtype is torch.float32 and not autocast_dtype(x):  # as for a quantized linear layer
        x = x.to(product_dtype(quantized[0].dtype, quantized[0]._packed.scales.dtype))
        first.cast(x.dtype)
        second.cast(x.dtype)
    weights = weights if weights.dtype == x.dtype else weights.float()

    is_plain = module.has_gate and not getattr(module, "has_post_expert_norm", False)
    activation = activation_of(module) if is_plain and first.adapter is None and second.adapter is None else None
    if activation is None:
        return in_steps(module, x, top_k_index, weights, first, second).to(hidden_states.dtype)
    options: dict[str, Any] = {
        "gate_up_bias": first.bias,
        "down_bias": second.bias,
        "interleaved": not module.is_concatenated,
    }
    out = moe(x, first.weight, second.weight, top_k_index, weights, activation=activation, **options)
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def in_steps(module: Any, x: Tensor, ids: Tensor, weights: Tensor, first: Projection, second: Projection) -> Tensor:
    """Rows only ever move by a permutation, whose gradient adds nothing up. So this too repeats bit for bit."""
    count, choices = second.weight.shape[0], ids.numel()
    offsets, _, rows = route(ids, count)
    rows = rows.long().clamp(0, choices - 1)  # `warm_up` leaves launches out, and with them the sort
    order = torch.zeros_like(rows).scatter(0, rows, torch.arange(choices, device=rows.device))
    experts = ids.flatten().long().clamp(0, count - 1).index_select(0, order)

    hidden = first(x.repeat_interleave(ids.shape[1], 0).index_select(0, order), offsets, experts)
    activated = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    y = second(activated.to(hidden.dtype), offsets, experts)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts)
    weights = torch.where((ids >= 0) & (ids < count), weights, 0)
    return (y.index_select(0, rows).view(*ids.shape, x.shape[1]) * weights[..., None]).sum(1)


def switch_quantized_experts(model: nn.Module) -> None:
    """Any other implementation would dequantize all experts at every call."""
    module: Any
    for module in model.modules():
        if any(isinstance(child, QuantStack) for child in module.children()):
            module.config._experts_implementation_internal = NAME
            module._tir_kernels_forward = experts_forward  # unpickling this imports this file, which registers it


interface.ExpertsInterface.register(NAME, experts_forward)
