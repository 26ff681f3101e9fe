"""FP8, MXFP4 and NF4 weights: rounding, importing, saving, and the layers that hold them. No kernel runs here."""

import pickle

import pytest
import torch
from torch import nn

import tir_kernels as tk
from tests.quantization import formats
from tests.quantization.formats import FORMATS, VALUES, assert_exact
from tir_kernels.compiler.listing import spec_from_json
from tir_kernels.quantization.layout import unpack
from tir_kernels.quantization.values import scale_values
from tir_kernels.specs.formats import NAMED

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
Weight = tk.QuantizedWeight
every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
def test_values_are_the_published_ones(format):
    ours = torch.tensor(NAMED[format].values, dtype=F64)
    torch.testing.assert_close(ours, VALUES[format], rtol=1e-6, atol=0, equal_nan=True)


@every_format
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_each_weight_goes_to_the_nearest_value_and_none_is_clipped(format, dtype):
    floats = (torch.randn(2, 7, 300) * torch.logspace(-3, 3, 7)[:, None]).to(dtype)
    floats[0, 0], floats[1, 1, ::3] = 0, 0
    weight = tk.quantize(floats, format=format)
    assert (weight.format, weight.shape, weight.dtype) == (format, floats.shape, dtype)
    scales = scale_values(NAMED[format], unpack(weight._packed).scales).double()
    choices = scales.repeat_interleave(weight.group_size, -1)[..., :300, None] * VALUES[format].nan_to_num()
    least = (choices - floats[..., None]).abs().amin(-1)
    assert ((weight.dequantize(F64) - floats).abs() <= least + 1e-6 * choices.amax(-1)).all()
    assert (floats.abs() <= choices.amax(-1)).all() and not weight.dequantize()[floats == 0].any()


def test_ties_go_to_the_even_code():
    values = VALUES["fp8"][:127].float()
    ties = torch.cat([(values[1:] + values[:-1]) / 2, values[-1:]])
    ties = torch.stack([ties, -ties])
    assert torch.equal(tk.quantize(ties, format="fp8").dequantize(), ties.to(torch.float8_e4m3fn).float())
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, -0.75, 6]])
    assert tk.quantize(ties, format="mxfp4").dequantize().tolist() == [[0, 1, 1, 2, 2, 4, 4, -4, -1, 6]]


@every_format
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_largest_and_least_weights_stay_finite_and_near(format, dtype):
    limits = torch.finfo(dtype)
    floats = torch.tensor([[limits.max, -limits.max], [limits.tiny, -limits.tiny]], dtype=dtype)
    torch.testing.assert_close(tk.quantize(floats, format=format).dequantize(), floats, rtol=0.25, atol=0)


@every_format
def test_empty_and_meta_weights(format):
    for floats in (torch.ones(0, 64), torch.ones(5, 0), torch.ones(0, 3, 64), torch.ones(5, 70, device="meta")):
        assert tk.quantize(floats, format=format).dequantize().shape == floats.shape


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"format": "fp4"}, "format is 'fp4'"),
        ({"format": ["nf4"]}, "format is"),
        ({"format": "fp8", "bits": 4}, "bits, for format 'fp8', is 4"),
        ({"format": "mxfp4", "group_size": 128}, "group_size, for format 'mxfp4', is 128; it must be 32"),
        ({"format": "nf4", "symmetric": False}, "no zero points"),
    ],
)
def test_options_that_a_format_lacks_are_named(options, named):
    with pytest.raises(ValueError, match=named):
        tk.quantize(torch.ones(4, 64), **options)


def test_spec_that_no_format_has_is_named():
    row = {"operator": "quantized_matmul", "dtype": "float16", "format": "mxfp4", "group_size": 32}
    assert spec_from_json(row | {"scale_dtype": "uint8"}).format == "mxfp4"
    for wrong in (row, row | {"format": None, "scale_dtype": "uint8"}):
        with pytest.raises(ValueError, match="scale_dtype"):
            spec_from_json(wrong)


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize(
    ("shape", "block"), [((576, 256), (128, 128)), ((70, 200), (1, 32)), ((9, 700), (4, 384)), ((9, 50), (8, 50))]
)
def test_fp8_with_a_short_last_block(stack, shape, block):
    weight, scale, exact = formats.fp8((*stack, *shape), block)
    for stored in (scale, scale.mT.contiguous().mT):
        assert torch.equal(Weight.from_fp8(weight, stored, block=block).dequantize(F64), exact)


@pytest.mark.parametrize("stack", [(), (3,)])
def test_fp8_with_one_scale_or_one_a_row(stack):
    for rows, shapes in ((5, [(), (1,), (1, 1)]), (1, [(5,), (5, 1)])):
        weight, scale, exact = formats.fp8((*stack, 5, 40), (rows, 40))
        for shape in shapes:
            assert torch.equal(Weight.from_fp8(weight, scale.view((*stack, *shape))).dequantize(F64), exact)


@pytest.mark.parametrize("shape", [(5, 96), (3, 17, 64)])
def test_mxfp4_import(shape):
    blocks, scales, exact = formats.mxfp4(shape)
    weight = Weight.from_mxfp4(blocks, scales)
    assert weight.dtype == BF16 and torch.equal(weight.dequantize().double(), exact)


@pytest.mark.parametrize("block_size", [64, 128, 4096])
@pytest.mark.parametrize("shape", [(3, 50), (7, 131), (5, 96), (4, 512), (1, 1), (2, 3, 50), (2, 3, 64)])
def test_nf4_with_blocks_that_cross_rows(shape, block_size):
    packed, absmax, exact = formats.nf4(shape, block_size)
    weight = Weight.from_nf4(packed, absmax, shape, block_size=block_size)
    for each in (weight, pickle.loads(pickle.dumps(weight))):
        assert_exact(each.dequantize(), exact)


@pytest.mark.parametrize("shape", [(3, 50), (16, 128)])
def test_nf4_is_what_bitsandbytes_dequantizes(shape):
    library = pytest.importorskip("bitsandbytes.functional")
    packed, state = library.quantize_4bit(floats := torch.randn(shape), quant_type="nf4")
    expected = library.dequantize_4bit(packed, state).view(shape)
    assert torch.equal(Weight.from_nf4(packed, state.absmax, state.shape).dequantize(), expected)
    if shape[1] % 64 == 0:
        assert torch.equal(tk.quantize(floats, format="nf4").dequantize(), expected)


def test_bad_tensors_are_named():
    (weight, scale, _), (blocks, scales, _) = formats.fp8((200, 256)), formats.mxfp4((4, 64))
    packed, absmax, _ = formats.nf4((4, 64))
    for call, named in (
        (lambda: Weight.from_fp8(weight.to(torch.float8_e5m2), scale), "weight has dtype"),
        (lambda: Weight.from_fp8(torch.full((2, 2), torch.nan).to(weight.dtype), scale[0, 0]), "weight holds NaN"),
        (lambda: Weight.from_fp8(weight, scale), "without `block`"),
        (lambda: Weight.from_fp8(weight, 2.0), "scale is a float"),
        (lambda: Weight.from_fp8(weight, scale / 0, block=(128, 128)), "scale holds inf"),
        (lambda: Weight.from_fp8(weight, scale, block=(64, 128)), r"it must be \[4, 2\]"),
        (lambda: Weight.from_fp8(weight, scale, block=(128, 130)), "multiple of 32"),
        (lambda: Weight.from_fp8(weight, scale, block=128), "block is 128"),
        (lambda: Weight.from_mxfp4(blocks.flatten(1), scales), "blocks has shape"),
        (lambda: Weight.from_mxfp4(blocks, scales.float()), "scales has dtype"),
        (lambda: Weight.from_mxfp4(blocks, torch.full_like(scales, 255)), "stands for NaN"),
        (lambda: Weight.from_nf4(packed[1:], absmax, (4, 64)), "packed has 127 bytes"),
        (lambda: Weight.from_nf4(packed, absmax.byte(), (4, 64)), "absmax has dtype"),
        (lambda: Weight.from_nf4(packed, absmax, (4, 64), block_size=128), "absmax has shape"),
        (lambda: Weight.from_nf4(packed, absmax, (256,)), "shape is"),
    ):
        with pytest.raises((TypeError, ValueError), match=named):
            call()


def model(format, **options):
    return tk.quantize_model(nn.Sequential(nn.Linear(200, 24), nn.Linear(24, 72)).half(), format=format, **options)


@every_format
def test_state_loads_into_the_same_format_only(format):
    saved = model(format)
    for assign in (False, True):
        (loaded := model(format)).load_state_dict(saved.state_dict(), assign=assign)
        assert loaded[0].weight.dtype == F16 and torch.equal(loaded[0].weight, saved[0].weight)
    assert f"format='{format}'" in repr(pickle.loads(pickle.dumps(saved)))
    assert int(saved.state_dict()["0.format_version"]) == {"fp8": 11, "mxfp4": 12, "nf4": 13}[format]
    with pytest.raises(RuntimeError, match=f"format is {format} in the state and integers in the layer"):
        model(None, bits=saved[0].bits, group_size=saved[0].group_size).load_state_dict(saved.state_dict())


@every_format
def test_writing_to_a_weight(format):
    layer = tk.QuantLinear.from_linear(nn.Linear(64, 24, dtype=BF16), format=format)
    before = layer.weight.dequantize()
    layer.weight.data *= 0.5
    assert layer.weight.format == format and torch.equal(layer.weight, before / 2)
    with pytest.warns(UserWarning, match="now takes 8 bits"):
        layer.weight.data += before / 2 + 0.001
    assert (layer.weight.format, layer.weight.bits) == (None, 8)
    assert (layer.weight - before - 0.001).abs().max() < before.abs().max() / 100
