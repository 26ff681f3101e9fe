"""Dropout. With columns of the identity for V the output is the weights, which shows the ones that were dropped."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tir_kernels as tk
from tests.ops.graphs import captured
from tests.ops.inputs import F16, F32, integers, qkv, randn, seeded
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_matches, assert_near
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate

SIGMAS = 5


def kept(operator, q, k):
    """[..., L, S], from one call for each 64 keys, so that the kernel is the one under test."""
    keys = k.shape[-2]
    identity = torch.eye(keys, -(-keys // 64) * 64, dtype=q.dtype, device=q.device)
    parts = [operator(torch.zeros_like(q), k.detach(), v.expand_as(k)) for v in identity.split(64, 1)]
    return torch.cat(parts, -1)[..., :keys] != 0


def with_dropped(keep, p, **options):
    return lambda *inputs: reference.attention(*inputs, dropout=keep.double() / (1 - p), **options)[0]


def assert_share(events, probability):
    deviation = math.sqrt(probability * (1 - probability) / events.numel())
    assert abs(events.double().mean() - probability) <= SIGMAS * deviation


@pytest.mark.sanitize
@pytest.mark.parametrize("causal", [None, "bottom_right"])
def test_backward_uses_the_mask_of_its_forward(device, causal):
    q, k, v = qkv(device, 70, 75, Hkv=1)
    dropping = seeded(partial(tk.attention, dropout_p=0.3, causal=causal))

    def then_reseeded(*inputs):
        output = dropping(*inputs)
        torch.manual_seed(99)
        return output

    assert_matches(then_reseeded, with_dropped(kept(dropping, q, k), 0.3, causal=causal), q, k, v)


@native
@pytest.mark.parametrize(("L", "S", "asked"), [(141, 203, "qkv"), (141, 203, "q"), (141, 203, "kv"), (3, 700, "qkv")])
def test_every_kernel_draws_the_same_mask(device, L, S, asked):
    inputs = [
        x.requires_grad_(name in asked) for name, x in zip("qkv", qkv(device, L, S, B=2, H=4, Hkv=2), strict=True)
    ]
    dropping = seeded(partial(tk.scaled_dot_product_attention, dropout_p=0.5, enable_gqa=True))
    assert_matches(dropping, with_dropped(kept(dropping, *inputs[:2]), 0.5), *inputs)


@native
def test_with_every_other_option(device):
    """The LSE is that of the weights before dropout."""
    q, k, v = qkv(device, H=8, Hkv=2)
    options = {"mask": randn(device, 70, 139, grad=True), "sinks": randn(device, 8, grad=True), "softcap": 3.0}
    dropping = seeded(partial(tk.attention, dropout_p=0.25))
    keep = kept(partial(dropping, **options), q, k)
    formula = partial(reference.attention, dropout=keep.double() / 0.75)
    assert_matches(partial(dropping, return_lse=True), formula, q, k, v, **options)


@native
@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_rate(device, p):
    q, k, _ = qkv(device, 141, 203, B=2, H=4)
    assert_share(~kept(seeded(partial(tk.attention, dropout_p=p)), q, k), p)


@native
def test_batches_heads_rows_and_keys_draw_independently(device):
    q, k, _ = qkv(device, 192, 192, B=2, H=4, Hkv=2)
    keep = kept(seeded(partial(tk.attention, dropout_p=0.5)), q, k)
    for dim, size in enumerate(keep.shape):
        for distance in (d for d in (1, 2, 4, 8, 16, 32, 64, 128) if d < size):
            assert_share(keep.narrow(dim, 0, size - distance) == keep.narrow(dim, distance, size - distance), 0.5)


@native
def test_follows_pytorchs_generator(device):
    inputs = qkv(device, grad=False)

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([tk.attention(*inputs, dropout_p=0.5) for _ in range(2)])

    first, again, other = two_calls(1), two_calls(1), two_calls(2)
    assert torch.equal(first, again)
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[0], other[0])


@native
def test_rate_of_0_leaves_the_generator_alone(device):
    inputs = qkv(device, grad=False)
    state = partial(torch.cuda.get_rng_state, device) if device.type == "cuda" else torch.get_rng_state
    before = state()
    tk.attention(*inputs, dropout_p=0.0)
    assert torch.equal(state(), before)


@native
def test_rate_of_1_gives_zeros(device):
    assert not any(x.any() for x in evaluate(tk.attention, qkv(device), {"dropout_p": 1.0}).values())


@native
def test_activation_checkpointing_replays_the_mask(device):
    q, k, v = qkv(device)
    dropping = partial(tk.attention, dropout_p=0.4)
    formula = with_dropped(kept(seeded(dropping), q, k), 0.4)
    assert_matches(seeded(partial(checkpoint, dropping, use_reentrant=False)), formula, q, k, v)


@native
def test_varlen_sequences_draw_their_own_masks(device):
    """Two sequences of 64 tokens, which are also a batch of two."""
    offsets = integers(device, [0, 64, 128])

    @seeded
    def dropping(*inputs):
        packed = (x.transpose(1, 2).flatten(0, 1) for x in inputs)
        return (
            tk.varlen_attention(*packed, offsets, offsets, 64, 64, dropout_p=0.5).unflatten(0, (2, 64)).transpose(1, 2)
        )

    q, k, v = qkv(device, 64, 64, B=2)
    keep = kept(dropping, q, k)
    assert_share(keep, 0.5)
    assert_share(keep[0] == keep[1], 0.5)
    assert_matches(dropping, with_dropped(keep, 0.5), q, k, v)


@gpu_only
def test_graph_replays_draw_new_masks_and_backward_follows(device):
    q, k, _ = qkv(device, 141, 64)
    v = torch.eye(64, dtype=F16, device=device).expand_as(k).clone().requires_grad_()
    q, upstream = q.detach().mul(0.25).requires_grad_(), randn(device, *q.shape)

    def step():
        output = tk.attention(q, k, v, dropout_p=0.5)
        return output.detach(), *torch.autograd.grad(output, (q, k, v), upstream)

    def expected(keep, dtype):
        inputs = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        output = with_dropped(keep, 0.5)(*inputs)
        return output, *torch.autograd.grad(output, inputs, upstream.to(dtype))

    replay, masks = captured(step), []
    for _ in range(2):
        results = replay()
        masks.append(results[0] != 0)
        for triple in zip(results, expected(masks[-1], torch.float64), expected(masks[-1], F16), strict=True):
            assert_near(*triple)
    assert_share(masks[0] == masks[1], 0.5)


@native
@pytest.mark.parametrize(("dtype", "dropout_p"), [(F16, 0.0), (F16, 0.3), (F32, 0.0)])
def test_row_with_one_key_keeps_to_the_stated_limit(device, dtype, dropout_p):
    """The gradients of the query and the key are exactly 0 here. docs/operators.md says how far from it ours may be."""
    q, k, v = qkv(device, 70, 70, dtype=dtype)
    out = tk.attention(q, k, v, window=(0, 0), dropout_p=dropout_p)
    upstream = torch.randn_like(out)
    dq, dk = torch.autograd.grad(out, (q, k), upstream)
    eps, least = (2**-20, 0) if dtype == F32 else (torch.finfo(dtype).eps, 2**-24)
    limit = eps * (upstream.double() * out).abs().sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    assert (dq.abs() <= limit * k.abs() + least).all() and (dk.abs() <= limit * q.abs() + least).all()
