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

# The arguments that get their gradient from each half of the layer, and where they are among the operators'.
FIRST = {"x": 0, "gate_up_bias": 3, "gate_up": 5}
SECOND = {"weights": 2, "down_bias": 4, "down": 5 + STACK_FIELDS}


def through_the_gate(layer: Layer, before: Tensor, grad: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `before`, the gate's result times each row's weight, and the gradient of that weight."""
    gate, (rows, width) = layer.gate.spec, grad.shape
    grad_before, weighted = before.new_empty(before.shape), torch.empty_like(grad)
    if not grad.numel():
        return grad_before, weighted, torch.zeros_like(weights)
    formula = gate.formula and differentiate(gate.formula, (0, 1))
    spec = GateBackward(gate.dtype, gate.pairing, gate.activation, formula=formula)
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


def allocate(places: dict[str, int], arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The last argument names the gradients that are wanted. The others are empty."""

    def like(name: str, x: Tensor) -> Tensor:
        if name not in arguments[-1].split():
            return arguments[0].new_empty(0)
        return x.new_empty(x.mT.shape).mT if x.ndim == 3 and stacks.is_stored_transposed(x) else x.new_empty(x.shape)

    return tuple(like(name, arguments[place]) for name, place in places.items())


def allocate_second(*arguments: Any) -> tuple[Tensor, ...]:
    before = arguments[-6]
    return *allocate(SECOND, arguments), before.new_empty(before.shape)


def compute_second(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of SECOND, and then that of the values before the gate."""
    runtime.unplanned()  # a plan would hold all temporaries at once
    layer, (before, offsets, tokens, rows, grad, wanted) = Layer.of(arguments), arguments[-6:]
    groups, wants, found = Sorted(offsets, tokens), wanted.split(), {}
    if not (layer.experts and layer.ids.numel()):
        return tuple(x.zero_() for x in allocate_second(*arguments))
    chosen = (layer.ids >= 0) & (layer.ids < layer.experts)
    order = rows.long().clamp_(0, len(rows) - 1)  # `warm_up` leaves launches out, and with them the sort
    weights = torch.where(chosen, layer.weights.float(), 0).flatten()
    weights = torch.empty_like(weights).index_copy_(0, order, weights)

    grad_hidden = stacks.multiply_transposed(grad, layer.down, groups, layer.rows_of(layer.down.in_features))
    grad_before, weighted, grad_weights = through_the_gate(layer, before, grad_hidden, weights)
    del grad_hidden
    if "weights" in wants:
        grad_weights = grad_weights.index_select(0, order).view(layer.ids.shape)
        if layer.down_bias is not None:
            by_expert = dense_product(grad, layer.down_bias, None, 1.0, 0.0, None, grad.dtype)
            grad_weights += by_expert.gather(1, layer.ids.long().clamp(0, layer.experts - 1))
        found["weights"] = torch.where(chosen, grad_weights, 0).to(layer.weights.dtype).contiguous()
    if "down" in wants:
        found["down"] = weight_gradient(layer.down, grad, weighted, groups, gathers_inputs=False)
    if "down_bias" in wants:
        found["down_bias"] = stacks.outer(weights.to(grad.dtype)[:, None], grad, groups, "B")[:, 0]
    return *(found[name] if name in found else grad.new_empty(0) for name in SECOND), grad_before


def compute_first(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of FIRST. The input's comes first, so that its rows are gone when the weights' is made."""
    runtime.unplanned()
    layer, (offsets, tokens, rows, grad, wanted) = Layer.of(arguments), arguments[-5:]
    groups, wants, found = Sorted(offsets, tokens), wanted.split(), {}
    if "x" in wants:
        grad_rows = stacks.multiply_transposed(grad, layer.gate_up, groups.in_place(), layer.rows_of(layer.x.shape[1]))
        found["x"] = moe.combine(layer, grad_rows, rows, weighted=False)
        del grad_rows
    if "gate_up" in wants:
        found["gate_up"] = weight_gradient(layer.gate_up, grad, layer.x, groups, gathers_inputs=True)
    if "gate_up_bias" in wants:
        found["gate_up_bias"] = stacks.outer(grad.new_ones(len(rows), 1), grad, groups)[:, 0]
    return tuple(found[name] if name in found else grad.new_empty(0) for name in FIRST)


def save(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
    """The first half keeps its sort too, as if that were three more inputs."""
    kept = [*inputs, *(outputs[1:] if isinstance(outputs, tuple) else ())]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept))
    ctx.options = [None if isinstance(x, Tensor) else x for x in kept]


def saved(ctx: Any) -> list[Any]:
    return [option if x is None else x for x, option in zip(ctx.saved_tensors, ctx.options, strict=True)]


def gradients(
    ctx: Any, operator: Operator, places: dict[str, int], *arguments: Any
) -> tuple[dict[int, Tensor], list[Tensor]]:
    """Those that autograd wants, by their places; and whatever else the operator gives."""
    wanted = [name for name, place in places.items() if ctx.needs_input_grad[place]]
    results = operator(*arguments, " ".join(wanted))
    found = {places[name]: x for name, x in zip(places, results, strict=False) if name in wanted}
    return found, list(results[len(places) :])


def in_order(found: dict[int, Tensor]) -> list[Tensor | None]:
    return [found.get(place) for place in range(max(found, default=0) + 1)]


def first_half_backward(ctx: Any, grad: Tensor, *unused: Any) -> list[Tensor | None]:
    return in_order(gradients(ctx, first_gradients, FIRST, *saved(ctx), grad)[0])


def second_half_backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    inputs = saved(ctx)
    found, (grad_before,) = gradients(ctx, second_gradients, SECOND, *inputs, grad)
    return in_order(found | {len(inputs) - 4: grad_before})


def inference_backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """A call that could not tell that it would be differentiated, as under `vmap`, has kept nothing and runs again."""
    inputs = saved(ctx)
    before, *sort = moe.first_half(*inputs)
    found, (grad_before,) = gradients(ctx, second_gradients, SECOND, *inputs, before, *sort, grad)
    return in_order(found | gradients(ctx, first_gradients, FIRST, *inputs, *sort, grad_before)[0])


first_gradients = Operator(
    f"moe_first_half_backward({moe.ARGUMENTS}, {moe.SORT}, Tensor grad, str wanted) -> (Tensor, Tensor, Tensor)",
    compute_first,
    lambda *arguments: allocate(FIRST, arguments),
)
second_gradients = Operator(
    f"moe_second_half_backward({moe.ARGUMENTS}, Tensor before, {moe.SORT}, Tensor grad, str wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    compute_second,
    allocate_second,
)
first_gradients.count_flops(lambda *all: moe.first_flops(*all) * len({"x", "gate_up"} & set(all[-1].split())))
second_gradients.count_flops(lambda *all: moe.second_flops(*all) * (1 + ("down" in all[-1].split())))
moe.inference.differentiate(save, inference_backward)
moe.first_half.differentiate(save, first_half_backward)
moe.second_half.differentiate(save, second_half_backward)
