"""A bad argument raises ValueError or TypeError, and the message names it."""

import pytest
import torch

import tir_kernels as tk
from tests.ops.marks import gpu_only
from tir_kernels.bench.cases import WeightFormat


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


DENSE = {"query": half(2, 4, 5, 16), "key": half(2, 2, 7, 16), "value": half(2, 2, 7, 16)}
CACHES = {"query": half(2, 4, 1, 16), "key_cache": half(2, 2, 32, 16), "value_cache": half(2, 2, 32, 16)}
GOOD = {
    "matmul": {"input": half(2, 3, 8), "other": half(2, 8, 5)},
    "linear": {"input": half(3, 8), "weight": half(5, 8), "bias": half(5)},
    "addmm": {"input": half(3, 5), "mat1": half(3, 8), "mat2": half(8, 5)},
    "attention": DENSE,
    "scaled_dot_product_attention": DENSE | {"enable_gqa": True},
    "varlen_attention": {"query": half(9, 4, 16), "key": half(9, 2, 16), "value": half(9, 2, 16)}
    | {"cu_seqlens_q": ints(3), "cu_seqlens_k": ints(3), "max_seqlen_q": 9, "max_seqlen_k": 9},
    "kvcache_attention": CACHES | {"cache_seqlens": ints(2), "block_table": ints(2, 1)},
    "merge_attention": {"outputs": [half(1, 2, 3, 8)] * 2, "lses": [torch.zeros(1, 2, 3)] * 2},
}
# The arguments that replace good ones. The message must name the first.
BAD = {
    "matmul": [
        {"other": half(2, 9, 5)},
        {"other": half(3, 8, 5)},
        {"other": half(2, 8, 5).bfloat16()},
        {"other": [1.0]},
        {"input": half()},
        {"input": half(2, 3, 8).double(), "other": half(2, 8, 5).double()},
        {"input": ints(2, 3, 8), "other": ints(2, 8, 5)},
    ],
    "linear": [
        {"weight": half(5, 9)},
        {"weight": half(2, 5, 8)},
        {"weight": half(5, 8).float()},
        {"weight": half(5, 8).to("meta")},
        {"bias": half(6)},
        {"bias": ints(5)},
        {"activation": "tanh"},
    ],
    "addmm": [{"input": half(4, 5)}, {"mat1": half(2, 3, 8)}, {"mat2": half(9, 5)}, {"alpha": "2"}, {"beta": 1j}],
    "attention": [
        {"query": half(4, 5, 16)},
        {"query": half(2, 4, 5, 1032), "key": half(2, 2, 7, 1032)},
        {name: x.double() for name, x in DENSE.items()},
        {"key": half(2, 2, 7, 24)},
        {"key": half(2, 3, 7, 16), "value": half(2, 3, 7, 16)},
        {"key": half(3, 2, 7, 16), "value": half(3, 2, 7, 16)},
        {"key": half(2, 2, 7, 16).bfloat16()},
        {"value": half(2, 2, 8, 16)},
        {"value": half(2, 2, 7, 1032)},
        {"value": None},
        {"mask": half(5, 8)},
        {"mask": half(3, 1, 5, 7)},
        {"mask": ints(5, 7)},
        {"mask": half(5, 7).bfloat16()},
        {"causal": True},
        {"causal": "lower"},
        {"window": 3},
        {"window": (1, 2, 3)},
        {"window": (-1, 0)},
        {"window": (1.5, 0)},
        {"softcap": 0.0},
        {"softcap": -1.0},
        {"softcap": float("nan")},
        {"sinks": half(2)},
        {"sinks": ints(4)},
        {"dropout_p": -0.1},
        {"dropout_p": 1.5},
        {"scale": "1"},
    ],
    "scaled_dot_product_attention": [
        {"enable_gqa": False},
        {"query": half(16)},
        {"key": half(3, 2, 7, 16)},
        {"attn_mask": half(5, 8)},
        {"attn_mask": ints(5, 7)},
        {"dropout_p": 2.0},
    ],
    "varlen_attention": [
        {"query": half(1, 9, 4, 16)},
        {"value": half(8, 2, 16)},
        {"cu_seqlens_q": ints(3).long()},
        {"cu_seqlens_q": [0, 4, 9]},
        {"cu_seqlens_q": ints(0), "cu_seqlens_k": ints(0)},
        {"cu_seqlens_k": ints(4)},
        {"cu_seqlens_k": ints(3, 1)},
        {"max_seqlen_q": -1},
        {"max_seqlen_k": 2.5},
    ],
    "kvcache_attention": [
        {"key_cache": half(2, 2, 24, 16), "value_cache": half(2, 2, 24, 16)},
        {"key_cache": half(3, 2, 32, 16), "value_cache": half(3, 2, 32, 16), "block_table": None},
        {"value_cache": half(2, 2, 16, 16)},
        {"cache_seqlens": ints(3)},
        {"cache_seqlens": ints(2).long()},
        {"block_table": ints(3, 1)},
        {"block_table": ints(2)},
        {"block_table": ints(2, 1).long()},
    ],
    "merge_attention": [
        {"outputs": [], "lses": []},
        {"outputs": [half(1, 2, 3, 8), half(1, 2, 4, 8)]},
        {"lses": [torch.zeros(1, 2, 3)]},
        {"lses": [torch.zeros(1, 2, 4)] * 2},
        {"lses": [half(1, 2, 3)] * 2},
    ],
}


def first(changes):
    return next(iter(changes))


@pytest.mark.parametrize(
    ("operator", "changes"),
    [pytest.param(name, changes, id=f"{name}-{first(changes)}-") for name, cases in BAD.items() for changes in cases],
)
def test_bad_argument_is_named(operator, changes):
    with pytest.raises((ValueError, TypeError), match=rf"\b{first(changes)}\b"):
        getattr(tk, operator)(**GOOD[operator] | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"input": half(3, 136)},
        {"input": half(3, 128).float()},
        {"weight": half(8, 128)},
        {"bias": half(9)},
        {"activation": "tanh"},
    ],
    ids=first,
)
def test_bad_argument_of_quantized_linear_is_named(changes):
    good = {"input": half(3, 128), "weight": WeightFormat().pack(WeightFormat().draw(8, 128, torch.device("cpu")))}
    with pytest.raises((ValueError, TypeError), match=rf"\b{first(changes)}\b"):
        tk.quantized_linear(**good | changes)


@gpu_only
@pytest.mark.parametrize(
    ("operator", "stray"),
    [
        ("linear", "bias"),
        ("attention", "value"),
        ("varlen_attention", "cu_seqlens_k"),
        ("kvcache_attention", "cache_seqlens"),
        ("kvcache_attention", "block_table"),
    ],
)
def test_tensor_left_on_the_cpu_is_named(device, operator, stray):
    arguments = {
        name: x.to(device) if torch.is_tensor(x) and name != stray else x for name, x in GOOD[operator].items()
    }
    with pytest.raises((ValueError, TypeError), match=stray):
        getattr(tk, operator)(**arguments)
