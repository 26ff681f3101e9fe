"""A layer of experts: sort the choices, two grouped products with a gate between them, and a weighted sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.experts import is_worth_sorting
from tir_kernels.ops import checks, stacks
from tir_kernels.ops.grouped import checked_input, checked_stack
from tir_kernels.ops.library import Operator, needs_gradient
from tir_kernels.ops.stacks import STACK_FIELDS, BoundGate, Sorted, Stack, Unsorted, name_of
from tir_kernels.ops.tensors import autocast_dtype, cast, copy_padded, in_vectors, zero
from tir_kernels.ops.tracer import Captures, trace
from tir_kernels.specs.experts import HALVES_PAIRED, INTERLEAVED, Combine, Gate, Route
from tir_kernels.specs.products import ACTIVATIONS

ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor? gate_up_bias, Tensor? down_bias, "
    f"{Stack.schema('gate_up')}, {Stack.schema('down')}, str activation, bool interleaved, Scalar[] numbers"
)
SORT = "Tensor offsets, Tensor tokens, Tensor rows"


class Layer(NamedTuple):
    """The operators' arguments."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up: Stack
    down: Stack
    activation: str  # a name, or the text of a traced function
    interleaved: bool
    numbers: Sequence[Any]  # that such a function takes

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "Layer":
        """From those that ARGUMENTS lists, which an operator may follow with more."""
        x, ids, weights, gate_up_bias, down_bias, *rest = arguments
        gate_up, down, options = rest[:STACK_FIELDS], rest[STACK_FIELDS : 2 * STACK_FIELDS], rest[2 * STACK_FIELDS :]
        return cls(x, ids, weights, gate_up_bias, down_bias, Stack(*gate_up), Stack(*down), *options[:3])

    @property
    def experts(self) -> int:
        return self.down.values.shape[0]

    @property
    def gate(self) -> BoundGate:
        name, formula = (self.activation, None) if self.activation in ACTIVATIONS else (None, self.activation)
        pairing = INTERLEAVED if self.interleaved else HALVES_PAIRED
        return BoundGate(Gate(name_of(self.x.dtype), pairing, name, formula=formula), self.numbers)

    def rows_of(self, width: int) -> Tensor:
        """A fresh row for each choice."""
        return runtime.scratch(self.x.new_empty(self.ids.numel(), width))


def flat(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        copy_padded(dense := runtime.scratch(x.new_empty(x.shape)), x)
        x = dense
    return x.view(-1)


def allocate_routing(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets, tokens, rows = (ids.new_empty(size, dtype=torch.int32) for size in (experts, ids.numel(), ids.numel()))
    return offsets, tokens, rows


def compute_routing(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the choices by expert. Gives the groups' offsets, each row's token, and each choice's row."""
    offsets, tokens, rows = map(runtime.scratch, allocate_routing(ids, experts))
    checks.lengths("the choices", ids.numel())
    if ids.numel() and experts:
        launcher = runtime.select(Route("float32", name_of(ids.dtype)), (), ids.device)
        launcher(Ids=flat(ids), choices=ids.shape[1], Offsets=offsets, Tokens=tokens, Rows=rows)
    else:
        for unwritten in (offsets, tokens, rows):
            zero(unwritten)
    return offsets, tokens, rows


def combine(layer: Layer, y: Tensor, rows: Tensor | None, weighted: bool) -> Tensor:
    """For each token, the sum of its choices' rows of y."""
    out = runtime.scratch(allocate(layer.x))
    if not y.numel():
        zero(out)
        return out
    ids, weights = layer.ids, layer.weights
    spec, arguments = Combine(name_of(y.dtype), sorted=rows is not None), {}
    if weighted:
        spec = Combine(spec.dtype, name_of(ids.dtype), name_of(weights.dtype), spec.sorted)
        arguments = {"Ids": flat(ids), "Weights": flat(weights), "experts": layer.experts}
    runtime.select(spec, (), y.device)(Y=in_vectors(y), Out=out, Rows=rows, choices=ids.shape[1], **arguments)
    return out


def after_the_gate(layer: Layer, hidden: Tensor, groups: Sorted | Unsorted, rows: Tensor | None) -> Tensor:
    y = stacks.multiply(hidden, layer.down, groups.in_place(), layer.rows_of(layer.x.shape[1]), layer.down_bias)
    return combine(layer, y, rows, weighted=True)


def allocate(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def compute(*arguments: Any) -> Tensor:
    layer = Layer.of(arguments)
    groups: Sorted | Unsorted
    if is_worth_sorting(len(layer.ids), layer.ids.shape[1], layer.experts):
        offsets, tokens, rows = compute_routing(layer.ids, layer.experts)
        groups = Sorted(offsets, tokens)
    else:
        groups, rows = Unsorted(flat(layer.ids), layer.ids.shape[1]), None
    hidden = layer.rows_of(layer.down.in_features)
    stacks.multiply(layer.x, layer.gate_up, groups, hidden, layer.gate_up_bias, layer.gate)
    return after_the_gate(layer, hidden, groups, rows)


def allocate_first(*arguments: Any) -> tuple[Tensor, ...]:
    layer = Layer.of(arguments)
    before = layer.x.new_empty(layer.ids.numel(), layer.gate_up.out_features)
    return before, *allocate_routing(layer.ids, layer.experts)


def compute_first(*arguments: Any) -> tuple[Tensor, ...]:
    """All that the backward pass needs beside the arguments: the values before the gate, and the sort."""
    layer = Layer.of(arguments)
    offsets, tokens, rows = compute_routing(layer.ids, layer.experts)
    before = layer.rows_of(layer.gate_up.out_features)
    stacks.multiply(layer.x, layer.gate_up, Sorted(offsets, tokens), before, layer.gate_up_bias)
    return before, offsets, tokens, rows


def compute_second(*arguments: Any) -> Tensor:
    layer, (before, offsets, _, rows) = Layer.of(arguments), arguments[-4:]
    hidden = stacks.apply_gate(layer.gate, before, layer.rows_of(layer.down.in_features))
    return after_the_gate(layer, hidden, Sorted(offsets), rows)


def first_flops(*arguments: Any) -> int:
    """Ids that name no expert count too, since they are on the device."""
    layer = Layer.of(arguments)
    return 2 * layer.ids.numel() * layer.gate_up.out_features * layer.gate_up.in_features


def second_flops(*arguments: Any) -> int:
    return first_flops(*arguments) // 2


route = Operator("moe_route", compute_routing, allocate_routing)
inference = Operator(f"moe({ARGUMENTS}) -> Tensor", compute, allocate)
inference.count_flops(lambda *arguments: first_flops(*arguments) + second_flops(*arguments))
# Training takes two operators, so that autograd frees the values before the gate ahead of the largest gradient.
first_half = Operator(f"moe_first_half({ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", compute_first, allocate_first)
first_half.count_flops(first_flops)
second_half = Operator(f"moe_second_half({ARGUMENTS}, Tensor before, {SORT}) -> Tensor", compute_second, allocate)
second_half.count_flops(second_flops)


def gate_arguments(activation: Any) -> tuple[str, tuple[Any, ...]]:
    """A name or a function of (gate, up), as the operators take it: its text, and the numbers that it uses."""
    if not callable(activation):
        checks.choice("activation", activation, ACTIVATIONS)
        return activation, ()
    captures = Captures(torch.device("cpu"))
    try:
        text = trace(activation, "activation", ("float32", "float32"), "float32", captures)
    except (TypeError, ValueError) as error:  # most often it is a function of the gate alone, such as F.silu
        advice = "activation must give the whole gate, as lambda gate, up: F.silu(gate) * up does"
        raise type(error)(f"{error}\n{advice}") from None
    if captures.tensors:
        raise ValueError("activation uses a tensor; it may use only its two arguments and Python's numbers")
    return text, tuple(captures.numbers)


def checked_bias(name: str, bias: Tensor | None, stack: Stack, input: Tensor) -> Tensor | None:
    if bias is not None:
        bias, shape = cast(bias, autocast_dtype(input)), (stack.values.shape[0], stack.out_features)
        checks.tensor(name, bias, (input.dtype,), input)
        checks.shape(name, bias, bias.shape == shape, f"be [{shape[0]}, {shape[1]}]")
    return bias


def checked_moe(
    input: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    numbers: Sequence[Any],
    interleaved: bool,
    gate_up_fields: int,
    *fields: Any,
) -> Tensor:
    """`fields` are gate_up and then down, each one tensor or the fields of a quantized `Stack`."""
    first, second = fields[:gate_up_fields], fields[gate_up_fields:]
    input = checked_input(input, first, second)
    gate_up, down = checked_stack("gate_up", first, input), checked_stack("down", second, input)
    (T, H), E, outputs = input.shape, gate_up.values.shape[0], gate_up.out_features
    if gate_up.in_features != H or outputs % 2:
        raise ValueError(f"gate_up has shape [{E}, {outputs}, {gate_up.in_features}]; it must be [E, 2I, {H}]")
    if (shape := [down.values.shape[0], down.out_features, down.in_features]) != [E, H, outputs // 2]:
        raise ValueError(f"down has shape {shape}; it must be [{E}, {H}, {outputs // 2}]")
    checks.tensor("expert_ids", ids, (torch.int32, torch.int64), input)
    checks.shape("expert_ids", ids, ids.ndim == 2 and ids.shape[0] == T, f"be [{T}, k], with a row for each token")
    checks.tensor(
        "expert_weights", weights, checks.FLOATS if autocast_dtype(input) else (input.dtype, torch.float32), input
    )
    checks.shape("expert_weights", weights, weights.shape == ids.shape, f"be [{T}, {ids.shape[1]}], as expert_ids is")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved is {interleaved!r}; it must be True or False")
    biases = (
        checked_bias("gate_up_bias", gate_up_bias, gate_up, input),
        checked_bias("down_bias", down_bias, down, input),
    )
    arguments = input, ids, weights, *biases, *gate_up, *down, activation, interleaved, numbers
    if needs_gradient(input, weights, *biases, gate_up.values, down.values):
        return second_half(*arguments, *first_half(*arguments))
    return inference(*arguments)
