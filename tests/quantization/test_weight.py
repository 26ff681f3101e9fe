import pickle

import pytest
import torch

from tests.quantization.samples import assert_is_product, sample, values
from tir_kernels.quantization import QuantizedWeight, quantized_linear


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bits", [4, 8])
def test_dequantize_rounds_the_formula_once(dtype, bits):
    drawn = sample(19, 75, bits, zeros=True, dtype=dtype)
    result = drawn.weight().dequantize()
    assert result.dtype == dtype and result.is_contiguous()
    assert torch.equal(result, drawn.exact().to(dtype))


def test_a_weight_keeps_no_reference_to_its_arguments():
    drawn = sample(16, 32, 8, zeros=True)
    weight, exact = drawn.weight(), drawn.exact()
    for tensor in drawn[:3]:
        tensor.zero_()
    assert torch.equal(values(weight), exact)


def test_strided_codes_give_the_weight_of_contiguous_ones():
    drawn = sample(32, 64)
    views = drawn.codes.T.contiguous().T, drawn.scales.repeat_interleave(2, 1)[:, 1::2]
    assert torch.equal(values(QuantizedWeight.from_codes(*views, bits=4, group_size=32)), drawn.exact())


def test_to_moves_a_copy_and_refuses_a_cast():
    weight = sample(8, 64, zeros=True, act_order=True).weight()
    moved = weight.to("meta")
    assert (weight.device.type, moved.device.type, moved.dequantize().shape) == ("cpu", "meta", (8, 64))
    with pytest.raises(TypeError, match=r"device is torch\.float16"):
        weight.to(torch.float16)


def test_a_pickle_holds_the_plain_form():
    drawn = sample(8, 64, zeros=True, act_order=True)
    pickled = pickle.dumps(drawn.weight())
    assert b"format_version" in pickled and b"Packed" not in pickled
    assert torch.equal(values(pickle.loads(pickled)), drawn.exact())


@pytest.mark.devices("cpu", "cuda")
def test_act_order_reaches_the_product_and_its_gradient(device):
    drawn = sample(24, 104, zeros=True, act_order=True)
    input = torch.randn(2, 3, 104, dtype=torch.float16, device=device, requires_grad=True)
    output = quantized_linear(input, drawn.weight().to(device))
    assert_is_product(output, input, drawn.exact())
    upstream = torch.randn_like(output)
    assert_is_product(torch.autograd.grad(output, input, upstream)[0], upstream, drawn.exact().T)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.ones(2, 64).half()}, ValueError, r"input has shape \[2, 64\]; it must be \[\.\.\., 60\]"),
        ({"input": torch.ones(()).half()}, ValueError, r"input has shape \[\]"),
        ({"input": torch.ones(2, 60, device="meta").half()}, ValueError, "input is on device meta and weight on cpu"),
        ({"input": [1.0]}, TypeError, "input is a list"),
        ({"weight": torch.ones(8, 60)}, TypeError, "weight is a Tensor"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        quantized_linear(**{"input": torch.ones(2, 60).half(), "weight": sample(8, 60).weight()} | change)
