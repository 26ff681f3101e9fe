"""`grouped_matmul` and `moe`. Each distinct kernel takes seconds to build, so most tests share float16 and SiLU."""

import mmap
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tir_kernels as tk
from tests.ops.graphs import captured
from tests.ops.inputs import BF16, F16, F32, framed, integers, need_memory, randn, transposed
from tests.ops.marks import cpu_only, gpu_only, native
from tests.ops.tolerance import assert_matches, assert_near, assert_same
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.cli.tracing import trace
from tir_kernels.kinds.experts import FEWEST_OUTPUTS_TO_COPY
from tir_kernels.runtime import Target, plans
from tir_kernels.specs import CARDS

exhaustive = pytest.mark.exhaustive
simulated = pytest.mark.devices("simulator", "hopper")


def groups(device, sizes, rows=None, K=72, N=40, dtype=F16, grad=True):
    offsets = torch.tensor(sizes).cumsum(0).tolist()
    x, weights = (
        randn(device, *shape, dtype=dtype, grad=grad) for shape in ((rows or offsets[-1], K), (len(sizes), K, N))
    )
    return x, weights, integers(device, offsets)


def layer(device, T, *, E=3, k=2, H=136, width=80, dtype=F16, grad=False):
    """Some ids name no expert, and some tokens name one twice."""
    draw = partial(randn, device, dtype=dtype, grad=grad)
    ids = torch.randint(-1, E + 1, (T, k))
    ids[:1, :1] = E - 1
    return [draw(T, H), draw(E, 2 * width, H, scale=0.1), draw(E, H, width, scale=0.1), ids.to(device), draw(T, k)]


def biases(inputs):
    x, gate_up, down = inputs[:3]
    draw = partial(randn, x.device, dtype=x.dtype, grad=x.requires_grad)
    return {"gate_up_bias": draw(*gate_up.shape[:2]), "down_bias": draw(*down.shape[:2])}


def assert_layer(inputs, **options):
    return assert_matches(tk.moe, reference.moe, *inputs, **options)


def assert_quantized_layer(inputs, stacks, **options):
    x, _, _, ids, weights = inputs

    def formula(x, weights, **options):
        return reference.moe(
            x, *(stack.dequantize(torch.float64).to(x.dtype) for stack in stacks), ids, weights, **options
        )

    return assert_matches(
        lambda x, weights, **options: tk.moe(x, *stacks, ids, weights, **options), formula, x, weights, **options
    )


def quantized(inputs, **options):
    return [tk.quantize(weight, **{"group_size": 32, "symmetric": False} | options) for weight in inputs[1:3]]


def clamped(gate, up, limit=1.0):
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(gate * 1.702)


HAZARDS = {"an empty group": (5, 0, 7), "groups that end inside a tile": (8, 40, 3), "several tiles": (140, 0, 0, 261)}


def check_groups(device, sizes):
    *_, grad_weights = assert_matches(tk.grouped_matmul, reference.grouped_matmul, *groups(device, sizes))
    assert [bool(each.any()) for each in grad_weights] == [size > 0 for size in sizes]


def check_rows_after_the_last_offset(device):
    x, weights, offsets = groups(device, (5, 7), rows=16)
    x.detach()[12:] = torch.nan
    out = tk.grouped_matmul(x, weights, offsets)
    out.backward(torch.ones_like(out).index_fill_(0, torch.arange(12, 16, device=device), torch.nan))
    assert not out[12:].any() and not x.grad[12:].any()
    assert out.isfinite().all() and x.grad.isfinite().all() and weights.grad.isfinite().all()


@native
@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", HAZARDS.values(), ids=HAZARDS)
def test_groups_of_any_size_with_both_gradients(device, sizes):
    check_groups(device, sizes)


@native
def test_rows_after_the_last_offset_give_0_and_may_hold_nan(device):
    check_rows_after_the_last_offset(device)


@pytest.mark.devices("hopper", "cuda")
def test_persistent_blocks_find_their_groups_going_back_and_forth(device):
    """With several tiles across, a thread block returns to earlier groups. Some are empty, and rows are left over."""
    sizes = (0, 300, 1, 0, 0, 129, 128, 7, 260, 0)
    x, weights = randn(device, sum(sizes) + 3, 64), randn(device, len(sizes), 64, 520)
    offsets = integers(device, sizes).cumsum(0, dtype=torch.int32)
    assert_matches(tk.grouped_matmul, reference.grouped_matmul, x, weights, offsets)


@simulated
@exhaustive
def test_hazards_of_groups_on_the_simulator(device):
    for sizes in HAZARDS.values():
        check_groups(device, sizes)
    check_rows_after_the_last_offset(device)


@exhaustive
@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [20, 300])
def test_offsets_that_fall_or_pass_the_end_stay_in_bounds(device, rows):
    """The simulator and compute-sanitizer refuse an access out of bounds. The first group is still right."""
    x, weights, _ = groups(device, (1, 1, 1, 1), rows=rows)
    for offsets in ([9, 2**31 - 1, -(2**31), 15], [9, rows + 1, 2**30, 2**31 - 1], [-5, -1, 0, -(2**31)]):
        results = evaluate(tk.grouped_matmul, [x, weights, integers(device, offsets)], {})
        first = max(offsets[0], 0)
        assert_near(results["gradient of input 1"][0], x[:first].double().T @ upstream(rows, device)[:first])


def upstream(rows, device):
    """That of `evaluate`."""
    return torch.randn(rows, 40, generator=torch.Generator().manual_seed(1)).half().bfloat16().double().to(device)


@native
@pytest.mark.parametrize("tokens", [1, 70])
def test_offsets_past_2_to_the_31(device, tokens):
    """On the CPU the other experts' pages are never touched."""
    E, K, N = 257, 4096, 2048
    if device.type == "cuda":
        need_memory(device, 16)
        weights = torch.zeros(E, N, K, dtype=F16, device=device)
    else:
        weights = torch.frombuffer(mmap.mmap(-1, 2 * E * N * K), dtype=F16).view(E, N, K)
    x, weights[-1, :64] = randn(device, tokens, K), randn(device, 64, K)
    out = tk.grouped_matmul(x, weights.mT, integers(device, [0] * (E - 1) + [tokens]))
    assert_near(out[:, :64], x.double() @ weights[-1, :64].double().T)


@native
@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_layer(device, tokens):
    assert_layer(layer(device, tokens))


@pytest.mark.devices("hopper", "cuda")
def test_wide_layer_copies_its_rows_once_and_is_replayed(device):
    plans.PLANS.clear()
    for _ in range(2):
        assert_layer(layer(device, 150, E=2, H=16, width=FEWEST_OUTPUTS_TO_COPY // 2))
    assert all(plan is not None for plan in plans.PLANS.values())
    inputs = layer(torch.device("cpu"), 150, E=2, H=16, width=FEWEST_OUTPUTS_TO_COPY // 2)
    launched = trace(lambda: tk.moe(*inputs), Target(CARDS["H100"], "sm_90a"))
    assert [kernel.spec.gathered for kernel in launched if getattr(kernel.spec, "pairing", None)] == [False]


@pytest.mark.devices("hopper", "cuda")
def test_wide_quantized_layer_copies_its_rows_once(device):
    inputs = layer(device, 300, E=2, H=16, width=FEWEST_OUTPUTS_TO_COPY // 2)
    assert_quantized_layer(inputs, quantized(inputs))
    x, *stacks, ids, weights = (each.cpu() for each in inputs)
    call = partial(tk.moe, x, *map(tk.quantize, stacks), ids, weights)
    launched = trace(call, Target(CARDS["H100"], "sm_90a"))
    assert [kernel.spec.gathered for kernel in launched if getattr(kernel.spec, "pairing", None)] == [False]


@pytest.mark.devices("hopper")
def test_layer_gathers_rows_for_wgmma(device):
    assert_layer(layer(device, 150))


@native
@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 150])
def test_layer_with_all_gradients(device, tokens):
    assert_layer(layer(device, tokens, grad=True))


@native
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (6, False), (6, True)])
def test_ids_that_name_no_expert_add_nothing(device, tokens, grad):
    """Not even where their weight is NaN, or their lower 32 bits do name one."""
    x, gate_up, down, _, weights = layer(device, tokens, k=5, grad=grad)
    ids = torch.tensor([0, -1, 3, 2**30, 2**32], device=device).expand(tokens, 5)
    weights.detach()[:, 1:] = torch.nan
    results = evaluate(tk.moe, [x, gate_up, down, ids, weights], {})
    alone = evaluate(
        lambda *inputs: tk.moe(*inputs[:3], ids[:, :1], inputs[4][:, :1]), [x, gate_up, down, ids, weights], {}
    )
    assert_same(results, alone)
    assert all(result.isfinite().all() and result.any() for result in results.values())


@native
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "grad"), [(1, False), (9, False), (150, False), pytest.param(70, True, marks=exhaustive)]
)
def test_quantized_layer(device, tokens, grad):
    inputs = layer(device, tokens, grad=grad)
    assert_quantized_layer(inputs, quantized(inputs))


@simulated
@exhaustive
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (9, False), (150, False), (150, True)])
def test_layers_on_the_simulator(device, tokens, grad):
    inputs = layer(device, tokens, grad=grad)
    inputs[0] = framed(inputs[0])
    assert_layer(inputs)
    assert_quantized_layer(inputs, quantized(inputs))


@exhaustive
def test_more_choices_than_a_thread_block_reads_at_once(device):
    assert_layer(layer(device, 470, k=9, H=16, width=8))


@exhaustive
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (9, False), (150, False), (150, True)])
def test_own_gate_on_interleaved_columns_with_biases(device, tokens, grad):
    """As gpt-oss has them, whose weights are stored the other way round."""
    inputs = layer(device, tokens, grad=grad)
    inputs[1:3] = map(transposed, inputs[1:3])
    # A clamp's slope jumps, so an element that rounds across the limit would be all of the error.
    activation = partial(clamped, limit=100.0 if grad else 1.0)
    options = {"activation": activation, "interleaved": True, **biases(inputs)}
    assert_layer(inputs, **options)
    assert_quantized_layer(inputs, quantized(inputs), **options)


@cpu_only
def test_own_gate_sees_its_numbers_anew_and_compiles_once(device):
    inputs = layer(device, 9)
    calls = [partial(tk.moe, *inputs, activation=partial(clamped, limit=limit)) for limit in (0.5, 2.0)]
    assert trace(calls[0], Target(CARDS["H200"], "sm_90a")) == trace(calls[1], Target(CARDS["H200"], "sm_90a"))
    for limit in (0.5, 2.0, 0.5):
        assert_layer(inputs, activation=partial(clamped, limit=limit))


@native
@exhaustive
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", clamped])
def test_activations(device, activation, grad):
    inputs = layer(device, 9, grad=grad, dtype=F32)
    assert_layer(inputs, activation=activation, **biases(inputs))


@native
@exhaustive
def test_tanh_gelu_in_linear_layers(device):
    x, weight = randn(device, 9, 72), randn(device, 24, 72, scale=0.2)
    packed = tk.quantize(weight)
    for grad in (False, True):
        x.requires_grad_(grad)
        assert_matches(tk.linear, reference.linear, x, weight, activation="gelu_tanh")
        formula = lambda x: reference.linear(x, packed.dequantize(x.dtype), activation="gelu_tanh")  # noqa: E731
        assert_matches(lambda x: tk.quantized_linear(x, packed, activation="gelu_tanh"), formula, x)


@exhaustive
@pytest.mark.parametrize("stored", [torch.clone, transposed])
@pytest.mark.parametrize(("width", "dtype"), [(80, BF16), (21, F16)])
def test_weights_either_way_round_and_of_odd_sizes(device, stored, width, dtype):
    inputs = layer(device, 150, H=width + 56, width=width, dtype=dtype)
    inputs[1:3], inputs[3], inputs[4] = map(stored, inputs[1:3]), inputs[3].int(), inputs[4].float()
    assert_layer(inputs)
    if stored is torch.clone:
        assert_quantized_layer(inputs, quantized(inputs, bits=8, group_size=None))


@native
@exhaustive
@pytest.mark.parametrize("tokens", [1, 9])
def test_act_order_that_differs_by_expert(device, tokens):
    def reordered(weight):
        packed = tk.quantize(weight, group_size=32, symmetric=False)._packed
        orders = torch.stack([torch.randperm(weight.shape[2]) for _ in weight]).int().to(device)
        return tk.QuantizedWeight(packed._replace(permutation=orders), weight.dtype)

    for grad in (False, True):
        inputs = layer(device, tokens, grad=grad)
        assert_quantized_layer(inputs, [reordered(weight) for weight in inputs[1:3]])


@native
def test_grouped_product_by_quantized_weights(device):
    (x, _, offsets), form = groups(device, (5, 0, 40), rows=50), WeightFormat(group_size=32, zero_points=True)
    codes = form.draw(40, 72, device, stack=(3,))
    packed, exact = form.pack(codes), form.dequantize(codes).mT
    assert_matches(
        lambda x: tk.grouped_matmul(x, packed, offsets), lambda x: reference.grouped_matmul(x, exact.to(x), offsets), x
    )


@native
@pytest.mark.parametrize("empty", ["T", "k", "H", "width", "E"])
def test_sizes_of_0(device, empty):
    for grad in (False, True):
        inputs = layer(device, **{"T": 5, empty: 0}, grad=grad)
        results = evaluate(tk.moe, inputs, {})
        shapes = [inputs[0].shape, *(x.shape for x in inputs if x.requires_grad)]
        assert [x.shape for x in results.values()] == shapes and not any(x.any() for x in results.values())


@cpu_only
@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (40, 4)])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_launches_are_few_and_replayed(device, tokens, launches, is_quantized):
    inputs = layer(device, tokens)
    inputs[1:3] = quantized(inputs) if is_quantized else inputs[1:3]

    def twice():
        tk.moe(*inputs), tk.moe(*inputs)
        assert len(plans.PLANS) == 1 and all(plans.PLANS.values())

    assert len(trace(twice, Target(CARDS["H200"], "sm_90a"))) == 2 * launches


@cpu_only
def test_backward_pass_keeps_no_row_of_the_input_or_output(device):
    inputs, kept = layer(device, 9, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        tk.moe(*inputs)
    own = [x.shape for x in kept if x.is_floating_point() and not any(x is each for each in inputs)]
    assert own == [(18, 160)]


@gpu_only
@pytest.mark.parametrize("tokens", [1, 32, 700])
def test_one_graph_serves_any_routing_and_repeats_bit_for_bit(device, tokens):
    inputs = layer(device, tokens, E=8)
    replay = captured(lambda: tk.moe(*inputs))
    for ids in (torch.randint_like(inputs[3], 8), torch.full_like(inputs[3], 5), torch.full_like(inputs[3], -1)):
        inputs[3].copy_(ids)
        assert_same(replay(), assert_layer(inputs)[0])


@cpu_only
def test_transforms_and_second_derivatives_of_the_grouped_product(device):
    x, weights, offsets = groups(device, (5, 0, 7), rows=14, grad=False)

    def all_of_them(product, x, weights):
        def loss(x, weights):
            return product(x, weights, offsets).square().mean()

        gradient = torch.func.grad(loss, (0, 1))
        by_sample = torch.vmap(gradient, (0, None))(torch.stack([x, -2 * x]), weights)
        twice = torch.func.grad(lambda *both: sum(g.square().sum() for g in gradient(*both)), (0, 1))(x, weights)
        return *by_sample, *twice, *torch.func.jvp(gradient, (x, weights), (x.flip(0), weights.flip(0)))[1]

    for actual, exact in zip(
        all_of_them(tk.grouped_matmul, x, weights),
        all_of_them(reference.grouped_matmul, x.double(), weights.double()),
        strict=True,
    ):
        torch.testing.assert_close(actual.double(), exact, rtol=0, atol=2**-8 * exact.abs().max().item())


@cpu_only
def test_transforms_of_the_layer(device):
    x, *others = layer(device, 9)
    samples, one = torch.stack([x, -x]), lambda x: tk.moe(x, *others).float().sum()
    expected = torch.stack([torch.func.grad(one)(each) for each in samples])
    assert_same(torch.vmap(torch.func.grad(one))(samples), expected)
    assert_same(torch.func.grad(lambda all: torch.vmap(one)(all).sum())(samples), expected)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(one, (x,), (x,))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        torch.func.grad(lambda x: torch.func.grad(one)(x).sum())(x)


@cpu_only
def test_autocast_and_flops(device):
    inputs = layer(device, 9, dtype=F32, grad=True)
    inputs[4] = inputs[4].half()
    with torch.autocast("cpu", F16), FlopCounterMode(display=False) as counter:
        out = tk.moe(*inputs)
        out.sum().backward()
    assert_same(out, tk.moe(*(x.half() if x.is_floating_point() else x for x in inputs)))
    assert inputs[1].grad.dtype == F32 and counter.get_total_flops() == 3 * 2 * 18 * 3 * 136 * 80


@cpu_only
@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[None], "input has shape"),
        (1, lambda x: x[:, 1:], r"gate_up has shape \[3, 159, 136\]"),
        (1, lambda x: x.float(), "gate_up has dtype"),
        (1, lambda x: tk.quantize(x[0]), "gate_up is one quantized matrix"),
        (2, lambda x: x.mT, r"down has shape .* must be \[3, 136, 80\]"),
        (2, lambda x: None, "down is a NoneType"),
        (3, lambda x: x.float(), "expert_ids has dtype"),
        (3, lambda x: x[1:], "expert_ids has shape"),
        (4, lambda x: x[:, :1], "expert_weights has shape"),
        (4, lambda x: x.bfloat16(), "expert_weights has dtype"),
    ],
)
def test_bad_argument_is_named(device, place, change, message):
    inputs = layer(device, 4)
    inputs[place] = change(inputs[place])
    with pytest.raises((TypeError, ValueError), match=message):
        tk.moe(*inputs)


@cpu_only
def test_bad_options_are_named(device):
    inputs, (x, weights, offsets) = layer(device, 4), groups(device, (2, 3))
    for call, message in [
        (partial(tk.moe, *inputs, activation="swish"), "activation is 'swish'"),
        (partial(tk.moe, *inputs, activation=lambda gate, up: gate * x[0, 0]), "activation uses a tensor"),
        (partial(tk.moe, *inputs, activation=torch.nn.functional.silu), "must give the whole gate"),
        (partial(tk.moe, *inputs, down_bias=x), "down_bias has shape"),
        (partial(tk.moe, *inputs, interleaved=1), "interleaved is 1"),
        (partial(tk.grouped_matmul, x, weights, offsets.long()), "offsets has dtype"),
        (partial(tk.grouped_matmul, x, weights, offsets[:1]), "offsets has shape"),
        (partial(tk.grouped_matmul, x, weights.mT, offsets), "other takes 40 inputs"),
        (partial(tk.quantized_linear, x, tk.quantize(weights.mT)), "weight is a stack"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
