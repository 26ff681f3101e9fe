"""Any layout of any argument, or of an upstream gradient, gives the result of contiguous copies.

Sizes are often 0 or 1. Tensors get any order of dimensions, gaps, offsets and broadcasts, with NaN in between. A
seed names its case.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

import tir_kernels as tk
from tests.ops.flex import documents, masking, scoring
from tests.ops.inputs import F16, F32, integers
from tests.ops.marks import cpu_only, gpu_only
from tir_kernels import runtime
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import widen
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.specs import CPU, Gemm


def size(rng, *usual):
    return rng.choices([0, 1, rng.choice(usual)], [1, 5, 8])[0]


def laid_out(rng, x, *, keep_rows=False):
    """x in a random layout. Along a dimension of stride 0 it has its first entry's values.

    With `keep_rows` the last dimension stays dense and the rest aligned, but for the strides that mean nothing.
    """
    order, unit = rng.sample(range(x.ndim), x.ndim), 8 if keep_rows else rng.choice([1, 8])
    if x.ndim and (keep_rows or rng.random() < 0.5):
        order.sort(key=lambda dim: dim != x.ndim - 1)
    strides, span = [0] * x.ndim, 1 if keep_rows else rng.choice([1, 1, 2])
    for dim in order:
        may_repeat = x.is_floating_point() and not (keep_rows and dim == x.ndim - 1)
        if not (may_repeat and rng.random() < 0.15):
            strides[dim] = span
        span = unit * (math.ceil(span * max(x.shape[dim], 1) / unit) + rng.choice([0, 0, 1]))
        if x.shape[dim] == 1:
            strides[dim] = rng.choice([0, 1, 3, span, 2**33 + 1])
    offset = unit * rng.choice([0, 0, 1, 3])
    memory = x.new_full((offset + span,), math.nan if x.is_floating_point() else 1)
    view = memory.as_strided(x.shape, strides, offset)
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    view[distinct] = x[distinct]
    return view


def small(device, *shape, dtype=F16):
    """Eighths, whose products float32 sums exactly."""
    return (torch.randint(-8, 9, shape) / 8).to(device, dtype)


def product_sizes(rng):
    return [size(rng, 8, 24) for _ in "MNK"]


def matmul(rng, device):
    (M, N, K), batch = product_sizes(rng), [size(rng, 2, 3) for _ in range(rng.randint(0, 3))]
    a, b = ([rng.choice([1, n]) for n in batch[rng.randint(0, len(batch)) :]] for _ in range(2))
    a, b = rng.choice([(*a, M, K)] * 4 + [(K,)]), rng.choice([(*b, K, N)] * 4 + [(K,)])
    return tk.matmul, torch.matmul, [small(device, *a), small(device, *b)]


def linear(rng, device):
    (M, N, K), batch = product_sizes(rng), [size(rng, 2) for _ in range(rng.randint(0, 2))]
    return tk.linear, reference.linear, [small(device, *batch, M, K), small(device, N, K), small(device, N)]


def addmm(rng, device):
    M, N, K = product_sizes(rng)
    addend = small(device, *rng.choice([(M, N), (1, N), (M, 1), (N,), (1,), ()]))
    factors = {"alpha": rng.choice([0, 1, -2]), "beta": rng.choice([0, 1, 0.5])}
    inputs = [addend, small(device, M, K), small(device, K, N)]
    return partial(tk.addmm, **factors), partial(torch.addmm, **factors), inputs


def quantized_linear(rng, device):
    form, N, K = WeightFormat(), rng.choice([1, 72]), rng.choice([1, 264])
    codes = form.draw(N, K, device)
    packed, exact = form.pack(codes), form.dequantize(codes)
    inputs = [small(device, *(size(rng, 3) for _ in range(rng.randint(0, 2))), K), small(device, N)]
    return (
        lambda x, bias: tk.quantized_linear(x, packed, bias),
        lambda x, bias: reference.linear(x, exact, bias),
        inputs,
    )


def scaled_matmul(rng, device):
    """The operands are laid out as bytes, since the test would ask for the gradient of any float."""
    M, N, K = size(rng, 8, 24), size(rng, 24, 136), size(rng, 16, 136)
    a, b = (small(device, *shape, dtype=torch.float8_e4m3fn).view(torch.uint8) for shape in ((M, K), (K, N)))
    depth, across = math.ceil(K / 128), math.ceil(N / 128)
    shapes = rng.choice([((1, 1), ()), ((M, 1), (1, N)), ((1,), (1, N)), ((M, depth), (depth, across))])

    def call(function, a, b, *rest):
        return function(a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn), *rest)

    inputs = [a, b, *(small(device, *shape, dtype=F32) for shape in shapes), small(device, N)]
    return partial(call, partial(tk.scaled_matmul, out_dtype=F16)), partial(call, reference.scaled_matmul), inputs


def grouped_matmul(rng, device):
    (M, N, K), E = product_sizes(rng), rng.choice([1, 3])
    offsets = integers(device, sorted(rng.randint(0, M) for _ in range(E)))
    return tk.grouped_matmul, reference.grouped_matmul, [small(device, M, K), small(device, E, K, N), offsets]


def moe(rng, device):
    """Quartered weights keep the sums small, since two products and a gate round on the way."""
    (T, H, width), E, k = product_sizes(rng), rng.choice([1, 3]), size(rng, 2)
    weights, ids = [small(device, E, 2 * width, H) / 4, small(device, E, H, width) / 4], torch.randint(E + 1, (T, k))
    return tk.moe, reference.moe, [small(device, T, H), *weights, ids.to(device), small(device, T, k)]


def heads(rng):
    """H, Hkv, D and Dv."""
    key_heads = rng.choice([1, 2])
    return key_heads * size(rng, 2), key_heads, *rng.choice([(64, 64), (64, 64), (33, 40), (1, 1)])


def dense_inputs(rng, device):
    (H, Hkv, D, Dv), B, L, S = heads(rng), size(rng, 2), size(rng, 9), size(rng, 16, 37)
    scores = [rng.choice([1, n]) for n in (B, H, L, S)][rng.randint(0, 4) :]
    return [small(device, *shape) for shape in ((B, H, L, D), (B, Hkv, S, D), (B, Hkv, S, Dv), scores)]


def attention(rng, device):
    q, k, v, mask = dense_inputs(rng, device)
    name, extra = rng.choice([("mask", mask), ("mask", mask > -0.5), ("sinks", small(device, q.shape[1], dtype=F32))])
    if q.shape[3] == 1:  # a head size of its own, for which one kernel is enough
        name, extra = "sinks", small(device, q.shape[1], dtype=F32)
    return (
        lambda q, k, v, x: tk.attention(q, k, v, return_lse=True, **{name: x}),
        lambda q, k, v, x: reference.attention(q, k, v, **{name: x}),
        [q, k, v, extra],
    )


def flex_attention(rng, device):
    (B, H, L, S), Hkv = (size(rng, usual) for usual in (2, 2, 9, 37)), 1
    shapes = (B, H, L, 40), (B, Hkv, S, 40), (B, Hkv, S, 40)
    inputs = [
        *(small(device, *shape) for shape in shapes),
        small(device, dtype=F32),
        small(device, 2 + H, 5, dtype=F32),
    ]
    mask_mod = masking(documents(device, B + 1, H + 1, L + S + 1, 5), prefix=2)
    mask = tk.create_block_mask(mask_mod, B, H, L, S, device)
    return (
        lambda q, k, v, *x: tk.flex_attention(q, k, v, scoring(*x), mask, enable_gqa=True, return_lse=True),
        lambda q, k, v, *x: reference.flex_attention(q, k, v, scoring(*x), mask_mod),
        inputs,
    )


def sdpa(rng, device):
    q, k, v, _ = dense_inputs(rng, device)
    inputs = [rng.choice([q, q[None]]), *rng.choice([(k, v), (k[:1], v[:1])])]
    ours = partial(tk.scaled_dot_product_attention, is_causal=True, enable_gqa=q.shape[1] > 0)
    inputs[1:] = inputs[1:] if q.shape[1] else [x[:, :0] for x in inputs[1:]]
    return ours, lambda *x: reference.attention(*x, causal="top_left")[0], inputs


def varlen_attention(rng, device):
    (H, Hkv, _, _), sequences = heads(rng), rng.randint(1, 3)
    offsets = [integers(device, [0, *(size(rng, 5, 20) for _ in range(sequences))]).cumsum(0).int() for _ in "qk"]
    queries, keys = (int(x[-1]) + rng.choice([0, 2]) for x in offsets)
    inputs = [small(device, queries, H, 64), small(device, keys, Hkv, 64), small(device, keys, Hkv, 64), *offsets]
    return lambda *x: tk.varlen_attention(*x, 20, 20, return_lse=True), reference.varlen_attention, inputs


def kvcache_attention(rng, device):
    (H, Hkv, _, _), B, L, pages = heads(rng), rng.choice([1, 2]), size(rng, 3), rng.choice([1, 3])
    lengths = integers(device, [size(rng, 16 * pages - 3) for _ in range(B)])
    if rng.random() < 0.5:
        caches, table = small(device, 2, B, Hkv, 16 * pages, 64), []
    else:
        caches, table = small(device, 2, pages, Hkv, 16, 64), [torch.randint(pages, (B, pages)).int().to(device)]

    def call(function, q, k, v, lengths, table=None):
        return tuple(x.detach() for x in function(q, k, v, lengths, block_table=table))

    inputs = [small(device, B, H, L, 64), *caches, lengths, *table]
    return (
        partial(call, partial(tk.kvcache_attention, return_lse=True)),
        partial(call, reference.kvcache_attention),
        inputs,
    )


def merge_attention(rng, device):
    rows, parts = [size(rng, 2, 5) for _ in "BHL"], rng.randint(1, 3)
    inputs = [*small(device, parts, *rows, rng.choice([1, 20])), *small(device, parts, *rows, dtype=F32)]

    def call(function, *tensors):
        return function(tensors[:parts], tensors[parts:])

    return partial(call, tk.merge_attention), partial(call, reference.merge_attention), inputs


PRODUCTS = [matmul, linear, addmm, quantized_linear, scaled_matmul, grouped_matmul, moe]
OPERATORS = [*PRODUCTS, attention, sdpa, varlen_attention, kvcache_attention, merge_attention, flex_attention]


def outputs_and_gradients(function, inputs, upstream):
    """upstream(outputs) gives their gradients."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if not outputs[0].requires_grad:
        return outputs
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, upstream(outputs), allow_unused=True, materialize_grads=True)
    return *outputs, *gradients


def compare(case, device, seed):
    """Twice, with other values in one layout: the second call is replayed."""
    keep_rows = seed % 2 == 0
    for values in range(2):
        torch.manual_seed(2 * seed + values)
        rng, upstream = random.Random(seed), []
        operator, formula, inputs = case(rng, device)
        inputs = [laid_out(rng, x, keep_rows=keep_rows).requires_grad_(x.is_floating_point()) for x in inputs]

        def draw(outputs, rng=rng, upstream=upstream):
            upstream += [laid_out(rng, small(device, *y.shape, dtype=y.dtype), keep_rows=keep_rows) for y in outputs]
            return upstream

        actual = outputs_and_gradients(operator, inputs, draw)
        with torch.no_grad():
            inferred = outputs_and_gradients(operator, inputs, None)
        exact = outputs_and_gradients(
            formula, [widen(x) for x in inputs], lambda _, u=upstream: [x.double() for x in u]
        )
        for x, expected in [*zip(actual, exact, strict=True), *zip(inferred, exact, strict=False)]:
            # A misread element is NaN or off by an eighth. Accuracy is for other tests.
            torch.testing.assert_close(x.double(), expected, rtol=2**-8, atol=2**-6)


@dataclass(frozen=True)
class AnyAlignment(runtime.Target):
    """Runs every product on the kernel for the least alignment, which saves compiling a hundred others."""

    def load(self, kernel, spec):
        if isinstance(spec, Gemm):
            spec = replace(spec, a_alignment=2, b_alignment=2)
            kernel = replace(kernel, spec=spec)
        return super().load(kernel, spec)


@cpu_only
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("case", OPERATORS)
def test_any_layout_gives_the_formulas_result(device, case, seed):
    with runtime.using(AnyAlignment(CPU, "cpu")):
        compare(case, device, seed)


@gpu_only
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("case", OPERATORS)
def test_any_layout_on_a_gpu(device, case, seed):
    compare(case, device, seed)
