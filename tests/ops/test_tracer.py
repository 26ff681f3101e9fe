"""From a PyTorch function to an expression, its captured values and its derivatives."""

import math
import types

import pytest
import torch
import torch.nn.functional as F

from tir_kernels.ops.tracer import Captures, differentiate, evaluate, kernel_arguments, trace
from tir_kernels.specs.expression import parse

GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up + F.gelu(up),
    "clamped": lambda gate, up: (up.clamp(min=-1, max=1) + 1) * gate.clamp(max=1.0) * torch.sigmoid(1.702 * gate),
    "squared relu": lambda gate, up: torch.square(F.relu(gate)) * up,
    "softplus": lambda gate, up: F.softplus(gate * 100) - torch.maximum(gate, up).abs().sqrt().detach(),
    "decomposed": lambda gate, up: F.leaky_relu(gate, 0.1) * F.elu(up) + F.mish(gate) + torch.add(gate, up, alpha=2),
    "masked": lambda gate, up: (gate / (up**2 + 1)).masked_fill(up > 1, 0.5).type_as(gate) + 2**up,
    "signs": lambda gate, up: gate.abs() * up.sign() + F.softsign(up) + torch.logical_and(gate, up) * gate,
    "integers": lambda gate, up: (
        gate.long() ** 2.0 + up.long().abs() ** 0.5 + gate.long().masked_fill(up > 0, 2.5) * up
    ),
    "floors": lambda gate, up: (
        gate.div(up.abs() + 1, rounding_mode="floor") + gate.long() // torch.full_like(up, -2).long()
    ),
    "no_grad": lambda gate, up: gate * torch.no_grad()(torch.mul)(gate, up),
    "extremes": lambda gate, up: torch.fmax(gate, up.log()).detach() + gate.fmin(up) + torch.signbit(-gate) * up,
    "at a bound": lambda gate, up: gate.clamp_min(-1) * up.clamp_max(1.0) + F.softplus(gate, threshold=1) * up,
    "ties": lambda gate, up: gate.clamp(min=up) * up.clamp_max(gate * 2) + gate.fmax(up) + gate.clamp(1, 1),
    "distance": lambda gate, up: torch.hypot(gate * 1e30, up * 1e30 + 1e29) / 1e30,
    "one input": lambda gate, up: gate.tanh().exp(),
}


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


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
        (lambda x, n: x + torch.ones(3, 4)[n, [1, 2]], "one integer or a slice"),
        (lambda x, n: x + torch.ones(9)[n:][0], "needs a Python number"),
        (lambda x, n: x[None], "indexes a value"),
        (lambda x, n: F.embedding(n, torch.ones(3, 1), padding_idx=0), "padding_idx"),
        (lambda x, n: x if torch.ones(3, 1)[n] else -x, "a Python `if`"),
        (lambda x, n: torch.stack([x, x]), "a list of values"),
        (lambda x, n: x.view(torch.int32), "view"),
        (lambda x, n: x if x.requires_grad else -x, "asks for requires_grad"),
    ],
)
def test_what_cannot_be_traced_is_named_with_the_users_line(formula, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        traced(formula, ("float32", "int64"))
    assert f'test_tracer.py", line {formula.__code__.co_firstlineno}' in str(raised.value)


def test_an_autograd_function_is_refused_only_where_its_backward_matters():
    with pytest.raises(ValueError, match=r"autograd\.Function"):
        traced(lambda gate, up: StraightThrough.apply(gate))
    with torch.no_grad():
        assert traced(lambda gate, up: StraightThrough.apply(gate))[0] == traced(lambda gate, up: gate.round())[0]


def test_a_row_of_a_table_unpacks():
    table, n = torch.randn(5, 3), torch.arange(5)
    text, captures = traced(lambda n: sum(table[n]) / len(table[n]), ("int64",))
    torch.testing.assert_close(evaluate(parse(text), [n], captures.tensors, captures.numbers), [table.mean(1)])


CUBE, EMBEDDING = torch.randn(5, 6, 7), torch.nn.Embedding(5, 3)


def aliased(x, n):
    distance = same = n - 2
    distance //= 2
    return x + same


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, n: CUBE[:, n, 2:][n, 1] + CUBE[n, :, :][1][n] + CUBE[1::2, ..., n][1, n],
        lambda x, n: CUBE[n][..., n][-1] + CUBE[n, None, n, ..., n] + CUBE[n, :1, n + 1] * CUBE[..., 0, 0, n],
        lambda x, n: EMBEDDING(n)[n % 3] + CUBE.double().type_as(x)[n, n, 0] + CUBE.to(n)[0, n, n],
        aliased,
    ],
    ids=["slices", "new dimensions", "whole tables", "in place"],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_tensors_behave_as_in_pytorch(formula, is_compiled):
    def run(x):
        text, captures = traced(formula, ("float32", "int64"))
        return x + 1, text, captures.tensors, captures.numbers

    x, n = torch.randn(5), torch.arange(5)
    torch.compiler.reset()
    _, text, *captured = (torch.compile(run, fullgraph=True, backend="eager") if is_compiled else run)(x)
    torch.testing.assert_close(evaluate(parse(text), (x, n), *captured), [torch.vmap(formula)(x, n).flatten()])


def test_only_a_division_that_decides_a_jump_goes_without_its_inverse():
    text, captures = traced(lambda x, n: (x / 3).floor() + n / 5 + (n / 41).floor(), ("float32", "int64"))
    named = kernel_arguments([text], captures.tensors, captures.numbers)
    assert [value for name, value in named.items() if name.endswith("inverse")] == [1 / 3, 1 / 5]


def test_torch_compile_follows_a_formula_whose_numbers_change():
    hidden, table, n = torch.arange(9) % 4 == 1, torch.randn(2, 9), torch.arange(9)

    def formula(n, size):
        value = torch.where(~hidden[n] & (abs(n - 4) < size), 20 // (n + 1), size - n)
        value += 100 * (n == size) + 1000 * (size != n)
        return value * table[1][n]

    def run(x, size):
        text, captures = traced(lambda n: formula(n, size), ("int64",))
        return x + 1, text, captures.tensors, captures.numbers

    compiled = torch.compile(run, fullgraph=True, backend="eager")
    for size in (2, 3, 5):
        _, text, *captured = compiled(n, size)
        torch.testing.assert_close(evaluate(parse(text), [n], *captured), [formula(n, size)])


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
