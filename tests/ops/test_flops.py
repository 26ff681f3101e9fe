"""FlopCounterMode counts the operators as it counts PyTorch's own."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.calls import CALLS
from tir_kernels.bench.accuracy import evaluate

# A product takes 2MNK, and so does each operand's gradient. Attention has two products forward, and five backward.
FLOPS = {
    "matmul": 3 * 2 * (2 * 3 * 40) * 24 * 72,
    "linear": 3 * 2 * 16 * 24 * 72,
    "addmm": 2 * 2 * 40 * 24 * 72,
    "quantized": 2 * 2 * 8 * 72 * 264,
    "scaled": 3 * 2 * 24 * 40 * 272,
    "sdpa, transposed": 7 * 2 * (2 * 37 * 40) * 64,
    "varlen": 7 * 2 * 2 * (13 * 13 + 27 * 27) * 64,
    "paged": 2 * 2 * 4 * (20 + 31) * 64,
}


@pytest.mark.parametrize("name", FLOPS)
def test_flops_of_both_passes(name):
    function, inputs = CALLS[name](torch.device("cpu"))
    with FlopCounterMode(display=False) as counter:
        evaluate(function, inputs, {})
    assert counter.get_total_flops() == FLOPS[name]


def test_modules_that_are_imported_later_are_extended_too():
    program = """
import sys, torch, tir_kernels as tk
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
assert "torch.utils.flop_counter" not in sys.modules
x = torch.empty(1, 1, 8, 8, device="meta")
with tk.use_for_sdpa():
    from torch.nn.attention.bias import causal_lower_right
    from torch.utils.flop_counter import FlopCounterMode
    bias = causal_lower_right(8, 8)
    with FlopCounterMode(display=False) as counter:
        assert type(imported_earlier(x, x, x, bias)) is torch.Tensor
assert counter.get_flop_counts()["Global"] == {torch.ops.tir_kernels.attention: 4 * 8**3}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
