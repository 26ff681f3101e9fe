"""From a PyTorch function to an expression, its captured values and its derivatives."""

import math
import types

import pytest
import torch
import torch.nn.functional as F

from tir_kernels.ops.tracer import Captures, differentiate, evaluate, trace
from tir_kernels.specs.expression import parse

GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up + F.gelu(up),
    "clamped": lambda gate, up: (up.clamp(min=-1, max=1) + 1) * gate.clamp(max=1.0) * torch.sigmoid(1.702 * gate),
    "squared relu": lambda gate, up: torch.square(F.relu(gate)) * up,
    "softplus": lambda gate, up: F.softplus(gate * 100) - torch.maximum(gate, up).abs().sqrt().detach(),
    "decomposed": lambda gate, up: F.leaky_relu(gate, 0.1) * F.elu(up) + F.mish(gate) + torch.add(gate, up, alpha=2),
    "masked": lambda gate, up: (gate / (up**2 + 1)).masked_fill(up > 1, 0.5).type_as(gate) + 2**up,
    "one input": lambda gate, up: gate.tanh().exp(),
}


def traced(function, inputs=("float32", "float32"), result="float32"):
    captures = Captures(torch.device("cpu"))
    return trace(function, "gate", inputs, result, captures), captures


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_values_and_derivatives_are_pytorchs(gate):
    values = torch.tensor([-3.0, -1.0, -0.4, 0.0, 0.3, 1.0, 2.5])
    inputs = [each.requires_grad_() for each in torch.cartesian_prod(values, values).T.clone()]
    text, captures = traced(gate)
    actual = evaluate(parse(differentiate(text, (0, 1))), inputs, captures.tensors, captures.numbers)
    value = gate(*inputs)
    expected = value, *torch.autograd.grad(value.sum(), inputs, allow_unused=True, materialize_grads=True)
    torch.testing.assert_close([each.expand_as(value) for each in actual], list(expected))


def test_a_captured_tensor_has_a_derivative_for_each_read():
    table, t = torch.randn(5), torch.tensor(3.0)
    text, captures = traced(lambda x, n: x * t + table[n] * table[n - 1], ("float32", "int64"))
    x, n = torch.randn(5), torch.arange(5)
    _, *slopes = evaluate(parse(differentiate(text, (), (0, 1))), (x, n), captures.tensors, captures.numbers)
    torch.testing.assert_close(slopes, [x, table[n - 1], table[n]])


def test_other_values_give_the_same_text_from_a_closure_or_an_attribute():
    def make(limit, owner):
        return lambda x, n: x.clamp(max=limit) + owner.table[n // owner.size]

    owners = [types.SimpleNamespace(table=torch.randn(n), size=n) for n in (1, 9)]
    (first, _), (second, captures) = (traced(make(*pair), ("float32", "int64")) for pair in zip((1.0, 7.5), owners))  # noqa: B905
    assert first == second == str(parse(first))
    assert captures.numbers == [7.5, 9]
    assert captures.tensors[0] is owners[1].table


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        (lambda x, n: x if n > 0 else -x, "a Python `if`"),
        (lambda x, n: max(x, 0), "torch.maximum"),
        (lambda x, n: math.exp(x), "needs a Python number"),
        (lambda x, n: torch.lgamma(x), "lgamma"),
        (lambda x, n: x + torch.rand_like(x), "rand_like|uniform"),
        (lambda x, n: x.mul_(2), "mul_, which writes in place"),
        (lambda x, n: x + torch.ones(3), r"shape \[3\]"),
        (lambda x, n: x + torch.ones(3, 4)[n], r"shape \[4\]"),
        (lambda x, n: x + torch.ones(3)[x], "by a float32"),
        (lambda x, n: x + torch.ones(3, 4)[:, n], "slice the tensor first"),
    ],
)
def test_what_cannot_be_traced_is_named_with_the_users_line(formula, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        traced(formula, ("float32", "int64"))
    assert f'test_tracer.py", line {formula.__code__.co_firstlineno}' in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "float32 input[0]",
        "float32 input[0]; return 1",
        "float32 system 0; return 0",
        "float32 input[0]; float32 add 0; return 1",
        "float32 exp 0; return 0",
        "float32 constant[x]; return 0",
        "float32 number[a]; return 0",
    ],
)
def test_text_that_is_no_expression_is_refused(text):
    with pytest.raises(ValueError, match="a formula"):
        parse(text)


def test_tracing_ignores_the_callers_modes():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        text = differentiate(traced(lambda gate, up: gate.sin() * up.cos())[0], (0,))
    _, slope = evaluate(parse(text), (torch.zeros(()), torch.zeros(())))
    assert slope == 1
