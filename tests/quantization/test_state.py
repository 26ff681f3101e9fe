import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.quantization.samples import sample, seeded, values
from tir_kernels.quantization import QuantLinear


def saved(drawn):
    return QuantLinear.from_weight(drawn.weight()).state_dict()


def version_1():
    """Users have files like this one. Never edit it: add the next version's beside it."""
    return {
        "format_version": torch.tensor(1),
        "shape": torch.tensor([2, 3]),
        "bits": torch.tensor(4),
        "group_size": torch.tensor(-1),
        "codes": torch.tensor([[0x21, 0x03], [0x0F, 0x08]], dtype=torch.uint8),
        "scales": torch.tensor([[0.5], [2]], dtype=torch.float16),
        "zeros": torch.tensor([[1], [8]], dtype=torch.uint8),
        "permutation": torch.tensor([2, 0, 1], dtype=torch.int32),
        "bias": torch.tensor([1, -1], dtype=torch.float16),
    }


def test_version_1_loads_for_good():
    layer = QuantLinear(3, 2, group_size=None)
    layer.load_state_dict(version_1())
    assert values(layer.weight).tolist() == [[0.5, 1, 0], [-16, 0, 14]]
    assert layer.bias.tolist() == [1, -1]


def test_version_1_loads_for_good_with_8_bits_and_nothing_optional():
    layer = QuantLinear(33, 1, bias=False, bits=8, group_size=32)
    state = {
        "format_version": torch.tensor(1),
        "shape": torch.tensor([1, 33]),
        "bits": torch.tensor(8),
        "group_size": torch.tensor(32),
        "codes": torch.tensor([[0] + [129] * 31 + [255]], dtype=torch.uint8),
        "scales": torch.tensor([[1.0, 2.0]]),
        "zeros": torch.tensor([], dtype=torch.uint8),
        "permutation": torch.tensor([], dtype=torch.int32),
    }
    layer.load_state_dict(state)
    assert values(layer.weight).tolist() == [[-128] + [1] * 31 + [254]]


def test_version_1_is_what_is_written():
    layer = QuantLinear(3, 2, group_size=None, dtype=torch.float16)
    layer.load_state_dict(version_1())
    torch.testing.assert_close(dict(layer.state_dict()), version_1(), rtol=0, atol=0)


@seeded
@given(st.integers(0, 20), st.integers(0, 99), st.sampled_from([4, 8]), st.sampled_from([32, None]), st.booleans())
def test_any_weight_survives_safetensors(n, k, bits, group_size, zeros):
    drawn = sample(n, k, bits, group_size, zeros=zeros)
    layer = QuantLinear(k, n, bias=False, bits=bits, group_size=group_size)
    state = saved(drawn)
    layer.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert torch.equal(values(layer.weight), drawn.exact())


def test_a_model_survives_safetensors_own_model_functions(tmp_path):
    drawn = sample(5, 64)
    model = nn.Sequential(QuantLinear.from_weight(drawn.weight(), torch.arange(5.0)))
    fresh = nn.Sequential(QuantLinear(64, 5, group_size=32))
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    assert torch.equal(values(fresh[0].weight), drawn.exact()) and torch.equal(fresh[0].bias, model[0].bias)


@pytest.mark.parametrize("assign", [False, True])
def test_zero_points_permutation_and_scale_dtype_follow_the_state(assign):
    layer = QuantLinear(64, 8, bias=False, group_size=32, dtype=torch.float16)
    for drawn in (sample(8, 64, zeros=True, act_order=True, dtype=torch.float32), sample(8, 64, seed=1)):
        layer.load_state_dict(saved(drawn), assign=assign)
        assert torch.equal(values(layer.weight), drawn.exact())


def test_loading_keeps_the_addresses_that_a_cuda_graph_would_hold():
    first, second = (sample(8, 64, zeros=True, act_order=True, seed=seed) for seed in (0, 1))
    weight = first.weight()
    layer = QuantLinear.from_weight(weight)
    buffers = list(layer.buffers())
    layer.load_state_dict(saved(second))
    assert [buffer.data_ptr() for buffer in layer.buffers()] == [buffer.data_ptr() for buffer in buffers]
    assert torch.equal(values(layer.weight), second.exact()) and torch.equal(values(weight), first.exact())


def test_a_meta_layer_is_filled_by_assigning_or_after_to_empty():
    drawn = sample(8, 64, zeros=True)
    with torch.device("meta"):
        assigned, emptied = (QuantLinear(64, 8, bias=False, group_size=32) for _ in range(2))
        assert assigned.state_dict()["codes"].shape == (8, 32)
    with pytest.warns(UserWarning, match="assign=True"):
        assigned.load_state_dict(saved(drawn))
    assigned.load_state_dict(saved(drawn), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(saved(drawn))
    assert torch.equal(values(assigned.weight), drawn.exact()) and torch.equal(values(emptied.weight), drawn.exact())


@pytest.mark.parametrize("key", version_1())
def test_any_lost_key_is_reported(key):
    state = {f"0.{name}": tensor for name, tensor in version_1().items() if name != key} | {"0.extra": torch.ones(1)}
    model = nn.Sequential(QuantLinear(3, 2, group_size=None))
    assert tuple(model.load_state_dict(state, strict=False)) == ([f"0.{key}"], ["0.extra"])
    with pytest.raises(RuntimeError, match=f'Missing key.*"0.{key}"'):
        model.load_state_dict(state)


def test_an_unknown_version_is_refused_whatever_its_keys():
    with pytest.raises(RuntimeError, match="format_version is 2"):
        QuantLinear(3, 2).load_state_dict({"format_version": torch.tensor(2)}, strict=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": torch.tensor(2)}, "format_version is 2"),
        ({"shape": torch.tensor([2, 4]), "permutation": torch.arange(4)}, r"shape is \[2, 4\] in the state"),
        ({"bits": torch.tensor(8), "codes": torch.ones(2, 3, dtype=torch.uint8)}, "bits is 8 in the state and 4"),
        ({"group_size": torch.tensor(32)}, "group_size is 32 in the state and None"),
        ({"codes": torch.ones(2, 2)}, "codes has dtype torch.float32"),
        ({"scales": torch.tensor([[1], [torch.nan]])}, "scales holds nan"),
        ({"zeros": torch.tensor([[1], [16]], dtype=torch.uint8)}, "zeros holds 16"),
        ({"permutation": torch.tensor([0, 1, 1])}, "permutation must hold each of 0 to 2 once"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_name_and_not_loaded(change, message):
    model = nn.ModuleDict({"up": QuantLinear(3, 2, group_size=None)})
    with pytest.raises(RuntimeError, match=f"up.{message}"):
        model.load_state_dict({f"up.{key}": tensor for key, tensor in (version_1() | change).items()})
    assert not values(model.up.weight).any()
