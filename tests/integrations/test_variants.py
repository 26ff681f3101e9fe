"""A user's formula against the same bias as a mask."""

import pytest
import torch
from tvm import tirx

import tir_kernels as tk
from tests.ops.inputs import qkv
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches, assert_same
from tir_kernels.bench import reference
from tir_kernels.cli.tracing import trace
from tir_kernels.compiler.stages import emit_code
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import Target
from tir_kernels.specs import CPU, Attention, AttentionConfig, Kernel


@tk.attention_variant
def alibi(query, key, slope):
    return slope * (key - query)


def distances(device, L, S, corner):
    return torch.arange(S, device=device) - torch.arange(L, device=device)[:, None] - (S - L) * (corner != "top_left")


def assert_as_mask(variant, values, bias, inputs, **options):
    def formula(*x):
        return reference.attention(*x, mask=bias.to(torch.promote_types(x[0].dtype, torch.float32)), **options)

    assert_matches(lambda *x: variant(*x, *values, return_lse=True, **options), formula, *inputs)


@pytest.mark.parametrize(
    ("L", "S", "causal"),
    [
        (70, 139, "bottom_right"),
        (139, 70, "top_left"),
        pytest.param(2, 1100, "bottom_right", marks=pytest.mark.exhaustive),
    ],
)
def test_alibi_forward_and_backward(device, L, S, causal):
    slopes = torch.tensor([0.5, 0.125, 0.03, 0.001], device=device)
    bias = slopes[:, None, None] * distances(device, L, S, causal)
    assert_as_mask(alibi, [slopes], bias, qkv(device, L, S, H=4, Hkv=2), causal=causal)


@native
def test_two_values_a_head_and_keys_left_out_after_a_softcap(device):
    @tk.attention_variant
    def dilated(query, key, near, far):
        apart = tirx.abs(key - query)
        return tirx.Select(apart % 2 == 0, tirx.Select(apart < 5, near, far), tirx.const(-float("inf"), "float32"))

    near, far = torch.tensor([[1.0, 2.0], [-1.0, 0.5]], device=device)
    apart = distances(device, 40, 40, "top_left").abs()
    bias = torch.where(apart < 5, near[:, None, None], far[:, None, None]).masked_fill(apart % 2 == 1, -torch.inf)
    assert_as_mask(dilated, [near, far], bias, qkv(device, 40, 40, grad=False), softcap=2.0)


@native
def test_python_arithmetic_has_pythons_meaning(device):
    @tk.attention_variant
    def bias(i, j):
        return (j - i) / 16 - abs(i - j) / (j + 1) - (j - i) ** 2 / 512 + 2 ** (j % 2) + (i + 1) ** 0.5

    apart, j = distances(device, 40, 40, "top_left").double(), torch.arange(40, device=device).double()
    expected = apart / 16 - apart.abs() / (j + 1) - apart**2 / 512 + 2 ** (j % 2) + (j[:, None] + 1) ** 0.5
    assert_as_mask(bias, [], expected, qkv(device, 40, 40, grad=False))


@pytest.mark.parametrize(
    "formula",
    [
        lambda i, j: 0.0 if i // 8 == j // 8 else -torch.inf,
        lambda i, j: 0.0 if i != j else -torch.inf,
        lambda i, j: 0.0 if tirx.abs(i - j) == 1 else -torch.inf,
        lambda i, j: 0.0 if j in (0, 1) else -torch.inf,
        lambda i, j: 1.0 * (not i == j),  # noqa: SIM201
        lambda i, j: 0.0 if i < j else -torch.inf,
        lambda i, j: max(i, j),
    ],
)
def test_branch_on_a_position_is_refused(formula):
    with pytest.raises(ValueError, match=r"use tvm\.tirx\.Select"):
        tk.attention_variant(formula)
    assert not (tirx.Var("x", "int32") == tirx.Var("y", "int32"))  # noqa: SIM201 (TVM has its own meaning back)


def test_the_key_is_the_expression_and_not_the_source():
    def spec_of(variant):
        return trace(lambda: variant(*qkv("cpu", grad=False)), Target(CPU, "cpu"))[0].spec

    variants = [tk.attention_variant(lambda query, key: rate * key) for rate in (0.5, 0.5000001, 0.5)]  # noqa: B023
    first, second, third = map(spec_of, variants)
    assert first == third == spec_of(tk.attention_variant(lambda i, j: 0.5 * j)) != second


@native
def test_compiles(device):
    inputs = *qkv(device, grad=False), torch.tensor([0.5, 0.1], device=device)
    compiled = torch.compile(lambda *x: alibi(*x, causal="top_left"), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*inputs), alibi(*inputs, causal="top_left"))


@pytest.mark.parametrize("formula", [lambda query: query, lambda query, key: None, lambda query, key: key < query])
def test_what_is_no_formula_is_refused(formula):
    with pytest.raises(TypeError, match="formula"):
        tk.attention_variant(formula)


@pytest.mark.parametrize(
    ("values", "options", "named"),
    [
        ([], {}, "slope"),
        ([torch.ones(3)], {}, "slope has shape"),
        ([torch.ones(2, requires_grad=True)], {}, "slope requires a gradient"),
        ([torch.ones(2)], {"is_causal": True}, "is_causal"),
    ],
)
def test_bad_arguments_are_named(values, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        alibi(*qkv("cpu"), *values, **options)


def test_formula_of_another_program_cannot_be_built():
    with pytest.raises(BuildError, match="only the program that defines it"):
        emit_code(Kernel(Attention("float16", formula="0" * 20), AttentionConfig(32, 64), "cpu"))
