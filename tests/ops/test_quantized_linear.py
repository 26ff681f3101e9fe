import weakref

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, far_apart, framed, randn, shifted, transposed
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_matches, assert_near, assert_quantized
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.ops import quantized

PLAIN = WeightFormat()
CONVERTERS = [(4, F16), (4, BF16), (8, F16), (8, BF16)]


def assert_product(device, m, n, k, form=PLAIN, grad=False):
    return assert_quantized(form, form.draw(n, k, device), randn(device, m, k, dtype=form.dtype, grad=grad))


def assert_every_code(device, form):
    """Rows of the identity read the weight back exactly. Each code meets each zero point and each place in a tile."""
    size, levels = max(2**form.bits, 64), 2**form.bits
    index = torch.arange(size, device=device)
    scales = torch.full((size, -(-size // 128)), 0.25, dtype=form.dtype, device=device)
    zeros = (index[:, None] % levels).to(torch.uint8).expand_as(scales) if form.zero_points else None
    codes = ((index[:, None] + index) % levels).to(torch.uint8), scales, zeros
    weight, exact = form.pack(codes), form.dequantize(codes).T
    identity = torch.eye(size, dtype=form.dtype, device=device)
    assert torch.equal(torch.cat([tk.quantized_linear(rows, weight) for rows in identity.split(16)]).double(), exact)
    assert torch.equal(tk.quantized_linear(identity[:64], weight).double(), exact[:64])


@pytest.mark.parametrize(("bits", "dtype"), CONVERTERS)
def test_converter_over_every_code_and_zero_point(device, bits, dtype):
    assert_every_code(device, WeightFormat(bits, 128, True, dtype))


@native
@pytest.mark.parametrize(("bits", "dtype"), CONVERTERS)
def test_symmetric_converter_over_every_code(device, bits, dtype):
    assert_every_code(device, WeightFormat(bits, 128, False, dtype))


@pytest.mark.parametrize("m", [1, 17, 131])
def test_few_and_many_rows(device, m):
    assert_product(device, m, 75, 424)


def test_gradient_of_the_input(device):
    assert_product(device, 24, 72, 424, grad=True)


@native
@pytest.mark.parametrize("m", [2, 8, 9, 16, 32, 33, 64, 65, 256, 700, 2100])
def test_every_range_of_rows(device, m):
    assert_product(device, m, 136, 392)


@gpu_only
@pytest.mark.parametrize("m", [1, 16, 64, 256, 2048])
def test_layer_of_a_real_size(device, m):
    assert_product(device, m, 11008, 4096, grad=True)


@gpu_only
def test_scratch_is_less_than_the_dense_weight(device):
    n, k = 8192, 28672
    codes, x = PLAIN.draw(n, k, device), torch.randn(2048, k, dtype=F16, device=device)
    weight, outputs = PLAIN.pack(codes), slice(None, None, 61)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = tk.quantized_linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before - output.nbytes < 2 * n * k
    exact = PLAIN.dequantize(codes, outputs)
    assert_near(output[:, outputs], x.double() @ exact.T, x @ exact.half().T)


@pytest.mark.parametrize("group_size", [32, 64, None])
def test_group_sizes_with_a_short_last_group(device, group_size):
    assert_product(device, 5, 40, 424, WeightFormat(group_size=group_size))


@native
@pytest.mark.parametrize(
    "form", [WeightFormat(4, 256, True), WeightFormat(8, 32, True, BF16), WeightFormat(8, None)], ids=str
)
@pytest.mark.parametrize("m", [3, 72])
def test_other_formats_with_gradients(device, form, m):
    assert_product(device, m, 40, 600, form, grad=True)


@native
@pytest.mark.parametrize(("k", "n", "group_size"), [(10944, 72, 64), (7392, 200, None), (160, 8, 32), (192, 64, 128)])
@pytest.mark.parametrize("m", [1, 17, 65])
def test_awkward_k_n_and_groups(device, m, k, n, group_size):
    assert_product(device, m, n, k, WeightFormat(group_size=group_size))


@pytest.mark.parametrize(("n", "k"), [(1, 203), (67, 1), (17, 129)])
def test_odd_n_and_k(device, n, k):
    assert_product(device, 19, n, k)


def test_deep_weight(device):
    assert_product(device, 3, 19, 4104)


@pytest.mark.parametrize("m", [3, 70])
def test_fused_bias_and_activation(device, m):
    x, bias = randn(device, m, 264, scale=0.2), randn(device, 75)
    assert_quantized(PLAIN, PLAIN.draw(75, 264, device), x, bias, activation="gelu")


@native
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("m", [8, 2104])
def test_gradients_through_bias_and_activation(device, activation, m):
    """Scales that are powers of two give exact weights, so no rounding moves a sum across ReLU's kink."""
    codes, scales, zeros = PLAIN.draw(72, 264, device)
    x, bias = randn(device, m, 264, grad=True, scale=0.2), randn(device, 72, grad=True)
    assert_quantized(PLAIN, (codes, scales.log2().round().exp2(), zeros), x, bias, activation=activation)


@native
@pytest.mark.parametrize("leading", [(), (2, 3, 4), (0,), (2, 0)], ids=str)
def test_any_leading_dimensions(device, leading):
    x, bias = randn(device, *leading, 264, grad=True), randn(device, 72, grad=True)
    assert_quantized(PLAIN, PLAIN.draw(72, 264, device), x, bias)


@pytest.mark.parametrize(
    "stored",
    [framed, transposed, lambda x: shifted(x, 1), lambda x: x[:1].expand_as(x)],
    ids=["framed", "transposed", "shifted", "expanded"],
)
def test_input_in_any_layout(device, stored):
    assert_quantized(PLAIN, PLAIN.draw(40, 200, device), stored(randn(device, 5, 200)))


def test_input_offsets_past_2_to_the_31(device):
    assert_quantized(PLAIN, PLAIN.draw(40, 200, device), far_apart(randn(device, 3, 200)))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_inputs_with_a_large_mean(device, dtype):
    """A kernel that takes the zero point out of the sum afterwards loses these to cancellation."""
    form = WeightFormat(zero_points=True, dtype=dtype)
    assert_quantized(form, form.draw(40, 1024, device), randn(device, 5, 1024, dtype=dtype) + 100)


@pytest.mark.parametrize("factor", [2**-10, 2**12, -1, 0])
def test_small_large_negative_and_zero_scales(device, factor):
    codes, scales, zeros = PLAIN.draw(40, 264, device)
    assert_quantized(PLAIN, (codes, scales * factor, zeros), randn(device, 5, 264, scale=0.25))


@pytest.mark.parametrize("factor", [2.0**126, 2.0**-110])
def test_bfloat16_scales_near_the_ends_of_their_range(device, factor):
    """The tensor cores get these integers 64 times too small. Making up for that in the scale would overflow."""
    form = WeightFormat(dtype=BF16)
    codes, scales, zeros = form.draw(40, 264, device)
    assert_quantized(form, (codes, scales * factor, zeros), randn(device, 5, 264, dtype=BF16, scale=2**-6))


def test_nan_stays_in_its_own_row(device):
    x = randn(device, 5, 200)
    x[3, 199] = torch.nan
    (output,) = assert_quantized(PLAIN, PLAIN.draw(40, 200, device), x)
    assert output.isnan().any(1).tolist() == [False, False, False, True, False]


@native
def test_bfloat16_input_with_float16_scales(device):
    assert_quantized(PLAIN, PLAIN.draw(72, 264, device), randn(device, 8, 264, dtype=BF16, grad=True))


@native
def test_operator_takes_the_arguments_of_a_program_that_knew_no_format(device):
    codes = PLAIN.draw(72, 264, device)
    (words, scales, *_), exact = PLAIN.pack(codes)._packed, PLAIN.dequantize(codes)
    assert_matches(
        lambda x: torch.ops.tir_kernels.quantized_matmul(x, words, scales, None, None, 72, 4, 128, None),
        lambda x: x @ exact.to(x.dtype).T,
        randn(device, 8, 264, grad=True),
    )


@native
def test_autocast(device):
    codes = PLAIN.draw(72, 264, device)
    weight, exact = PLAIN.pack(codes), PLAIN.dequantize(codes)

    def under_autocast(x, bias):
        with torch.autocast(device.type, F16):
            return tk.quantized_linear(x.float(), weight, bias.float())

    inputs = randn(device, 8, 264, grad=True), randn(device, 72, grad=True)
    assert_matches(under_autocast, lambda x, bias: torch.addmm(bias, x, exact.to(x.dtype).T), *inputs)


@pytest.mark.devices("simulator")
def test_bands_of_a_dequantized_weight_do_not_pile_up(device, monkeypatch):
    alive, counts, dequantized = weakref.WeakSet(), [], quantized.dequantized

    def watched(*arguments):
        counts.append(len(alive))
        band = dequantized(*arguments)
        alive.add(band.untyped_storage())
        return band

    monkeypatch.setattr(quantized, "SCRATCH_ELEMENTS", 256 * 128)
    monkeypatch.setattr(quantized, "dequantized", watched)
    tk.quantized_linear(randn(device, 385, 128), PLAIN.pack(PLAIN.draw(1024, 128, device)))
    assert counts == [0, 1, 1, 1]
