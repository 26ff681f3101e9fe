import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.quantization.samples import seeded, values
from tir_kernels.quantization import quantize
from tir_kernels.quantization.checks import read_options
from tir_kernels.quantization.rounding import round_to_nearest

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
every_scheme = pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True), (8, False)])
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def errors_and_steps(weight, bits, group_size, symmetric):
    groups = torch.arange(weight.shape[1]) // (group_size or 2**30)
    steps = round_to_nearest(weight, read_options(bits, group_size, symmetric)).scales.double()[:, groups]
    return (values(quantize(weight, bits=bits, group_size=group_size, symmetric=symmetric)) - weight).abs(), steps


def assert_within_half_a_step(weight, bits, group_size, symmetric):
    errors, steps = errors_and_steps(weight, bits, group_size, symmetric)
    assert (errors <= steps * (0.5 + 2**-16)).all()  # a float32 quotient below 256 is off by at most 2^-17


@seeded
@given(
    st.integers(1, 20),
    st.integers(1, 300),
    st.sampled_from([4, 8]),
    st.sampled_from([32, 64, 128, 256, None]),
    st.booleans(),
    st.sampled_from(DTYPES),
    st.integers(-24, 12),
    st.sampled_from([-4, 0, 4]),
)
def test_every_weight_is_within_half_a_stored_step(n, k, bits, group_size, symmetric, dtype, exponent, mean):
    weight = (torch.randn(n, k, generator=torch.Generator().manual_seed(k)) + mean) * 2.0**exponent
    assert_within_half_a_step(weight.to(dtype), bits, group_size, symmetric)


@every_scheme
@every_dtype
def test_steps_are_no_wider_than_each_group_needs(bits, symmetric, dtype):
    weight = torch.randn(8, 70, generator=torch.Generator().manual_seed(0)) * torch.logspace(1, -1, 70)
    weight = weight.to(dtype)
    scales = round_to_nearest(weight, read_options(bits, 32, symmetric)).scales
    for scale, group in zip(scales.T, weight.double().split(32, dim=1), strict=True):
        width = group.amax(1).clamp(min=0) - group.amin(1).clamp(max=0)
        needed = group.abs().amax(1) / (2 ** (bits - 1) - 1) if symmetric else width / (2**bits - 1)
        assert (scale <= needed * (1 + torch.finfo(dtype).eps)).all()


@every_scheme
def test_zeros_stay_exact_alone_and_among_other_values(bits, symmetric):
    weight = torch.zeros(2, 64, dtype=torch.float16)
    weight[1, :5] = torch.tensor([0.3, -1.7, 2.2, 0.9, 5])
    assert not values(quantize(weight, bits=bits, group_size=32, symmetric=symmetric))[weight == 0].any()


@every_scheme
def test_constant_groups_lose_only_the_rounding_of_their_scale(bits, symmetric):
    weight = torch.tensor([[0.37], [-0.37], [1000], [-3]], dtype=torch.float16).expand(4, 40)
    errors, _ = errors_and_steps(weight, bits, 32, symmetric)
    assert (errors <= weight.double().abs() * torch.finfo(torch.float16).eps).all()


@every_scheme
@every_dtype
def test_subnormal_weights_do_not_get_a_scale_of_zero(bits, symmetric, dtype):
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    weight = (torch.arange(-3, 4, dtype=torch.float64) * least).to(dtype)[None]
    assert torch.equal(quantize(weight, bits=bits, symmetric=symmetric).dequantize(), weight)


@every_scheme
@every_dtype
def test_the_largest_values_do_not_overflow(bits, symmetric, dtype):
    shares = torch.empty(2000, 3, dtype=torch.float64).uniform_(-1.2, 1.2).clamp(-1, 1)
    weight = (shares * torch.finfo(dtype).max).to(dtype)
    errors, steps = errors_and_steps(weight, bits, None, symmetric)
    assert quantize(weight, bits=bits, symmetric=symmetric).dequantize().isfinite().all()
    assert (errors <= steps).all()


def test_the_largest_float16_is_kept_to_half_a_step():
    assert_within_half_a_step(torch.tensor([[65504, 3], [-65504, 3]], dtype=torch.float16), 4, None, True)


@pytest.mark.parametrize("shape", [(0, 0), (0, 40), (3, 0), (1, 1)])
@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("symmetric", [True, False])
def test_sizes_of_zero_and_one(shape, group_size, symmetric):
    weight = torch.full(shape, -120.0)
    assert torch.equal(quantize(weight, group_size=group_size, symmetric=symmetric).dequantize(), weight)


def test_a_transposed_parameter_is_read_and_left_alone():
    weight = torch.nn.Parameter(torch.randn(64, 5))
    before = weight.detach().clone()
    result = quantize(weight.T, group_size=32).dequantize()
    assert torch.equal(result, quantize(before.T.contiguous(), group_size=32).dequantize())
    assert torch.equal(weight, before) and not result.requires_grad


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.tensor([[1, torch.nan]])}, ValueError, "weight holds nan"),
        ({"weight": torch.tensor([[1, -torch.inf]])}, ValueError, "weight holds -inf"),
        ({"weight": torch.ones(4)}, ValueError, r"weight has shape \[4\]"),
        ({"weight": torch.ones(4, 4).double()}, TypeError, "weight has dtype torch.float64"),
        ({"weight": torch.ones(4, 4).to_sparse()}, TypeError, "weight has layout"),
        ({"weight": [[1.0]]}, TypeError, "weight is a list"),
        ({"bits": 3}, ValueError, "bits is 3"),
        ({"bits": 4.0}, ValueError, "bits is 4.0"),
        ({"group_size": 96}, ValueError, "group_size is 96"),
        ({"symmetric": "no"}, TypeError, "symmetric is 'no'"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"weight": torch.ones(4, 4)} | change)
