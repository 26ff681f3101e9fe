"""FP8 layers whose input is rounded to FP8 too."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, randn
from tests.ops.marks import cpu_only, native
from tests.ops.tolerance import assert_near, assert_same
from tir_kernels import runtime
from tir_kernels.bench import reference
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.kinds.fp8_linear import FEWEST_ROWS
from tir_kernels.ops.fp8_linear import rounded

E4M3 = torch.float8_e4m3fn
on_hopper_too = pytest.mark.devices("cpu", "hopper", "cuda")


def fp8_weight(device, n, k, group_size=128, dtype=BF16):
    """The weight, and its values in float64."""
    form = WeightFormat(8, group_size, False, dtype, "fp8")
    codes = form.draw(n, k, device)
    return form.pack(codes), form.dequantize(codes)


def as_the_layer_sees(x):
    return x.double() if runtime.target_of(x.device).arch == "sm_80" else reference.rounded_rows(x)


def assert_layer(device, m, n, k, group_size=128, dtype=BF16, **options):
    (weight, exact), bias = fp8_weight(device, n, k, group_size, dtype), randn(device, n, dtype=dtype)
    x = randn(device, m, k, dtype=dtype) * torch.logspace(-2, 1, m, device=device, dtype=dtype)[:, None]
    actual = tk.quantized_linear(x, weight, bias, fp8_activations=True, **options)
    assert_near(actual, reference.linear(as_the_layer_sees(x), exact, bias.double(), **options))


@on_hopper_too
@pytest.mark.parametrize("rows", [500, pytest.param(379, marks=pytest.mark.exhaustive)])
def test_ragged_layer(device, rows):
    for _ in range(2):  # the second call is replayed
        assert_layer(device, rows, 139, 523)


@native
@pytest.mark.parametrize("group_size", [256, None])
def test_wider_groups_in_float16_with_an_activation(device, group_size):
    assert_layer(device, 260, 72, 600, group_size, F16, activation="silu")


@pytest.mark.devices("cuda")
def test_layer_of_many_tiles(device):
    assert_layer(device, 2051, 4107, 4299)


@on_hopper_too
def test_rounding_is_pytorchs_for_every_value(device):
    """Each row reaches 448, so its scale is 1. The values are all that bfloat16 has from 2^-12 up, with every tie."""
    magnitudes = torch.arange(0x3980, 0x43E1, dtype=torch.int16).view(BF16)
    x = torch.stack([magnitudes, -magnitudes]).to(device)
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % 16))
    codes, scales = rounded(x, 1)
    in_order = codes.unflatten(1, (-1, 8, 2)).mT.flatten(1)
    assert_same((in_order, scales), (x.to(E4M3).view(torch.uint8), torch.ones_like(scales)))


@on_hopper_too
def test_zeros_infinity_and_nan_stay_in_their_own_rows(device):
    (weight, _), x = fp8_weight(device, 139, 299), randn(device, 500, 299, dtype=BF16)
    x[3], x[4, 298], x[5, 0], x[6, 7] = 0, torch.inf, torch.nan, 1e30
    out = tk.quantized_linear(x, weight, torch.zeros_like(x[0, :139]), fp8_activations=True)
    assert (out[3] == 0).all() and out[4:6].isnan().all()
    assert out[:4].isfinite().all() and out[6:].isfinite().all()


@pytest.mark.devices("cpu", "simulator")
def test_few_rows_and_ampere_keep_16_bits(device):
    rows = FEWEST_ROWS if runtime.target_of(device).arch == "sm_80" else FEWEST_ROWS - 1
    (weight, _), x = fp8_weight(device, 16, 128), randn(device, rows, 128, dtype=BF16)
    assert_same(tk.quantized_linear(x, weight, fp8_activations=True), tk.quantized_linear(x, weight))


@cpu_only
def test_gradient_passes_straight_through_the_rounding(device):
    (weight, _), x = fp8_weight(device, 72, 256), randn(device, 260, 256, dtype=BF16, grad=True)
    outputs = [tk.quantized_linear(x, weight, fp8_activations=wanted) for wanted in (True, False)]
    assert not torch.equal(*outputs)
    assert_same(*(torch.autograd.grad(out, x, torch.ones_like(out)) for out in outputs))


@cpu_only
def test_layers_and_models_keep_the_option(device):
    linear, x = nn.Linear(256, 72, dtype=BF16), randn(device, 2, 130, 256, dtype=BF16)
    layer = tk.QuantLinear.from_linear(linear, format="fp8", fp8_activations=True)
    model = tk.quantize_model(nn.Sequential(linear), format="fp8", fp8_activations=True)
    loaded = tk.QuantLinear(256, 72, format="fp8", fp8_activations=True, dtype=BF16)
    loaded.load_state_dict(layer.state_dict())
    expected = tk.quantized_linear(x, layer.weight, layer.bias, fp8_activations=True)
    for each in (layer, model, loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(each(x), expected)
    layer.fp8_activations = False
    assert not torch.equal(layer(x), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fp8_activations": True}, ValueError, "fp8_activations is True, but format is None"),
        ({"fp8_activations": True, "format": "fp8", "group_size": 64}, ValueError, "but group_size is 64"),
        ({"fp8_activations": "yes", "format": "fp8"}, TypeError, "fp8_activations is 'yes'"),
    ],
)
def test_bad_option_is_named(options, error, message):
    linear = nn.Linear(128, 16)
    with pytest.raises(error, match=message):
        tk.QuantLinear.from_linear(linear, **options)
    with pytest.raises(error, match=message):
        tk.quantize_model(nn.Sequential(linear), **options)
