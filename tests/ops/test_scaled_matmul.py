"""The product of 8-bit floats: its scalings, its derivatives, and inputs that broke other kernels."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, far_apart, randn, transposed
from tests.ops.marks import cpu_only, gpu_only, native
from tests.ops.tolerance import assert_near, assert_same, assert_scaled
from tests.simulator import forced
from tir_kernels.bench import reference
from tir_kernels.bench.cases.scaled import scaled_operands
from tir_kernels.kinds.scaled import promoted
from tir_kernels.specs.scaled import SCALINGS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def filled(device, value, *shape, dtype=E4M3):
    return torch.full(shape, float(value), device=device).to(dtype)


def small_integers(device, rows, scaling):
    """Operands and scales whose sums float32 holds exactly, in any order."""
    a, b, *scales = scaled_operands(rows, 139, 300, scaling, device)
    return [*(x.float().round().to(E4M3) for x in (a, b)), *((8 * x).ceil() for x in scales)]


def sum_of_equal_terms(device, rows, scaling="tensor"):
    """8,192 terms of 3 / 32."""
    _, _, *scales = scaled_operands(rows, 128, 8192, scaling, device)
    a, b = filled(device, 1 / 32, rows, 8192), filled(device, 3, 128, 8192).T
    return tk.scaled_matmul(a, b, *map(torch.ones_like, scales))


@native
@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_scaling_on_a_ragged_shape(device, scaling):
    assert_scaled(*scaled_operands(13, 139, 300, scaling, device))


@pytest.mark.devices("hopper", "cuda")
def test_rows_and_biases_over_several_tiles(device):
    assert_scaled(*scaled_operands(250, 501, 300, "row", device), randn(device, 501, dtype=BF16))


@native
@pytest.mark.parametrize(
    ("dtypes", "out_dtype", "bias_dtype"),
    [((E4M3, E5M2), F16, F32), ((E5M2, E4M3), BF16, F16), ((E5M2, E5M2), F16, F16)],
)
def test_dtypes(device, dtypes, out_dtype, bias_dtype):
    operands = scaled_operands(150, 139, 300, "row", device, dtypes)
    assert_scaled(*operands, randn(device, 139, dtype=bias_dtype), out_dtype=out_dtype)


@native
@pytest.mark.parametrize("scaling", SCALINGS)
def test_float32_result_of_small_integers_is_exact(device, scaling):
    inputs = small_integers(device, 150, scaling)
    assert_same(tk.scaled_matmul(*inputs, out_dtype=F32), reference.scaled_matmul(*inputs))


@native
def test_large_product_with_scales_by_block(device):
    """Except on Hopper, its operands are converted beforehand. The second call is replayed."""
    for _ in range(2):
        assert_scaled(*scaled_operands(523, 515, 139, "block", device, (E5M2, E4M3)))


@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), pytest.param((E5M2, E4M3), marks=pytest.mark.exhaustive)])
def test_every_code_has_its_value(device, dtypes):
    """Each code meets each, subnormals, infinities and NaNs included. They take each byte of a register in turn."""
    codes, one = torch.arange(256, dtype=torch.uint8, device=device), torch.ones(1, 1, device=device)
    for k in range(4):
        a, b = (torch.nn.functional.pad(codes[:, None], (k, 15 - k)).view(dtype) for dtype in dtypes)
        actual = tk.scaled_matmul(a, b.T, one, one, out_dtype=F32)
        torch.testing.assert_close(actual, a.float()[:, k, None] * b.float()[:, k], rtol=0, atol=0, equal_nan=True)


@native
def test_one_scale_for_one_operand_and_rows_for_the_other(device):
    a, b, a_scale, b_scale = scaled_operands(24, 40, 48, "row", device)
    assert_scaled(a, b, a_scale, b_scale[0, 0])
    assert_scaled(a, b, a_scale[0], b_scale)


def test_hoppers_fp8_sums_keep_few_bits(device):
    assert (sum_of_equal_terms(device, 16) == 768).all()


@gpu_only
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("rows", [32, 640, 20000])
def test_hoppers_fp8_sums_keep_few_bits_in_any_tile(device, rows, scaling):
    assert (sum_of_equal_terms(device, rows, scaling) == 768).all()


@pytest.mark.devices("hopper")
def test_simulator_loses_those_bits_without_promotion(device):
    with forced(promoted(64, 128, warp_rows=4, staged=False)):
        assert (sum_of_equal_terms(device, 16) < 700).all()


def test_one_scale_is_not_read_as_a_rows(device):
    a, b, *_ = scaled_operands(16, 32, 32, "tensor", device)
    memory = torch.tensor([2.0, torch.nan, 3.0, *[torch.nan] * 40], device=device)
    assert_near(tk.scaled_matmul(a, b, memory[None, :1], memory[None, 2:3]), 6 * a.double() @ b.double())


def test_short_last_block_has_its_own_scales(device):
    a, weight = filled(device, 1, 4, 256), filled(device, 1, 576, 256)
    scales = torch.arange(10.0, device=device).view(5, 2)
    out = tk.scaled_matmul(a, weight.T, torch.ones(4, 2, device=device), scales.T)
    assert (out[:, 512:] == 128 * (8 + 9)).all() and (out[:, 384:512] == 128 * (6 + 7)).all()


def test_operands_with_k_first(device):
    for _ in range(2):  # the second call is replayed
        a, b, *scales = scaled_operands(16, 144, 139, "tensor", device)
        assert_scaled(transposed(a), b.contiguous(), *scales)


def test_the_scales_own_strides(device):
    a, b, *scales = scaled_operands(4, 384, 512, "block", device)
    (by_row,) = assert_scaled(a, b, *(x.contiguous() for x in scales))
    assert_same(tk.scaled_matmul(a, b, *map(transposed, scales)), by_row)


@native
def test_offsets_past_2_to_the_31(device):
    a, b, a_scale, b_scale = scaled_operands(4, 40, 256, "block", device)
    far = far_apart(a.view(torch.uint8)).view(E4M3), b, far_apart(a_scale.contiguous(), 2**29), b_scale
    assert_same(tk.scaled_matmul(*far), tk.scaled_matmul(a, b, a_scale, b_scale))


@native
@pytest.mark.parametrize("scaling", SCALINGS)
def test_gradients_of_the_scales_and_the_bias(device, scaling):
    a, b, *scales = small_integers(device, 37, scaling)
    leaves = [*(x.requires_grad_() for x in scales), randn(device, 139, dtype=BF16, grad=True)]
    upstream = randn(device, 37, 139).round()
    pair = tk.scaled_matmul(a, b, *leaves), reference.scaled_matmul(a, b, *leaves)
    assert_same(*(torch.autograd.grad(out, leaves, upstream.to(out.dtype)) for out in pair))


@cpu_only
def test_tangents(device):
    a, b, *scales = scaled_operands(37, 139, 300, "block", device)
    inputs = (*scales, randn(device, 139, dtype=F32))
    tangents = tuple(map(torch.randn_like, inputs))
    pair = partial(tk.scaled_matmul, a, b, out_dtype=F32), partial(reference.scaled_matmul, a, b)
    torch.testing.assert_close(*(torch.func.jvp(f, inputs, tangents) for f in pair), rtol=1e-4, atol=1e-4)


@cpu_only
@pytest.mark.xfail(
    torch.__version__.startswith("2.11."), reason="it cannot batch view(dtype)", raises=RuntimeError, strict=True
)
def test_vmap_over_an_operand(device):
    a, b, *scales = scaled_operands(37, 139, 300, "block", device)
    samples = torch.stack([a, scaled_operands(37, 139, 300, "block", device)[0]])
    batched = torch.vmap(lambda x: tk.scaled_matmul(x, b, *scales))(samples)
    assert_same(batched, torch.stack([tk.scaled_matmul(x, b, *scales) for x in samples]))


@cpu_only
def test_float8_operand_that_needs_a_derivative_is_refused(device):
    a, b, *scales = scaled_operands(4, 8, 16, "tensor", device)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="input needs a derivative"):
        tk.scaled_matmul(forward_ad.make_dual(a, a.clone()), b, *scales)
    with pytest.raises(ValueError, match="other needs a derivative"):
        tk.scaled_matmul(a, b.requires_grad_(), *scales)
    with torch.no_grad():
        assert_same(tk.scaled_matmul(a, b, *scales), tk.scaled_matmul(a, b.detach(), *scales))


@cpu_only
def test_compiles_once_for_any_number_of_rows(device, monkeypatch):
    monkeypatch.undo()  # the compiler has to see PyTorch's own `empty`
    compiled = torch.compile(tk.scaled_matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*scaled_operands(24, 264, 400, "block", device))
    operands = scaled_operands(50, 264, 400, "block", device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(*operands), tk.scaled_matmul(*operands))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("input", torch.ones(4, 300), TypeError, "input has dtype torch.float32; it must be torch.float8_e4m3fn or"),
        ("input", filled("cpu", 1, 2, 4, 300), ValueError, r"input has shape \[2, 4, 300\]; it must be a matrix"),
        ("other", filled("cpu", 1, 200, 300), ValueError, "other has shape .* a matrix of 300 rows"),
        ("other", filled("meta", 1, 300, 200), ValueError, "other is on meta"),
        ("input_scale", 2.0, TypeError, "input_scale is a float"),
        ("input_scale", torch.ones(4), ValueError, r"input_scale has shape \[4\]; .* \[4, 1\] by row, or \[4, 3\]"),
        ("other_scale", torch.ones(3, 2).half(), TypeError, "other_scale has dtype torch.float16"),
        ("other_scale", torch.ones(2, 3), ValueError, r"other_scale has shape \[2, 3\]; it must be \[3, 2\]"),
        ("other_scale", torch.ones(1, 200), ValueError, r"other_scale has shape \[1, 200\]; it must be \[3, 2\]"),
        ("bias", torch.ones(4, 200), ValueError, r"bias has shape \[4, 200\]"),
        ("out_dtype", E4M3, TypeError, "out_dtype is torch.float8_e4m3fn; it must be"),
    ],
)
def test_bad_argument_is_named(name, value, error, message):
    operands = scaled_operands(4, 200, 300, "block", "cpu")
    arguments = dict(zip(("input", "other", "input_scale", "other_scale"), operands, strict=True))
    with pytest.raises(error, match=message):
        tk.scaled_matmul(**arguments | {name: value})
