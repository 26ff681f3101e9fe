"""A stack of experts is its members, side by side."""

import pickle

import pytest
import torch

import tir_kernels as tk
from tests.quantization.samples import sample
from tests.quantization.test_checkpoints import awq, compressed_tensors
from tir_kernels.quantization import rounding


@pytest.mark.parametrize("options", [{}, {"bits": 8, "group_size": None}, {"group_size": 32, "symmetric": False}])
def test_quantizing_a_stack_quantizes_each_member(monkeypatch, options):
    monkeypatch.setattr(rounding, "ROUNDED_AT_ONCE", 2 * 21 * 75)
    weights = torch.randn(5, 21, 75, dtype=torch.bfloat16)
    stack, expected = tk.quantize(weights, **options), [tk.quantize(each, **options).dequantize() for each in weights]
    assert stack.shape == weights.shape
    for each in (stack, pickle.loads(pickle.dumps(stack))):
        assert torch.equal(each.dequantize(), torch.stack(expected))


@pytest.mark.parametrize(
    ("read", "pack"),
    [
        (tk.QuantizedWeight.from_gptq, lambda drawn: drawn.gptq()),
        (tk.QuantizedWeight.from_awq, awq),
        (tk.QuantizedWeight.from_compressed_tensors, compressed_tensors),
    ],
)
def test_importers_take_a_leading_dimension_of_experts(read, pack):
    """Only some members have an act-order."""
    members = [
        sample(24, 96, zeros=True, act_order=pack not in (awq, compressed_tensors) and e == 1, seed=e) for e in range(3)
    ]
    packed = [pack(member) for member in members]
    arguments = {
        key: torch.stack([each[key] for each in packed]) if isinstance(value, torch.Tensor) else value
        for key, value in packed[0].items()
    }
    stack = read(**arguments)
    for each in (stack, pickle.loads(pickle.dumps(stack))):
        assert torch.equal(each.dequantize(torch.float64), torch.stack([member.exact() for member in members]))
    scales = next(key for key in arguments if "scale" in key)
    with pytest.raises(ValueError, match=f"stack of 3 experts, so {scales} must be"):
        read(**arguments | {scales: arguments[scales][:2]})
