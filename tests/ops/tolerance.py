"""The one tolerance: the largest error against float64 is at most twice plain PyTorch's in that dtype, plus an ulp."""

from functools import partial

import torch

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error, evaluate, judge
from tir_kernels.bench.cases.products import matmul_precision


def assert_same(actual, expected):
    """Bit for bit, for two runs of a call that is too small for the order of atomic additions to vary."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, exact, plain=None):
    """Without `plain`, the exact values rounded once stand for it, which is the least error that it can have."""
    share = error(actual, exact, exact.to(actual.dtype) if plain is None else plain)
    assert share <= 1, f"the error is {share:.3g} times the tolerance"


def assert_results(results, formula, *inputs, **options):
    shares = judge(results, formula, inputs, options)
    assert max(shares.values()) <= 1, f"errors over the tolerance: { {k: round(x, 2) for k, x in shares.items()} }"


def assert_matches(operator, formula, *inputs, **options):
    """Checks the outputs, and the gradient of each argument that requires one. Returns them in that order."""
    results = evaluate(operator, inputs, options)
    assert_results(results, formula, *inputs, **options)
    return list(results.values())


def assert_attention(*inputs, **options):
    """Returns the output, the LSE and the gradients, which flow through both."""
    return assert_matches(partial(tk.attention, return_lse=True), reference.attention, *inputs, **options)


def assert_linear(*inputs, **options):
    return assert_matches(tk.linear, reference.linear, *inputs, **options)


def assert_one_tf32_pass(a, b):
    def plain_tf32(*pair):
        a, b = ((x.view(torch.int32) & -(2**13)).view(x.dtype) if x.dtype == torch.float32 else x for x in pair)
        return a @ b

    def ours(a, b):
        with matmul_precision("high"):
            return tk.matmul(a, b)

    return assert_matches(ours, plain_tf32, a, b)


def assert_quantized(form, codes, x, bias=None, **options):
    packed, exact = form.pack(codes), form.dequantize(codes)

    def formula(x, bias):
        return reference.linear(x, exact.to(x.dtype), bias, **options)

    return assert_matches(lambda x, bias: tk.quantized_linear(x, packed, bias, **options), formula, x, bias)


def assert_scaled(a, b, *scales_and_bias, out_dtype=torch.bfloat16):
    """The plain formula runs in float32, as the scales are. Its result is rounded to `out_dtype`."""

    def formula(*rest):
        result = reference.scaled_matmul(a, b, *rest)
        return result if result.dtype == torch.float64 else result.to(out_dtype)

    return assert_matches(partial(tk.scaled_matmul, a, b, out_dtype=out_dtype), formula, *scales_and_bias)
