"""A layer's weight, in the hands of code that takes it for a tensor."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.ops.marks import native
from tests.quantization.samples import sample, values
from tir_kernels.quantization import QuantizedWeight, QuantLinear

DRAWN = sample(24, 104, zeros=True, act_order=True)
X = torch.linspace(-1, 1, 104 * 3, dtype=torch.float16).view(104, 3)
READS = {
    "on the left": lambda weight: weight @ X,
    "on the right": lambda weight: X.T @ weight.T,
    "in a list": lambda weight: torch.cat([weight, X.T]),
    "sliced": lambda weight: weight[:, 8:40],
    "method": lambda weight: weight.reshape(2, -1).float(),
    "data": lambda weight: weight.data.t(),
}


def layer():
    return QuantLinear.from_weight(DRAWN.weight())


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_gives_the_dequantized_values(read, mode):
    quantized = layer()
    with mode():
        result = READS[read](quantized.weight)
    assert type(result) is torch.Tensor and torch.equal(result, READS[read](DRAWN.exact().half()))
    assert quantized.bits == 4


def test_reading_is_right_under_torch_compile():
    quantized = layer()
    for read in READS.values():
        torch.compiler.reset()
        compiled = torch.compile(lambda read: read(quantized.weight), backend="eager")
        assert torch.equal(compiled(read), read(DRAWN.exact().half()))


def test_asking_about_it_dequantizes_nothing(monkeypatch):
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    weight = layer().weight
    assert isinstance(weight, torch.Tensor) and isinstance(weight, QuantizedWeight)
    assert (weight.ndim, weight.size(1), weight.numel(), len(weight), weight.is_cuda) == (2, 104, 2496, 24, False)
    assert weight.to("cpu") is weight and not weight.requires_grad


def add_to_data(linear):
    linear.weight.data += 0.01


def set_a_row(linear):
    linear.weight.data[3] = 0


def set_data(linear):
    linear.weight.data = linear.weight + 0.5


@pytest.mark.parametrize(
    "write", [add_to_data, set_a_row, set_data, lambda linear: nn.init.constant_(linear.weight, 1)]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writing_quantizes_the_layer_anew_at_8_bits(write, mode):
    quantized, plain = layer(), nn.Linear(104, 24, dtype=torch.float16)
    plain.weight.data = DRAWN.exact().half()
    with mode(), pytest.warns(UserWarning, match="now takes 8 bits"):
        write(quantized)
        write(plain)
    assert quantized.bits == 8
    expected = plain.weight.detach().clone()
    assert (values(quantized.weight) - expected).abs().max() <= expected.abs().max() / 250


@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"format": "nf4"}, {"format": "fp8"}])
def test_writing_to_a_layer_so_narrow_that_its_codes_keep_their_shape(options):
    quantized = QuantLinear.from_linear(nn.Linear(32, 24, dtype=torch.float16), **options)
    expected = quantized.weight + 0.01
    with pytest.warns(UserWarning, match="now takes 8 bits"):
        add_to_data(quantized)
    assert (quantized.bits, quantized.format) == (8, None)
    assert (values(quantized.weight) - expected).abs().max() <= expected.abs().max() / 200


def test_halving_it_keeps_the_codes():
    quantized = layer()
    quantized.weight.div_(2)
    assert quantized.bits == 4 and torch.equal(values(quantized.weight), DRAWN.exact() / 2)


def test_it_cannot_be_trained_and_a_weight_with_no_layer_cannot_be_written():
    with pytest.raises(RuntimeError, match="frozen"):
        layer().weight.requires_grad = True
    with pytest.raises(AttributeError, match="zero_"):
        DRAWN.weight().zero_()
    with pytest.raises(TypeError, match="QuantizedWeight"):
        nn.init.constant_(DRAWN.weight(), 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda weight: pickle.loads(pickle.dumps(weight))])
def test_a_copy_is_a_quantized_weight_of_its_own(duplicate):
    twin = duplicate(layer().weight)
    assert type(twin) is QuantizedWeight and torch.equal(values(twin), DRAWN.exact())


@native
def test_a_float32_input_is_rounded_to_the_layers_16_bits(device):
    quantized = QuantLinear.from_weight(DRAWN.weight(), torch.ones(24)).to(device)
    input = torch.randn(3, 104, device=device, requires_grad=True)
    output = quantized(input)
    assert output.dtype == torch.autograd.grad(output.sum(), input)[0].dtype == torch.float32
    assert torch.equal(output, quantized.half()(input.half()).float())
