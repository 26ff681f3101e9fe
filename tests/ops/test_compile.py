"""The operators as PyTorch's compiler sees them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tir_kernels as tk
from tests.ops.calls import CALLS
from tests.ops.inputs import F16, qkv, randn, transposed
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches, assert_same
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate

pytestmark = native


@pytest.fixture(autouse=True)
def poisoned():
    """Not here: the compiler has to see PyTorch's own `empty`."""
    yield
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tir_kernels":
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name):
    function, inputs = CALLS[name](device)
    with Recorder() as forward:
        results = function(*inputs)
    output = results[0] if isinstance(results, tuple) else results
    with Recorder() as backward:
        if output.requires_grad:
            output.backward(torch.randn_like(output))
    assert forward.calls or name == "attention, no keys"

    def leaf(x):
        return x.detach().requires_grad_(x.requires_grad)

    for calls, prepare in ((forward.calls, leaf), (backward.calls, torch.Tensor.detach)):
        for operator, *arguments in calls:
            torch.library.opcheck(operator, *tree_map_only(torch.Tensor, prepare, arguments))


@pytest.mark.parametrize("name", CALLS)
def test_fullgraph_gives_eager_results(device, name):
    function, inputs = CALLS[name](device)
    compiled = torch.compile(lambda *x: function(*x), fullgraph=True, backend="aot_eager")
    assert_same(evaluate(compiled, inputs, {}), evaluate(function, inputs, {}))


@pytest.mark.parametrize("D", [64, 100])
def test_fake_and_real_strides_agree(device, D):
    """Inductor asserts the strides of each operator's outputs."""
    compiled = torch.compile(lambda *x: tk.scaled_dot_product_attention(*x), fullgraph=True, dynamic=True)
    for L in (128, 197, 1):
        q, k, v = qkv(device, L, 70, D, B=2, H=3)
        assert_matches(compiled, lambda *x: reference.attention(*x)[0], transposed(q, 1, 2), k, v)


def test_new_sizes_need_no_new_graph(device):
    def block(x, weight):
        heads = tk.linear(x, weight).unflatten(-1, (2, 64)).transpose(1, 2)
        return tk.attention(heads, heads, heads, causal="top_left")

    compiled, weight = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager"), randn(device, 128, 72)
    compiled(randn(device, 3, 40, 72), weight)
    x = randn(device, 5, 131, 72)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x, weight), block(x, weight))


def test_two_dropout_calls_are_not_merged_into_one(device):
    def twice(*inputs):
        return tk.attention(*inputs, dropout_p=0.5), tk.attention(*inputs, dropout_p=0.5)

    compiled, inputs = torch.compile(twice, fullgraph=True, backend="aot_eager"), qkv(device, 37, 40)
    torch.manual_seed(1)
    first, second = compiled(*inputs)
    torch.manual_seed(1)
    assert_same((first, second), twice(*inputs))
    assert not torch.equal(first, second)


def test_autocast_inside_a_compiled_function(device):
    def under_autocast(a, b):
        with torch.autocast(device.type, F16):
            return tk.linear(a.float(), b.float())

    compiled = torch.compile(under_autocast, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, reference.linear, randn(device, 40, 72), randn(device, 24, 72))
