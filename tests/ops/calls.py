"""One call of each operator, and of each path that pads or copies, for the tests of what they all promise."""

from functools import partial

import torch

import tir_kernels as tk
from tests.ops.inputs import F32, integers, qkv, randn, shifted, transposed
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.bench.cases.scaled import scaled_operands


def leaves(device, *shapes):
    return [randn(device, *shape, grad=True) for shape in shapes]


def masked(q, k, v, mask):
    return tk.attention(q, k, v, mask=mask, causal="bottom_right", return_lse=True)


def capped(q, k, v, sinks):
    return tk.attention(q, k, v, sinks=sinks, softcap=2.0, window=(20, 5))


def varlen(device):
    offsets = integers(device, [0, 13, 40])
    return tk.varlen_attention, [*leaves(device, *[(45, 2, 64)] * 3), offsets, offsets, 27, 27]


def paged(device):
    inputs = [randn(device, 2, 4, 1, 64), *randn(device, 2, 4, 2, 16, 64), integers(device, [20, 31])]
    return partial(tk.kvcache_attention, block_table=integers(device, [[3, 0], [1, 2]]), return_lse=True), inputs


def merge(device):
    inputs = leaves(device, *[(1, 2, 9, 20)] * 2) + [randn(device, 1, 2, 9, dtype=F32, grad=True) for _ in range(2)]
    return lambda a, b, lse_a, lse_b: tk.merge_attention([a, b], [lse_a, lse_b]), inputs


def quantized(device, m, k, grad):
    weight = WeightFormat().pack(WeightFormat().draw(72, k, device))
    inputs = [randn(device, m, k, grad=grad), randn(device, 72, grad=grad)]
    return lambda x, bias: tk.quantized_linear(x, weight, bias, activation="gelu"), inputs


def fp8_activations(device):
    weight = tk.quantize(randn(device, 72, 264), format="fp8")
    return lambda x, bias: tk.quantized_linear(x, weight, bias, fp8_activations=True), leaves(device, (300, 264), (72,))


def scaled(device, k, scaling, grad):
    a, b, *scales = scaled_operands(24, 40, k, scaling, device)
    inputs = [*(x.requires_grad_(grad) for x in scales), randn(device, 40, grad=grad)]
    return lambda *rest: tk.scaled_matmul(a, b, *rest), inputs


def grouped(device):
    return tk.grouped_matmul, [*leaves(device, (40, 72), (3, 72, 24)), integers(device, [5, 5, 33])]


def experts(device, tokens, grad):
    x, gate_up, down, weights = (
        randn(device, *s, grad=grad) for s in ((tokens, 24), (3, 32, 24), (3, 24, 16), (tokens, 2))
    )
    return tk.moe, [x, gate_up, down, torch.randint(4, (tokens, 2)).to(device), weights]


# Each takes a device, and gives a function and its inputs.
CALLS = {
    "matmul": lambda d: (tk.matmul, leaves(d, (2, 1, 40, 72), (3, 72, 24))),
    "matmul, unaligned": lambda d: (tk.matmul, [randn(d, 35, 67), randn(d, 19, 67).T]),
    "linear": lambda d: (partial(tk.linear, activation="gelu"), leaves(d, (2, 8, 72), (24, 72), (24,))),
    "linear, split": lambda d: (tk.linear, [randn(d, 8, 8200), randn(d, 24, 8200)]),
    "addmm": lambda d: (partial(tk.addmm, beta=0.5), [*leaves(d, (40, 24), (40, 72)), randn(d, 24, 72).T]),
    "sdpa, transposed": lambda d: (tk.scaled_dot_product_attention, [transposed(x, 1, 2) for x in qkv(d, 37, 40)]),
    "sdpa, broadcast": lambda d: (
        tk.scaled_dot_product_attention,
        leaves(d, (2, 1, 2, 9, 64), (2, 1, 40, 64), (40, 64)),
    ),
    "attention, padded": lambda d: (tk.attention, qkv(d, 37, 40, 100)),
    "attention, unaligned": lambda d: (tk.attention, [shifted(x, 1) for x in qkv(d, 37, 40)]),
    "attention, mask": lambda d: (masked, [*qkv(d, 37, 43, Hkv=1), *leaves(d, (37, 43))]),
    "attention, sinks": lambda d: (capped, [*qkv(d, 37, 40), *leaves(d, (2,))]),
    "attention, split": lambda d: (tk.attention, qkv(d, 1, 1100, grad=False)),
    "attention, no keys": lambda d: (tk.attention, qkv(d, 5, 0)),
    "varlen": varlen,
    "kvcache": lambda d: (tk.kvcache_attention, [*qkv(d, 1, 700, grad=False), integers(d, [650])]),
    "paged": paged,
    "merge": merge,
    "quantized": lambda d: quantized(d, 8, 264, grad=True),
    "quantized, padded": lambda d: quantized(d, 70, 203, grad=False),
    "fp8 activations": fp8_activations,
    "scaled": lambda d: scaled(d, 272, "block", grad=True),
    "scaled, padded": lambda d: scaled(d, 203, "row", grad=False),
    "grouped": grouped,
    "moe": lambda d: experts(d, 9, grad=True),
    "moe, one token": lambda d: experts(d, 1, grad=False),
}
