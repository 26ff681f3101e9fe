"""The products with FP8, MXFP4 and NF4 weights. They share the integers' main loops, so few run by default."""

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, integers, randn
from tests.ops.marks import gpu_only, native
from tests.ops.test_experts import assert_quantized_layer, biases, layer
from tests.ops.tolerance import assert_matches, assert_quantized, assert_same
from tests.quantization import formats
from tests.quantization.formats import FORMATS
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate
from tir_kernels.bench.cases import WeightFormat

exhaustive = pytest.mark.exhaustive
every_format = pytest.mark.parametrize("format", FORMATS)


def assert_every_code(device, format, dtype, rows):
    """Rows of the identity read the weight back exactly. Each code meets each place in a tile."""
    form = WeightFormat.named(format, dtype)
    size, values = max(2**form.bits, 64), formats.VALUES[format]
    codes = (torch.arange(size)[:, None] + torch.arange(size)) % len(values)
    codes = codes.masked_fill(values[codes].isnan(), 0)
    scales = torch.full((size, -(-size // form.group_size)), 0.25, dtype=dtype)
    if format == "mxfp4":
        scales = torch.full_like(scales, 125, dtype=torch.uint8)
    weight, identity = form.pack((codes.byte(), scales, None)).to(device), torch.eye(size, dtype=dtype, device=device)
    read = torch.cat([tk.quantized_linear(some, weight) for some in identity.split(rows)])
    assert torch.equal(read.cpu(), (values[codes].T / 4).to(dtype))


@pytest.mark.devices("cpu", "simulator", "cuda")
@every_format
def test_converter_over_every_code(device, format):
    assert_every_code(device, format, BF16, rows=16)


@exhaustive
@every_format
@pytest.mark.parametrize(("dtype", "rows"), [(F16, 8), (F16, 64), (BF16, 64)])
def test_converter_in_both_dtypes_and_for_more_rows(device, format, dtype, rows):
    assert_every_code(device, format, dtype, rows)


@exhaustive
@pytest.mark.sanitize
@every_format
@pytest.mark.parametrize("m", [1, 17, 131])
def test_ragged_product_and_the_gradient_of_its_input(device, format, m):
    form = WeightFormat.named(format, BF16)
    assert_quantized(form, form.draw(75, 424, device), randn(device, m, 424, dtype=BF16, grad=True))


@gpu_only
@every_format
@pytest.mark.parametrize("m", [1, 16, 64, 2048])
def test_layer_of_a_real_size(device, format, m):
    form = WeightFormat.named(format, BF16)
    assert_quantized(form, form.draw(11008, 4096, device), randn(device, m, 4096, dtype=BF16, grad=True))


@pytest.mark.devices("cpu", "simulator", "cuda")
def test_least_and_greatest_exponents(device):
    blocks = torch.full((3, 1, 16), 0x11, dtype=torch.uint8)  # all 0.5
    weight = tk.QuantizedWeight.from_mxfp4(blocks, torch.tensor([[0], [1], [254]], dtype=torch.uint8)).to(device)
    read = tk.quantized_linear(torch.eye(32, dtype=BF16, device=device)[:16], weight)
    assert read[0].tolist() == weight.dequantize()[:, 0].tolist() == [2.0**-128, 2.0**-127, 2.0**126]


def assert_imported(device, weight, exact):
    weight, exact, x = weight.to(device), exact.to(device), randn(device, 5, exact.shape[1], dtype=BF16, grad=True)
    assert_matches(lambda x: tk.quantized_linear(x, weight), lambda x: x @ exact.to(x.dtype).T, x)


@native
def test_nf4_blocks_that_cross_rows(device):
    packed, absmax, exact = formats.nf4((3, 50))
    assert_imported(device, tk.QuantizedWeight.from_nf4(packed, absmax, (3, 50)), exact)


@exhaustive
@pytest.mark.parametrize("block", [(128, 128), (1, 256)])
def test_fp8_with_float32_scales_and_a_short_last_block(device, block):
    weight, scale, exact = formats.fp8((576, 256), block)
    assert_imported(device, tk.QuantizedWeight.from_fp8(weight, scale, block=block if block[0] > 1 else None), exact)


@exhaustive
@every_format
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (70, False), (9, True)])
def test_layer_of_experts(device, format, tokens, grad):
    inputs = layer(device, tokens, dtype=BF16, grad=grad)
    options = biases(inputs) | {"interleaved": True} if format == "mxfp4" else {}  # as gpt-oss has them
    assert_quantized_layer(inputs, [tk.quantize(weight, format=format) for weight in inputs[1:3]], **options)


@native
@exhaustive
def test_grouped_product_by_nf4_blocks_that_cross_rows(device):
    packed, absmax, exact = formats.nf4((3, 24, 50))
    weight, exact = tk.QuantizedWeight.from_nf4(packed, absmax, exact.shape).to(device), exact.to(device)
    x, offsets = randn(device, 20, 50, dtype=BF16, grad=True), integers(device, [5, 5, 18])
    assert_matches(
        lambda x: tk.grouped_matmul(x, weight, offsets),
        lambda x: reference.grouped_matmul(x, exact.mT.to(x), offsets),
        x,
    )


@native
@pytest.mark.parametrize("format", ["nf4", *(pytest.param(name, marks=exhaustive) for name in ("fp8", "mxfp4"))])
def test_compiled_layer_gives_eager_results(device, format):
    linear = tk.QuantLinear.from_linear(torch.nn.Linear(128, 24, False, device, BF16), format=format)
    inputs = [randn(device, 5, 128, dtype=BF16, grad=True)]
    compiled = torch.compile(linear, fullgraph=True, backend="aot_eager")
    assert_same(evaluate(compiled, inputs, {}), evaluate(linear, inputs, {}))
    torch.compiler.reset()


@native
@exhaustive
@every_format
def test_compiled_experts_give_eager_results(device, format):
    x, *stacks, ids, weights = layer(device, 9, dtype=BF16, grad=True)
    stacks = [tk.quantize(stack, format=format) for stack in stacks]

    def experts(x, weights):
        return tk.moe(x, *stacks, ids, weights)

    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same(evaluate(compiled, [x, weights], {}), evaluate(experts, [x, weights], {}))
    torch.compiler.reset()
