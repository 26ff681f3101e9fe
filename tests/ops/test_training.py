"""Calls that need a gradient are replayed too, forward and backward. Nothing about autograd may show it."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tir_kernels as tk
from tests.ops.calls import CALLS, leaves
from tests.ops.inputs import BF16, F32, integers, qkv, randn, seeded, transposed
from tests.ops.marks import cpu_only, native
from tests.ops.test_replay import afresh
from tests.ops.tolerance import assert_matches, assert_same
from tir_kernels import runtime
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate
from tir_kernels.cli.tracing import trace
from tir_kernels.ops import checks
from tir_kernels.ops.replay import replayed
from tir_kernels.specs import CARDS

HOPPER = runtime.Target(CARDS["H200"], "sm_90a")


def layer(device):
    return [randn(device, *shape, grad=True) for shape in ((40, 72), (24, 72), (24,))]


def warmed_up(function, inputs):
    evaluate(function, inputs, {})
    return function, inputs


STEPS = {"linear": lambda d: warmed_up(tk.linear, layer(d)), "attention": lambda d: warmed_up(tk.attention, qkv(d))}


def forbid_checks_and_choices(monkeypatch):
    monkeypatch.setattr(runtime, "select", None)
    monkeypatch.setattr(checks, "tensor", None)


@native
@pytest.mark.parametrize("name", CALLS)
def test_replay_on_other_tensors_equals_a_first_call(device, name):
    warmed_up(*CALLS[name](device))
    function, inputs = CALLS[name](device)
    assert_same(evaluate(function, inputs, {}), afresh(evaluate, function, inputs, {}))


@cpu_only
@pytest.mark.parametrize("default_device", [None, "meta"])
@pytest.mark.parametrize(
    "name", ["linear", "matmul", "gelu", "attention", "grouped heads", "padding mask", "dropout", "varlen"]
)
def test_second_step_checks_and_chooses_nothing(device, monkeypatch, name, default_device):
    padding, offsets = torch.rand(139) < 0.5, integers(device, [0, 13, 40])
    function, inputs = {
        "linear": (tk.linear, layer(device)),
        "matmul": (tk.matmul, leaves(device, (2, 40, 72), (72, 24))),
        "gelu": (lambda *x: tk.linear(*x, activation="gelu"), layer(device)),
        "dropout": (lambda *x: tk.attention(*x, dropout_p=0.1), qkv(device)),
        "varlen": (lambda *x: tk.varlen_attention(*x, offsets, offsets, 27, 27), leaves(device, *[(40, 2, 64)] * 3)),
        "attention": (tk.scaled_dot_product_attention, [transposed(x, 1, 2) for x in qkv(device)]),
        "grouped heads": (lambda *x: tk.scaled_dot_product_attention(*x, enable_gqa=True), qkv(device, H=4, Hkv=2)),
        "padding mask": (lambda *x: tk.attention(*x, mask=padding), qkv(device)),
    }[name]

    def step():
        torch.autograd.grad(function(*inputs).sum(), inputs)
        if name != "dropout":  # a plan cannot draw a seed
            with torch.no_grad():
                function(*inputs)

    def twice():
        step()
        forbid_checks_and_choices(monkeypatch)
        step()

    torch.set_default_device(default_device)
    try:
        launched = trace(twice, HOPPER)
        assert torch.zeros(0).device.type == (default_device or "cpu")
    finally:
        torch.set_default_device(None)
    assert launched and launched[: len(launched) // 2] == launched[len(launched) // 2 :]


@native
def test_arguments_that_shared_memory_get_their_own_gradients(device):
    q, k, v = qkv(device, 40, 40)
    twin = q.detach().requires_grad_()

    def formula(*inputs):
        return reference.attention(*inputs)[0]

    assert_matches(lambda x: tk.attention(x, x, x), lambda x: formula(x, x, x), q)
    assert_matches(lambda x, y: tk.attention(x, y, x), lambda x, y: formula(x, y, x), q, twin)
    assert_matches(tk.attention, formula, q, k, v)


@native
def test_upstream_gradient_that_was_a_saved_tensor_may_be_another_later(device):
    x, weight = (randn(device, 72, 72, grad=True) for _ in range(2))
    for upstream in (x.detach(), weight.detach(), randn(device, 72, 72)):

        def gradients(upstream=upstream):
            return torch.autograd.grad(tk.linear(x, weight), (x, weight), upstream)

        assert_same(gradients(), afresh(gradients))


@native
def test_dropout_draws_anew_at_each_call(device):
    inputs = qkv(device, 37, 40)
    results = [evaluate(seeded(tk.attention, seed), inputs, {"dropout_p": 0.5}) for seed in (1, 2, 1)]
    assert_same(results[0], results[2])
    assert not any(torch.equal(results[0][name], results[1][name]) for name in results[0])


@native
def test_each_call_has_the_gradients_that_it_asks_for(device):
    inputs = layer(device)
    for wanted in ((0, 1, 2), (0,), (1,), (2,), (0, 1, 2)):
        some = [x.detach().requires_grad_(n in wanted) for n, x in enumerate(inputs)]
        assert_matches(tk.linear, reference.linear, *some)


@native
@pytest.mark.parametrize("name", STEPS)
def test_saved_tensors_pass_through_hooks(device, name):
    """They come back in another layout, and the backward pass must read that and not the originals."""
    function, inputs = STEPS[name](device)
    expected, upstream = evaluate(function, inputs, {}), []

    def hooked(*inputs):
        copies = [x.clone() for x in inputs]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: upstream.append(x) or transposed(x).clone(), torch.clone
        ):
            output = function(*copies)
        for x in copies:
            x.detach().fill_(torch.nan)
        return output

    torch.testing.assert_close(evaluate(hooked, inputs, {}), expected)
    assert upstream


@native
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_checkpointing(device, name, reentrant):
    function, inputs = STEPS[name](device)
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    for call in (afresh, lambda f: f(), lambda f: f()):
        call(lambda: checkpoint(function, *inputs, use_reentrant=reentrant).sum().backward())
        assert_same([x.grad for x in inputs], list(expected))
        for x in inputs:
            x.grad = None


@native
@pytest.mark.parametrize("name", STEPS)
def test_a_saved_input_that_was_changed_in_place_is_an_error(device, name):
    function, inputs = STEPS[name](device)
    output = function(*inputs)
    inputs[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@native
def test_a_products_output_may_be_changed_in_place(device):
    for _ in range(2):
        assert_matches(lambda *x: tk.linear(*x).mul_(2), lambda *x: 2 * reference.linear(*x), *layer(device))


@native
def test_function_that_changes_an_output_in_place_does_so_at_each_call(device):
    def doubled(*inputs):
        return tk.linear(*inputs).mul_(2)

    for _ in range(2):
        assert_matches(partial(replayed, doubled), lambda *x: 2 * reference.linear(*x), *layer(device))


@native
def test_double_backward_after_a_replayed_one(device):
    def gradient_of(linear):
        def gradient(x, weight, bias):
            output = linear(x, weight, bias)
            return torch.autograd.grad(output, x, output, create_graph=True)[0]

        return gradient

    _, inputs = STEPS["linear"](device)
    for _ in range(2):
        assert_matches(gradient_of(tk.linear), gradient_of(reference.linear), *inputs)


@native
def test_autocast_is_seen_at_each_call(device):
    x, weight = randn(device, 40, 72, dtype=F32), randn(device, 24, 72, dtype=F32, grad=True)
    for enabled in (False, True, False, True):
        with torch.autocast(device.type, BF16, enabled=enabled):
            assert tk.linear(x, weight).dtype == (BF16 if enabled else F32)


def test_deterministic_mode_is_seen_at_each_backward_pass():
    def steps():
        for deterministic in (False, False, True, False):
            output = tk.attention(*inputs)
            torch.use_deterministic_algorithms(deterministic)
            output.sum().backward()

    inputs = qkv("cpu")
    launched = [kernel.spec.gradients for kernel in trace(steps, HOPPER) if hasattr(kernel.spec, "gradients")]
    assert launched == ["qkv", "qkv", "q", "kv", "qkv"]


@pytest.mark.parametrize("name", STEPS)
def test_nothing_stays_alive_until_a_garbage_collection(name):
    runtime.forget()
    gc.disable()
    try:
        function, inputs = STEPS[name]("cpu")
        storages = [weakref.ref(x.untyped_storage()) for x in (*inputs, function(*inputs))]
        del inputs
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


@native
def test_upstream_gradient_that_has_no_memory(device):
    """That of `sgn` is a tensor of zeros at address 0."""
    function, inputs = STEPS["linear"](device)
    assert not any(x.any() for x in torch.autograd.grad(function(*inputs).sgn().sum(), inputs))
