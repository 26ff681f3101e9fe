import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.quantization import _quantized_conversions as conversions

from tests.quantization.samples import sample, seeded, to_words, values
from tir_kernels.quantization import QuantizedWeight, quantized_linear

any_bits = st.sampled_from([4, 8])
any_group_size = st.sampled_from([32, 64, 96, 128, 384, 512, -1, None])


def awq(drawn):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    qweight, qzeros = to_words(drawn.codes.T, 4, order), to_words(drawn.zeros.T, 4, order)
    return {"qweight": qweight, "qzeros": qzeros, "scales": drawn.scales.T, "group_size": drawn.group_size}


def compressed_tensors(drawn):
    return {
        "weight_packed": to_words(drawn.codes, drawn.bits),
        "weight_scale": drawn.scales,
        "weight_shape": torch.tensor(drawn.codes.shape),
        "weight_zero_point": None if drawn.zeros is None else to_words(drawn.zeros.T, drawn.bits).T.contiguous(),
        "bits": drawn.bits,
        "group_size": drawn.group_size,
    }


class ClaimsCuda(torch.Tensor):
    """PyTorch's reordering asks for a CUDA tensor, then works on any."""

    class Device(str):
        type = "cuda"

    device = Device("cpu")


@seeded
@given(st.integers(0, 40), st.integers(0, 80), any_bits, any_group_size, st.sampled_from([1, 2]), st.booleans())
def test_gptq(n, eighth_of_k, bits, group_size, version, act_order):
    drawn = sample(n, 8 * eighth_of_k, bits, group_size, zeros=True, act_order=act_order)
    assert torch.equal(values(QuantizedWeight.from_gptq(**drawn.gptq(version))), drawn.exact())


@seeded
@given(st.integers(0, 5), st.integers(0, 640), any_group_size)
def test_awq(eighth_of_n, k, group_size):
    drawn = sample(8 * eighth_of_n, k, 4, group_size, zeros=True)
    assert torch.equal(values(QuantizedWeight.from_awq(**awq(drawn))), drawn.exact())


@seeded
@given(st.integers(0, 40), st.integers(0, 640), any_bits, any_group_size, st.booleans(), st.booleans())
def test_compressed_tensors(n, k, bits, group_size, zeros, act_order):
    drawn = sample(n, k, bits, group_size, zeros=zeros, act_order=act_order, dtype=torch.bfloat16)
    g_idx = drawn.groups if act_order else None
    weight = QuantizedWeight.from_compressed_tensors(**compressed_tensors(drawn), weight_g_idx=g_idx)
    assert torch.equal(values(weight), drawn.exact())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("n", "k"), [(64, 64), (128, 192), (192, 128)])
def test_mixed_dtypes_undoes_pytorchs_own_reordering(bits, n, k):
    drawn = sample(n, k, bits, None)
    signed = (drawn.codes.int() - 2 ** (bits - 1)).to(torch.int8)
    stored, kind = (conversions.pack_int4_to_int8(signed), torch.quint4x2) if bits == 4 else (signed, torch.int8)
    reorder = conversions.quantized_weight_reorder_for_mixed_dtypes_linear_cutlass
    reordered = reorder(stored.as_subclass(ClaimsCuda), kind, transpose=True).as_subclass(torch.Tensor)
    assert torch.equal(values(QuantizedWeight.from_mixed_dtypes(reordered, drawn.scales[:, 0])), drawn.exact())


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("version", "zero_word"), [(1, 0x77777777), (2, 0x88888888 - 2**32)])
def test_gptq_v1_and_v2_zeros_differ_by_one(device, version, zero_word):
    qweight = torch.full((16, 64), 0x99999999 - 2**32, dtype=torch.int32, device=device)
    qzeros = torch.full((1, 8), zero_word, dtype=torch.int32, device=device)
    ones = torch.ones(1, 128, dtype=torch.float16, device=device)
    weight = QuantizedWeight.from_gptq(qweight, qzeros, ones[:, :64], group_size=128, version=version)
    assert quantized_linear(ones, weight).tolist() == [[128] * 64]


@pytest.mark.parametrize(
    ("bits", "word", "zeros"),
    [
        (4, 0x88888000 - 0x11111111, [0, 0, 0, 8, 8, 8, 8, 8]),
        (4, -0x11111111, [0] * 8),
        (8, 0x7F7F04FF, [0, 6, 128, 128]),
    ],
)
def test_gptq_v1_zero_point_of_0_borrows_from_its_neighbour(bits, word, zeros):
    """GPTQModel subtracts 0x11111111, or 0x01010101, from each whole word."""
    qweight, qzeros = torch.zeros(bits, len(zeros), dtype=torch.int32), torch.tensor([[word]], dtype=torch.int32)
    weight = QuantizedWeight.from_gptq(qweight, qzeros, torch.ones(1, len(zeros)).half(), bits=bits, group_size=32)
    assert (-values(weight)[:, 0]).tolist() == zeros


@pytest.mark.parametrize("bits", [4, 8])
def test_midpoint_zeros_and_a_sorted_g_idx_cost_nothing_at_the_call(bits):
    packed = QuantizedWeight.from_gptq(**sample(8, 64, bits).gptq())._packed
    assert packed.zeros is None and packed.permutation is None


@pytest.mark.parametrize(("given", "used"), [(96, 32), (192, 64), (512, 256), (-1, None), (600, None), (999, None)])
def test_other_group_sizes_become_one_that_the_kernels_have(given, used):
    assert QuantizedWeight.from_gptq(**sample(8, 600, 4, given).gptq()).group_size == used


DRAWN = sample(16, 64, zeros=True)
VALID = {
    "codes": {"codes": DRAWN.codes, "scales": DRAWN.scales, "zeros": DRAWN.zeros, "bits": 4, "group_size": 32},
    "gptq": DRAWN.gptq(),
    "awq": awq(DRAWN),
    "compressed_tensors": compressed_tensors(DRAWN),
    "mixed_dtypes": {"weight": torch.zeros(64, 64, dtype=torch.uint8), "scale": torch.ones(64)},
}
TENSORS = [(source, name) for source in VALID for name, value in VALID[source].items() if torch.is_tensor(value)]


def load(source, **change):
    return getattr(QuantizedWeight, f"from_{source}")(**VALID[source] | change)


@pytest.mark.parametrize(("source", "name"), TENSORS)
@pytest.mark.parametrize("spoil", [torch.Tensor.double, torch.Tensor.numpy, lambda tensor: tensor[None]])
def test_a_wrong_type_dtype_or_rank_is_refused_by_name(source, name, spoil):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        load(source, **{name: spoil(VALID[source][name])})


@pytest.mark.parametrize(("source", "name"), [pair for pair in TENSORS if "scale" in pair[1]])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_scale_that_is_not_finite_is_refused_by_name(source, name, value):
    scales = VALID[source][name].index_fill(0, torch.tensor([1]), value)
    with pytest.raises(ValueError, match=f"^{name} holds {value}"):
        load(source, **{name: scales})


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        ("codes", {"codes": DRAWN.codes.clamp(min=16)}, "codes holds 16"),
        ("codes", {"zeros": DRAWN.zeros.clamp(min=16)}, "zeros holds 16"),
        ("codes", {"scales": DRAWN.scales.T}, r"scales has shape \[2, 16\]; it must be \[16, 2\]"),
        ("codes", {"scales": DRAWN.scales.to("meta")}, "scales is on meta"),
        ("codes", {"group_size": 48}, "group_size is 48"),
        ("gptq", {"g_idx": DRAWN.groups + 1}, "g_idx holds 2"),
        ("gptq", {"g_idx": DRAWN.groups - 1}, "g_idx holds -1"),
        ("gptq", {"g_idx": DRAWN.groups * 0}, "g_idx puts 64 inputs in group 0"),
        ("gptq", {"g_idx": DRAWN.groups[1:]}, r"g_idx has shape \[63\]"),
        ("gptq", {"group_size": 16}, "group_size is 16"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"group_size": 64}, "scales has shape"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"version": 3}, "version is 3"),
        ("awq", {"qweight": VALID["gptq"]["qweight"]}, "scales has shape"),
        ("awq", {"qzeros": VALID["awq"]["qzeros"][:1]}, "qzeros has shape"),
        ("compressed_tensors", {"weight_shape": (16, 128)}, r"weight_packed, for a weight_shape of \[16, 128\]"),
        ("compressed_tensors", {"weight_shape": (16, -1)}, "weight_shape is"),
        ("compressed_tensors", {"weight_zero_point": DRAWN.zeros.int()}, "weight_zero_point has shape"),
        ("mixed_dtypes", {"scale": torch.ones(96)}, r"scale has shape \[96\]"),
        ("mixed_dtypes", {"weight": torch.zeros(32, 64, dtype=torch.uint8)}, "weight has N = 64 and K = 32"),
    ],
)
def test_tensors_that_do_not_fit_together_are_refused_by_name(source, change, message):
    with pytest.raises(ValueError, match=message):
        load(source, **change)
