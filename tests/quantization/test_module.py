import copy
import pickle

import pytest
import torch
from torch import nn

from tests.quantization.samples import assert_is_product, sample, values
from tir_kernels.quantization import QuantLinear, quantize

DRAWN = sample(24, 104, zeros=True, act_order=True)


def layer_of(drawn):
    return QuantLinear.from_weight(drawn.weight(), torch.linspace(-1, 1, 24, dtype=drawn.scales.dtype))


def test_from_linear_quantizes_a_copy():
    linear = nn.Linear(70, 5).eval().requires_grad_(False)
    options = {"bits": 8, "group_size": 32, "symmetric": False}
    layer = QuantLinear.from_linear(linear, **options)
    assert torch.equal(values(layer.weight), values(quantize(linear.weight, **options)))
    assert torch.equal(layer.bias, linear.bias) and layer.bias.data_ptr() != linear.bias.data_ptr()
    assert (layer.in_features, layer.out_features, layer.training, layer.bias.requires_grad) == (70, 5, False, False)


def test_a_4_bit_layer_holds_one_copy_of_the_codes():
    layer = QuantLinear.from_linear(nn.Linear(512, 64, bias=False, dtype=torch.float16))
    layer.load_state_dict(layer.state_dict())
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) == 64 * 512 // 2 + 64 * 4 * 2


@pytest.mark.parametrize("cast", ["to", "type"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_reaches_the_bias_and_spares_codes_and_scales(cast, dtype):
    drawn = sample(24, 104, zeros=True, act_order=True, dtype=torch.float32)
    layer = getattr(nn.Sequential(layer_of(drawn)), cast)(dtype)[0]
    assert layer.bias.dtype == layer.weight.dtype == dtype
    assert torch.equal(values(layer.weight), drawn.exact())


def test_a_cast_with_a_move_moves_every_buffer():
    layer = layer_of(DRAWN).to("meta", torch.bfloat16)
    dtypes = [torch.int32, torch.float16, torch.uint8, torch.int32]
    assert [buffer.dtype for buffer in layer.buffers() if buffer.is_meta] == dtypes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_equal_and_independent(duplicate):
    layer = layer_of(DRAWN).bfloat16()
    twin = duplicate(layer)
    layer.load_state_dict(QuantLinear(104, 24, group_size=32).state_dict())
    assert torch.equal(values(twin.weight), DRAWN.exact()) and twin.weight.dtype == torch.bfloat16
    assert torch.equal(twin.bias, layer_of(DRAWN).bias.bfloat16())


def test_assigning_another_layers_weight_ties_the_two():
    first, second = (QuantLinear(104, 24, group_size=32, dtype=torch.float16) for _ in range(2))
    second.weight = first.weight
    first.load_state_dict(layer_of(DRAWN).state_dict())
    assert torch.equal(values(second.weight), DRAWN.exact())


def test_a_pickle_does_not_depend_on_the_kernels_layout():
    layer = layer_of(DRAWN)
    pickled = pickle.dumps(layer)
    assert layer.state_dict()["codes"].numpy().tobytes() in pickled
    assert layer.weight._packed.words.numpy().tobytes() not in pickled


def test_a_meta_layer_can_be_quantized_and_copied():
    layer = copy.deepcopy(QuantLinear.from_linear(nn.Linear(70, 5, device="meta"), symmetric=False))
    assert (layer.weight.device.type, layer.weight.shape) == ("meta", (5, 70))


@pytest.mark.devices("cpu", "cuda")
def test_the_layer_computes_its_product_and_trains_its_bias(device):
    layer, input = layer_of(DRAWN).to(device), torch.randn(3, 104, dtype=torch.float16, device=device)
    output = layer(input)
    assert_is_product(output, input, DRAWN.exact(), layer.bias)
    output.sum().backward()
    assert layer.bias.grad.tolist() == [3] * 24


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_layer_compiles_to_one_graph_that_sees_a_later_load(device, dynamic):
    torch.compiler.reset()
    layer = layer_of(DRAWN).to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (3, 5):
        input = torch.randn(rows, 104, dtype=torch.float16, device=device)
        assert torch.equal(compiled(input), layer(input))
        layer.load_state_dict(layer_of(sample(24, 104, zeros=True, seed=rows)).state_dict())


@pytest.mark.devices("cpu", "cuda")
def test_the_layer_exports(device):
    layer, input = layer_of(DRAWN).to(device), torch.randn(3, 104, dtype=torch.float16, device=device)
    assert torch.equal(torch.export.export(layer, (input,)).module()(input), layer(input))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: QuantLinear(-1, 4), ValueError, "in_features is -1"),
        (lambda: QuantLinear(4, 4, bits=2), ValueError, "bits is 2"),
        (lambda: QuantLinear(4, 4, dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: QuantLinear.from_linear(nn.Conv1d(1, 1, 1)), TypeError, "linear is a Conv1d"),
        (lambda: QuantLinear.from_weight(torch.ones(4, 4)), TypeError, "weight is a Tensor"),
        (lambda: QuantLinear.from_weight(DRAWN.weight(), torch.ones(3)), ValueError, r"bias has shape \[3\]"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()
