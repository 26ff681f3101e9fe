"""Large quantized tiles scale each weight before they multiply, and on Hopper apply a gate in registers."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, randn
from tests.ops.test_experts import assert_quantized_layer, biases, layer, quantized
from tests.ops.tolerance import assert_quantized
from tests.schedules.problems import Pinned, assert_kernel_is_right
from tir_kernels import kinds, runtime
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.cli.tracing import trace
from tir_kernels.kinds.quantized import mma_tiles, wgmma_tiles
from tir_kernels.ops.quantized import spec_for
from tir_kernels.specs import CARDS, Kernel, QuantizedMatmul
from tir_kernels.specs.experts import GroupedQuantized

H100 = CARDS["H100"]
on_hopper = pytest.mark.devices("hopper", "cuda")
USUAL = [WeightFormat(zero_points=True, dtype=BF16), WeightFormat.named("mxfp4", BF16)]
OTHERS = [
    WeightFormat(4, 32, True, F16),
    *(WeightFormat(8, 64, True, dtype) for dtype in (F16, BF16)),
    *(WeightFormat.named(name, dtype) for name in ("fp8", "nf4") for dtype in (F16, BF16)),
]


@contextmanager
def in_tiles(name, spec, device):
    inner = runtime.target_of(device)
    if inner.arch != "sm_90a":
        pytest.skip("for sm_90a")
    kernel = Kernel(spec, wgmma_tiles(spec, H100, name)[name].config, "sm_90a")
    target = Pinned(inner.card, inner.arch, inner, kernel)
    with runtime.using(target, device.type):
        yield
    assert kernel.config.prescaled and kernel in target.launches


def read_back(weight, dtype, device):
    """By the rows of the identity."""
    _, scales, zeros, *_ = weight._packed
    spec = spec_for(dtype, scales.dtype, zeros is not None, False, weight.bits, weight.group_size, None, weight.format)
    with in_tiles("256 rows", spec, device):
        return tk.quantized_linear(torch.eye(weight.shape[1], dtype=dtype, device=device), weight).T


@on_hopper
@pytest.mark.parametrize("form", [*USUAL, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHERS)], ids=str)
def test_each_weight_is_its_value_times_its_scale_rounded_once(device, form):
    codes, scales, zeros = form.draw(40, 256, device)
    ones = torch.full_like(scales, 127 if form.format == "mxfp4" else 1)
    values, exact = form.dequantize((codes, ones, zeros)), form.dequantize((codes, scales, zeros))
    if form.format == "nf4":  # whose values the dtype does not hold
        exact = values.to(form.dtype).double() * scales.double().repeat_interleave(form.group_size, 1)
    assert torch.equal(read_back(form.pack((codes, scales, zeros)), form.dtype, device), exact.to(form.dtype))


@on_hopper
def test_least_and_greatest_exponents(device):
    halves = torch.full((3, 1, 16), 0x11, dtype=torch.uint8)
    weight = tk.QuantizedWeight.from_mxfp4(halves, torch.tensor([[0], [1], [254]], dtype=torch.uint8)).to(device)
    assert read_back(weight, BF16, device)[:, 0].tolist() == [2.0**-128, 2.0**-127, 2.0**126]


@pytest.mark.devices("simulator")
def test_short_groups_by_mma(device):
    spec = QuantizedMatmul("float16", group_size=32, zero_points=True)
    config = mma_tiles(spec, runtime.target_of(device).card)["32 rows, narrow"].config
    assert config.prescaled
    assert_kernel_is_right(Kernel(spec, config, "sm_80"), device)


@on_hopper
def test_gate_with_biases_and_rows_of_no_expert(device):
    inputs = layer(device, 70, width=144)
    first = GroupedQuantized("float16", "halves", "silu", bias=True, gathered=True, group_size=32, zero_points=True)
    with in_tiles("64 rows, wide", first, device):
        assert_quantized_layer(inputs, quantized(inputs), **biases(inputs))


@pytest.mark.devices("hopper")
def test_many_rows_by_scales_of_another_dtype_take_a_dequantized_copy(device):
    form = WeightFormat(group_size=64)
    codes, x = form.draw(24, 136, device), randn(device, 1030, 136, dtype=BF16)
    assert_quantized(form, codes, x)
    launched = trace(lambda: tk.quantized_linear(x, form.pack(codes)), runtime.Target(H100, "sm_90a"))
    assert [kernel.spec.operator for kernel in launched] == ["dequantize", "gemm"]


def test_scales_that_the_input_dtype_would_round_are_applied_to_the_sums():
    same = QuantizedMatmul("bfloat16", group_size=32, scale_dtype="bfloat16")
    for spec in (same, replace(same, scale_dtype="float16"), replace(same, scale_dtype="float32")):
        configs = [kernel.config for kernel in kinds.kernels_for(spec, H100, "sm_90a") if kernel.spec == spec]
        assert any(config.prescaled for config in configs) == (spec == same)
