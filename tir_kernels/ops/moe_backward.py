"""The gradients of a layer of experts. Importing this gives them to its operators.

Neither the input nor the output's gradient is ever copied into sorted order: the products gather them as they load.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.fitting import cover
from tir_kernels.ops import moe, stacks
from tir_kernels.ops.gemm import compute as dense_product
from tir_kernels.ops.library import Operator
from tir_kernels.ops.moe import Layer
from tir_kernels.ops.stacks import STACK_FIELDS, BoundGate, Sorted, Stack
from tir_kernels.ops.tensors import in_vectors
from tir_kernels.ops.tracer import differentiate
from tir_kernels.specs.experts import GateBackward

# Where the arguments that can have a gradient are among those of the forward operators.
DIFFERENTIABLE = {"x": 0, "weights": 2, "gate_up_bias": 3, "down_bias": 4, "gate_up": 5, "down": 5 + STACK_FIELDS}


def through_the_gate(layer: Layer, before: Tensor, grad: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `before`, the gate's result times each row's weight, and the gradient of that weight."""
    gate, (rows, width) = layer.gate.spec, grad.shape
    grad_before, weighted = torch.empty_like(before), torch.empty_like(grad)
    if not grad.numel():
        return grad_before, weighted, torch.zeros_like(weights)
    spec = GateBackward(gate.dtype, gate.pairing, gate.activation, gate.formula and differentiate(gate.formula, (0, 1)))
    launcher = runtime.select(spec, (), grad.device)
    parts = weights.new_empty(cover(width, launcher.config.cols), rows)
    launcher(
        Before=in_vectors(stacks.in_pairs(gate, before)),
        Grad=in_vectors(grad),
        Weights=weights,
        GradBefore=stacks.in_pairs(gate, grad_before),
        Weighted=weighted,
        Parts=parts,
        **BoundGate(spec, layer.numbers).arguments(),
    )
    return grad_before, weighted, parts.sum(0)


def weight_gradient(stack: Stack, outputs: Tensor, inputs: Tensor, groups: Sorted, gathers_inputs: bool) -> Tensor:
    if stacks.is_stored_transposed(stack.values):
        return stacks.outer(inputs, outputs, groups, "A" if gathers_inputs else "B").mT
    return stacks.outer(outputs, inputs, groups, "B" if gathers_inputs else "A")


def allocate(
    grad: Tensor, before: Any, offsets: Any, tokens: Any, rows: Any, wanted: str, *arguments: Any
) -> tuple[Tensor, ...]:
    def like(name: str, x: Tensor) -> Tensor:
        if name not in wanted.split():
            return grad.new_empty(0)
        return x.new_empty(x.mT.shape).mT if x.ndim == 3 and stacks.is_stored_transposed(x) else x.new_empty(x.shape)

    return tuple(like(name, arguments[place]) for name, place in DIFFERENTIABLE.items())


def compute(
    grad: Tensor, before: Tensor, offsets: Tensor, tokens: Tensor, rows: Tensor, wanted: str, *arguments: Any
) -> tuple[Tensor, ...]:
    """The gradients that `wanted` names, in the order of DIFFERENTIABLE. The others are empty."""
    runtime.unplanned()  # a plan would hold all temporaries at once
    layer, groups, wants, found = Layer.of(arguments), Sorted(offsets, tokens), wanted.split(), {}
    if not (layer.experts and layer.ids.numel()):
        return tuple(x.zero_() for x in allocate(grad, before, offsets, tokens, rows, wanted, *arguments))
    grad_in_vectors = in_vectors(grad)
    chosen = (layer.ids >= 0) & (layer.ids < layer.experts)
    order = rows.long().clamp_(0, len(rows) - 1)  # `warm_up` leaves launches out, and with them the sort
    weights = torch.where(chosen, layer.weights.float(), 0).flatten()
    weights = torch.empty_like(weights).index_copy_(0, order, weights)

    grad_hidden = stacks.multiply_transposed(grad_in_vectors, layer.down, groups, layer.rows_of(layer.down.in_features))
    grad_before, weighted, grad_weights = through_the_gate(layer, before, grad_hidden, weights)
    del grad_hidden
    if "weights" in wants:
        grad_weights = grad_weights.index_select(0, order).view(layer.ids.shape)
        if layer.down_bias is not None:
            by_expert = dense_product(grad, layer.down_bias, None, 1.0, 0.0, None, grad.dtype)
            grad_weights += by_expert.gather(1, layer.ids.long().clamp(0, layer.experts - 1))
        found["weights"] = torch.where(chosen, grad_weights, 0).to(layer.weights.dtype).contiguous()
    # The sum over a token's rows comes first, so that those rows are gone when the weights' gradients are made.
    if "x" in wants:
        grad_rows = stacks.multiply_transposed(
            grad_before, layer.gate_up, groups.in_place(), layer.rows_of(grad.shape[1])
        )
        found["x"] = moe.combine(layer, grad_rows, rows, weighted=False)
        del grad_rows
    if "gate_up" in wants:
        found["gate_up"] = weight_gradient(layer.gate_up, grad_before, layer.x, groups, gathers_inputs=True)
    if "gate_up_bias" in wants:
        found["gate_up_bias"] = stacks.outer(grad.new_ones(len(rows), 1), grad_before, groups)[:, 0]
    del grad_before
    if "down" in wants:
        found["down"] = weight_gradient(layer.down, grad, weighted, groups, gathers_inputs=False)
    if "down_bias" in wants:
        found["down_bias"] = stacks.outer(weights.to(grad.dtype)[:, None], grad, groups, "B")[:, 0]
    return tuple(found[name] if name in found else grad.new_empty(0) for name in DIFFERENTIABLE)


def flops(grad: Tensor, before: Any, offsets: Any, tokens: Any, rows: Any, wanted: str, *arguments: Any) -> int:
    layer, wants = Layer.of(arguments), wanted.split()
    first, second = layer.product_flops(layer.gate_up), layer.product_flops(layer.down)
    return first * (("x" in wants) + ("gate_up" in wants)) + second * (1 + ("down" in wants))


def save(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    kept = outputs[1:] if isinstance(outputs, tuple) else ()
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs), *kept)
    ctx.options = [None if isinstance(x, Tensor) else x for x in inputs]


def backward(ctx: Any, grad: Tensor, *unused: Any) -> list[Tensor | None]:
    """A call that could not tell that it would be differentiated, as under `vmap`, has kept nothing and runs again."""
    saved, count = ctx.saved_tensors, len(ctx.options)
    arguments = [option if x is None else x for x, option in zip(saved[:count], ctx.options, strict=True)]
    kept = saved[count:] or moe.training(*arguments)[1:]
    wanted = " ".join(name for name, place in DIFFERENTIABLE.items() if ctx.needs_input_grad[place])
    found = dict(zip(DIFFERENTIABLE.values(), gradients(grad, *kept, wanted, *arguments), strict=True))
    return [found[place] if place in found and ctx.needs_input_grad[place] else None for place in range(count)]


gradients = Operator(
    "moe_backward(Tensor grad, Tensor before, Tensor offsets, Tensor tokens, Tensor rows, str wanted, "
    f"{moe.ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    compute,
    allocate,
)
gradients.count_flops(flops)
moe.inference.differentiate(save, backward)
moe.training.differentiate(save, backward)
