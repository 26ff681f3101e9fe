"""Inputs that have broken other matrix products."""

import pytest
import torch

import tir_kernels as tk
from tests.ops.graphs import captured
from tests.ops.inputs import BF16, F16, F32, far_apart, need_memory, randn
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_linear, assert_matches, assert_near
from tir_kernels.bench import reference


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (8, 0, 16), (8, 16, 0)])
def test_empty_tensors(device, m, n, k):
    results = assert_linear(randn(device, m, k, grad=True), randn(device, n, k, grad=True))
    assert results[0].shape == (m, n) and not any(x.any() for x in results)


@native
def test_empty_batch(device):
    output, *_ = assert_matches(
        tk.matmul, torch.matmul, randn(device, 0, 8, 16, grad=True), randn(device, 16, 8, grad=True)
    )
    assert output.shape == (0, 8, 8)


@native
def test_empty_sum_still_gets_its_epilogue(device):
    a, b = randn(device, 8, 0), randn(device, 16, 0)
    assert_linear(a, b, randn(device, 16, grad=True), activation="gelu")
    assert_matches(tk.addmm, torch.addmm, randn(device, 8, 16), a, b.T, beta=2.0)


def test_columns_of_a_wider_input(device):
    assert_linear(randn(device, 5, 576)[:, :512], randn(device, 72, 512))


@native
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 67, 1), (67, 1, 35), (1, 1, 203)])
def test_sizes_of_1(device, m, n, k):
    assert_linear(randn(device, m, k), randn(device, n, k))


@native
def test_stride_0_gradient_of_a_sum(device):
    x, weight = randn(device, 40, 72, grad=True), randn(device, 24, 72, grad=True)
    tk.linear(x, weight).sum().backward()
    assert_near(x.grad, weight.double().sum(0).expand_as(x))
    assert_near(weight.grad, x.double().sum(0).expand_as(weight))


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_infinity_and_nan_reach_their_own_row_and_column(device, dtype, value):
    """3xTF32 splits an operand by a subtraction, which would turn an infinity into NaN."""
    x, weight = randn(device, 67, 72, dtype=dtype), randn(device, 35, 72, dtype=dtype)
    x[66, 71] = weight[3, 0] = value
    (output,) = assert_linear(x, weight)
    assert (~output.isfinite()).sum() == 67 + 35 - 1


@native
def test_relu_keeps_nan(device):
    x = randn(device, 40, 72)
    x[5, 5] = torch.nan
    (output,) = assert_linear(x, randn(device, 24, 72), randn(device, 24), activation="relu")
    assert output[5].isnan().all()


def test_largest_float32_does_not_round_to_infinity(device):
    x = torch.full((16, 16), torch.finfo(F32).max, device=device)
    assert_linear(x, torch.eye(16, device=device) / 2)


@pytest.mark.parametrize("k", [64, 4096], ids=["one block", "split"])
def test_partial_sums_beyond_float16(device, k):
    x, weight = torch.full((8, k), 256, dtype=F16, device=device), torch.full((8, k), 64, dtype=F16, device=device)
    weight[:, k // 2 :] = -64
    weight[:, 0] = 65
    assert (tk.linear(x, weight) == 256).all()


def test_operand_offsets_past_2_to_the_31(device):
    a, b = far_apart(randn(device, 3, 40, 72, grad=True)), far_apart(randn(device, 3, 72, 24, grad=True))
    assert_matches(tk.matmul, torch.matmul, a, b)
    assert_linear(a.detach()[:, 0], randn(device, 24, 72))


@gpu_only
def test_output_offsets_past_2_to_the_31(device):
    need_memory(device, 16)
    x, weight = randn(device, 66000, 16), randn(device, 33000, 16)
    assert_near(tk.linear(x, weight)[-130:], x[-130:].double() @ weight.double().T)


@gpu_only
@pytest.mark.parametrize(
    "shapes", [((65537, 8, 8), (65537, 8, 8)), ((65537 * 256, 8), (8, 8)), ((8, 8), (65537 * 256, 8))], ids=str
)
def test_grid_limit(device, shapes):
    need_memory(device, 16)
    a, b = (torch.randn(shape, dtype=F16, device=device) for shape in shapes)
    assert_matches(tk.matmul, torch.matmul, a, b.mT)


@gpu_only
def test_captured_split_k_linear_replays_with_new_inputs(device):
    x, weight = randn(device, 16, 32768), randn(device, 40, 32768)
    replay = captured(lambda: tk.linear(x, weight))
    for _ in range(3):
        assert_matches(lambda *_: replay(), reference.linear, x.normal_(), weight)


@gpu_only
def test_split_k_on_two_streams_at_once(device):
    inputs, weight = [randn(device, 16, 32768) for _ in range(2)], randn(device, 40, 32768)
    expected, results = [tk.linear(x, weight) for x in inputs], []
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for stream, x in zip(streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # both queues fill before either starts
            results.append([tk.linear(x, weight) for _ in range(20)])
    torch.cuda.synchronize()
    assert all(torch.equal(y, alone) for ys, alone in zip(results, expected, strict=True) for y in ys)


@native
def test_outputs_really_start_as_nan(device, poisoned):
    """If the operators allocated some other way, every other test would lose this guard and stay green."""
    x, weight = randn(device, 40, 72), randn(device, 24, 72)
    poisoned.clear()
    tk.linear(x, weight)
    assert 40 * 24 in [shape.numel() for shape in poisoned]


@native
def test_alpha_of_zero_does_not_read_the_operands(device):
    addend, a, b = randn(device, 40, 24), randn(device, 40, 72), randn(device, 24, 72).T
    a[3, 5], b[7, 9] = torch.nan, torch.inf
    assert torch.equal(tk.addmm(addend, a, b, alpha=0, beta=2), 2 * addend)


@native
def test_stride_of_a_dimension_of_size_one_means_nothing(device):
    a, b = randn(device, 16, 2)[:, ::2], randn(device, 1, 32)
    assert torch.equal(tk.matmul(a, b), a * b)
    x, weight = randn(device, 1, 8), randn(device, 4, 8, grad=True)
    tk.linear(x, weight).sum().backward()
    assert torch.equal(weight.grad, x.expand(4, 8))
