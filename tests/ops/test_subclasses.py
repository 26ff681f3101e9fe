"""Tensors that are more than their memory: CausalBias masks, nested tensors and other subclasses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

import tir_kernels as tk
from tests.ops.calls import CALLS
from tests.ops.inputs import integers, qkv, randn
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches, assert_same
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate

pytestmark = native


def switched(function):
    def call(*inputs, **options):
        with tk.use_for_sdpa():
            return (function or F.scaled_dot_product_attention)(*inputs, **options)

    return call


DROP_INS = {"directly": tk.scaled_dot_product_attention, "by name": switched(None)}
WITH_MASKS = DROP_INS | {
    "imported earlier": switched(imported_earlier),
    "attention": lambda q, k, v, mask: tk.attention(q, k, v, mask=mask),
}


@pytest.mark.parametrize("way", WITH_MASKS)
@pytest.mark.parametrize(("bias", "corner"), [(causal_lower_right, "bottom_right"), (causal_upper_left, "top_left")])
def test_causal_bias_is_causal_attention(device, way, bias, corner):
    inputs = qkv(device, 5, 12)
    actual = evaluate(lambda *x: WITH_MASKS[way](*x, bias(5, 12)), inputs, {})
    assert_same(actual, evaluate(tk.attention, inputs, {"causal": corner}))
    assert type(actual["output 0"]) is torch.Tensor


def test_causal_bias_when_compiled(device):
    inputs, bias = qkv(device, 5, 12), causal_lower_right(5, 12)
    compiled = torch.compile(lambda *x: tk.scaled_dot_product_attention(*x), backend="aot_eager")
    assert_same(compiled(*inputs, bias), tk.attention(*inputs, causal="bottom_right"))
    torch.compiler.reset()


def test_causal_bias_that_contradicts_the_call_is_refused(device):
    inputs = qkv(device, 5, 12)
    with pytest.raises(ValueError, match="attn_mask is a CausalBias for 5 queries and 11 keys"):
        tk.scaled_dot_product_attention(*inputs, causal_lower_right(5, 11))
    with pytest.raises(ValueError, match="causal must be 'bottom_right'"):
        tk.attention(*inputs, mask=causal_lower_right(5, 12), window=(2, 0))


class Doubled(torch.Tensor):
    """Stands for twice what its memory holds."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return [2 * x for x in result] if func is torch.Tensor.tolist else result


class Labelled(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "name",
    ["matmul", "linear", "addmm", "attention, mask", "attention, sinks", "varlen", "paged", "merge", "quantized"],
)
def test_a_subclass_is_refused_by_name_unless_it_means_its_memory(device, name):
    function, inputs = CALLS[name](device)
    expected = function(*inputs)
    for position in (n for n, x in enumerate(inputs) if torch.is_tensor(x)):
        before, x, after = inputs[:position], inputs[position], inputs[position + 1 :]
        with pytest.raises(TypeError, match="is a Doubled"):
            function(*before, x.as_subclass(Doubled), *after)
        torch.testing.assert_close(function(*before, x.as_subclass(Labelled), *after), expected, rtol=0, atol=0)


def test_an_operator_called_directly_refuses_it_too(device):
    x = randn(device, 8, 8)
    with pytest.raises(TypeError, match="b is a Doubled"):
        torch.ops.tir_kernels.gemm(x, x.as_subclass(Doubled), None, 1.0, 0.0, None, x.dtype)


def nested(tokens, offsets, form):
    if form == "jagged":
        return torch.nested.nested_tensor_from_jagged(tokens, offsets.long())
    if form == "strided":
        return torch.nested.as_nested_tensor(list(tokens.split(offsets.diff().tolist())))
    gaps = torch.cat([tokens.new_full((3, *tokens.shape[1:]), torch.nan), tokens])
    return torch.nested.nested_tensor_from_jagged(gaps, offsets.long() + 3, offsets.diff().long())


@pytest.mark.parametrize("way", DROP_INS)
@pytest.mark.parametrize("form", ["jagged", "jagged, with gaps", "strided"])
def test_nested_tensors_are_packed_sequences(device, form, way):
    rows, columns = integers(device, [0, 13, 14, 40]), integers(device, [0, 20, 25, 45])

    def attend(q, k, v):
        inputs = (nested(*pair, form).transpose(1, 2) for pair in ((q, rows), (k, columns), (v, columns)))
        out = DROP_INS[way](*inputs, is_causal=True, scale=0.2, enable_gqa=True)
        return torch.cat(out.transpose(1, 2).unbind())

    formula = partial(reference.varlen_attention, cu_seqlens_q=rows, cu_seqlens_k=columns, causal="top_left", scale=0.2)
    inputs = [randn(device, *shape, grad=True) for shape in ((40, 4, 64), (45, 2, 64), (45, 2, 64))]
    assert_matches(attend, lambda *x: formula(*x)[0], *inputs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("heads", [(), (2,)])
def test_jagged_result_adds_to_its_query(device, heads, compiled):
    def block(x):
        x = x.transpose(1, 2) if heads else x
        return x + tk.scaled_dot_product_attention(x, x, x)

    parts = [randn(device, length, *heads, 64) for length in (13, 27)]
    call = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    results = call(torch.nested.nested_tensor(parts, layout=torch.jagged)).unbind()
    torch.testing.assert_close(list(results), [block(x[None])[0] for x in parts])
    torch.compiler.reset()


def test_values_of_other_lengths_than_the_keys_are_refused(device):
    key, value = (nested(randn(device, 40, 64), integers(device, [0, n, 40]), "jagged") for n in (13, 14))
    with pytest.raises(ValueError, match="value"):
        tk.scaled_dot_product_attention(key, key, value)
