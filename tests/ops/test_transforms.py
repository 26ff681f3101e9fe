"""Forward-mode AD and `torch.func`, on the public functions and on the operators that exported programs name."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import tir_kernels as tk
from tests.ops.calls import CALLS
from tests.ops.inputs import F16, F32, qkv, randn
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches, assert_same
from tir_kernels.bench import reference
from tir_kernels.bench.cases import WeightFormat

pytestmark = native


def attention_overload(q, k, v):
    band = 2**30, 2**30, False
    tensors = q, k, v, None, None, None, None, None, None
    return torch.ops.tir_kernels.attention(*tensors, "dense", 9, 12, 0.125, *band, 0.0, 0.0, None, False)[0]


def gemm_overload(x, weight, bias):
    return torch.ops.tir_kernels.gemm(x, weight, bias, 1.0, 1.0, "gelu", x.dtype)


def layer(device):
    return [randn(device, 16, 72, scale=0.3), randn(device, 24, 72), randn(device, 24)]


def quantized(device):
    form = WeightFormat()
    codes = form.draw(72, 264, device)
    packed, exact = form.pack(codes), form.dequantize(codes)
    return (
        lambda x, bias: tk.quantized_linear(x, packed, bias, activation="gelu"),
        lambda x, bias: gelu_linear(x, exact.to(x.dtype), bias),
        [randn(device, 8, 264), randn(device, 72)],
    )


def merged(merge, a, b, lse_a, lse_b):
    return merge([a, b], [lse_a, lse_b])[0]


def plain_attention(q, k, v, mask=None, sinks=None):
    return reference.attention(q, k, v, mask=mask, sinks=sinks)[0]


def offsets(x):
    return torch.tensor([0, 13, 40], dtype=torch.int32, device=x.device)


gelu_linear = partial(reference.linear, activation="gelu")
# Each takes a device, and gives the operator, its formula and their inputs.
WITH_TANGENTS = {
    "linear": lambda d: (partial(tk.linear, activation="gelu"), gelu_linear, layer(d)),
    "gemm overload": lambda d: (gemm_overload, gelu_linear, layer(d)),
    "matmul": lambda d: (tk.matmul, torch.matmul, [randn(d, 16, 72), randn(d, 3, 72, 24)]),
    "addmm": lambda d: (
        partial(tk.addmm, beta=0.5, alpha=2),
        partial(torch.addmm, beta=0.5, alpha=2),
        [randn(d, 16, 24), randn(d, 16, 72), randn(d, 24, 72).T],
    ),
    "quantized": quantized,
    "merge": lambda d: (
        partial(merged, tk.merge_attention),
        partial(merged, reference.merge_attention),
        [*randn(d, 2, 1, 2, 9, 20), *randn(d, 2, 1, 2, 9, dtype=F32)],
    ),
}
ATTENTION = {
    "sdpa": lambda d: (tk.scaled_dot_product_attention, plain_attention, qkv(d, 9, 12, B=2, grad=False)),
    "attention overload": lambda d: (attention_overload, plain_attention, qkv(d, 9, 12, grad=False)),
    "attention, mask": lambda d: (
        lambda q, k, v, mask: tk.attention(q, k, v, mask=mask),
        plain_attention,
        [*qkv(d, 9, 12, B=2, Hkv=1, grad=False), randn(d, 9, 12)],
    ),
    "varlen": lambda d: (
        lambda q, k, v: tk.varlen_attention(q, k, v, offsets(q), offsets(q), 27, 27),
        lambda q, k, v: reference.varlen_attention(q, k, v, offsets(q), offsets(q))[0],
        list(randn(d, 3, 40, 2, 64)),
    ),
}
CASES = WITH_TANGENTS | ATTENTION


def assert_transform_matches(transform, operator, formula, inputs):
    assert_matches(transform(operator), transform(formula), *inputs)


def direction(x):
    """Values that every dtype holds exactly."""
    return (torch.arange(x.numel(), device=x.device).view(x.shape) * 7 % 9 - 4).to(x.dtype) / 4


def loss(function):
    return lambda *inputs: (function(*inputs) * direction(function(*inputs))).sum()


def by_jvp(function):
    return lambda *inputs: jvp(function, inputs, tuple(map(direction, inputs)))


def by_dual_tensors(function, position):
    @torch.no_grad()  # which does not turn forward mode off
    def call(*inputs):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, direction(x)) if n == position else x for n, x in enumerate(inputs)]
            return forward_ad.unpack_dual(function(*duals)).tangent

    return call


@pytest.mark.parametrize("name", WITH_TANGENTS)
def test_tangents(device, name):
    operator, formula, inputs = CASES[name](device)
    inputs = [x.clone() for x in inputs]
    operator(*inputs)  # a plan for the form must not be used
    assert_transform_matches(by_jvp, operator, formula, inputs)
    for position in range(len(inputs)):
        assert_transform_matches(partial(by_dual_tensors, position=position), operator, formula, inputs)


@pytest.mark.parametrize("name", ["sdpa, broadcast", "attention, sinks", "varlen", "kvcache", "paged"])
def test_attention_refuses_a_tangent_on_any_input(device, name):
    function, inputs = CALLS[name](device)
    inputs = [x.detach().clone() if torch.is_tensor(x) else x for x in inputs]
    for position in (n for n, x in enumerate(inputs) if torch.is_tensor(x) and x.is_floating_point()):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            by_dual_tensors(function, position)(*inputs)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        by_jvp(lambda query: function(query, *inputs[1:]))(inputs[0])


@pytest.mark.parametrize("name", CASES)
def test_grad(device, name):
    operator, formula, inputs = CASES[name](device)
    assert_transform_matches(lambda f: grad(loss(f), tuple(range(len(inputs)))), operator, formula, inputs)


@pytest.mark.parametrize("name", CASES)
def test_vmap_and_gradients_by_sample(device, name):
    """Over each input alone, with the samples in its second dimension, and over all."""
    operator, formula, inputs = CASES[name](device)
    positions = tuple(range(len(inputs)))
    for mapped in [*((n,) for n in positions), positions]:
        dims = tuple(1 if n in mapped else None for n in positions)
        samples = [torch.stack([x, -x, x / 2]).movedim(0, 1) if n in mapped else x for n, x in enumerate(inputs)]
        assert_transform_matches(partial(vmap, in_dims=dims), operator, formula, samples)
        assert_transform_matches(lambda f, d=dims: vmap(grad(loss(f), positions), d), operator, formula, samples)
    leaves = [x.requires_grad_() for x in samples]  # autograd from outside
    assert_transform_matches(partial(vmap, in_dims=dims), operator, formula, leaves)


def test_vmap_over_no_samples(device):
    q, k, v = randn(device, 3, 0, 40, 2, 64)
    assert vmap(ATTENTION["varlen"](device)[0])(q, k, v).shape == (0, 40, 2, 64)


def test_vmap_keeps_to_its_randomness(device):
    q, k, v = qkv(device, 37, 40, grad=False)
    dropped = partial(vmap, lambda q: tk.attention(q, k, v, dropout_p=0.5))
    assert torch.equal(*dropped(randomness="same")(torch.stack([q, q])))
    assert not torch.equal(*dropped(randomness="different")(torch.stack([q, q])))


def legacy_jacobian(function):
    return partial(torch.autograd.functional.jacobian, function, vectorize=True)


@pytest.mark.parametrize("jacobian", [jacrev, legacy_jacobian])
def test_jacobian_of_attention(device, jacobian):
    q, k, v = qkv(device, 3, 12, H=1, grad=False)

    def transform(attend):
        return lambda q, k, v: jacobian(lambda q: attend(q, k, v)[..., :2])(q)

    assert_transform_matches(transform, tk.attention, plain_attention, [q, k, v])


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_second_derivatives_of_a_product(device, outer, inner):
    """Both operands depend on x, so an outer level that took the inner derivative for a constant would give 0."""

    def transform(linear):
        return outer(inner(lambda x: linear(x, x)[:2, :2]))

    overload = lambda a, b: torch.ops.tir_kernels.gemm(a, b, None, 1.0, 0.0, None, F16)  # noqa: E731
    for linear in (tk.linear, overload):
        assert_transform_matches(transform, linear, reference.linear, [randn(device, 8, 8)])


def test_hessian_through_a_quantized_layer(device):
    operator, formula, (x, bias) = quantized(device)
    transform = lambda f: lambda x, bias: hessian(loss(f))(x, bias)  # noqa: E731
    assert_transform_matches(transform, operator, formula, [x[:1], bias])


def test_compiled_function_has_the_tangent(device):
    function, inputs = by_jvp(lambda *x: tk.linear(*x, activation="gelu") + x[2]), layer(device)
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), function(*inputs))
    torch.compiler.reset()


def test_exported_program_has_the_tangent(device):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, bias):
            return tk.linear(x, weight, bias, activation="gelu")

    inputs = layer(device)
    exported = torch.export.export(Layer(), tuple(inputs)).module()
    assert_same(by_jvp(exported)(*inputs), by_jvp(Layer())(*inputs))
