import copy

import pytest
import torch
from torch import nn

from tests.quantization.samples import values
from tir_kernels.quantization import QuantLinear, quantize, quantize_model


class Conv1D(nn.Module):
    """What `quantize_model` sees of transformers' class of this name."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight, self.bias = nn.Parameter(torch.randn(nx, nf)), nn.Parameter(torch.randn(nf))


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def language_model():
    blocks = [nn.ModuleDict({"up": nn.Linear(8, 4), "up_gate": nn.Linear(8, 4)}) for _ in range(2)]
    return nn.ModuleDict({"layers": nn.ModuleList(blocks), "lm_head": nn.Linear(4, 9)})


def names_of(kind, model):
    return {name for name, module in model.named_modules(remove_duplicate=False) if type(module) is kind}


def test_layers_are_replaced_in_place_with_the_given_options():
    model = language_model().eval()
    linear, options = model.layers[1].up, {"bits": 8, "group_size": None, "symmetric": False}
    assert quantize_model(model, **options) is model
    assert names_of(nn.Linear, model) == {"lm_head"}
    layer = model.layers[1].up
    assert torch.equal(values(layer.weight), values(quantize(linear.weight, **options)))
    assert layer.bias is linear.bias and not layer.training


@pytest.mark.parametrize(
    ("skip", "spared"),
    [
        ((), set()),
        (["up"], {"layers.0.up", "layers.1.up"}),
        ("layers.1", {"layers.1.up", "layers.1.up_gate"}),
        (iter(["0.up_gate", "head", "lm_head"]), {"layers.0.up_gate", "lm_head"}),
    ],
)
def test_skip_matches_whole_parts_of_a_name(skip, spared):
    assert names_of(nn.Linear, quantize_model(language_model(), skip=skip)) == spared


def test_a_shared_layer_stays_shared_and_is_spared_under_any_of_its_names():
    shared, head = nn.Linear(8, 8), nn.Linear(8, 8)
    model = quantize_model(nn.ModuleDict({"a": shared, "b": nn.Sequential(shared, shared, head), "lm_head": head}))
    assert isinstance(model.a, QuantLinear) and model.a is model.b[0] is model.b[1]
    assert model.b[2] is model.lm_head is head


def test_tied_weights_are_stored_once_and_a_tied_embedding_is_untouched():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[2].weight = model[0].weight
    table = model[0].weight.detach().clone()
    quantize_model(model)
    assert len(list(model.buffers())) == len(list(model[1].buffers())) > 0
    assert torch.equal(model[0].weight, table) and model[1].bias is not model[2].bias


def test_conv1d_is_transposed():
    conv = Conv1D(6, 40)
    layer = quantize_model(nn.Sequential(conv), group_size=32)[0]
    assert torch.equal(values(layer.weight), values(quantize(conv.weight.T, group_size=32))) and layer.bias is conv.bias


def test_layers_with_behaviour_of_their_own_are_left_with_a_warning():
    model = nn.Sequential(Doubling(8, 8), *(nn.Linear(8, 8) for _ in range(4)))
    model[1].register_forward_hook(lambda module, inputs, output: -output)
    model[2].forward = torch.neg
    nn.utils.parametrizations.weight_norm(model[3])
    with pytest.warns(UserWarning, match="not quantized.*: 0, 1, 2, 3$"):
        quantize_model(model)
    assert names_of(QuantLinear, model) == {"4"}


def test_a_failure_names_the_layer_and_changes_nothing():
    model = language_model()
    model.layers[1].up.weight.data[0, 0] = torch.nan
    before = list(model.modules())
    with pytest.raises(ValueError, match=r"layers\.1\.up\.weight holds nan"):
        quantize_model(model)
    assert list(model.modules()) == before


def test_quantizing_again_changes_nothing():
    model = quantize_model(language_model())
    before = list(model.modules())
    assert list(quantize_model(model, bits=8).modules()) == before


def test_a_saved_model_loads_into_one_built_on_the_meta_device(tmp_path):
    model = quantize_model(language_model().half(), symmetric=False)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    with torch.device("meta"):
        fresh = quantize_model(language_model())
    fresh.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True), assign=True)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert fresh.layers[0].up.weight.dtype == torch.float16


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_pytorchs_encoder_runs_where_it_would_take_its_fused_path(device, compiled):
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=device, dtype=torch.float16)
    model = nn.TransformerEncoder(block, 1).eval()
    dense = copy.deepcopy(model)
    quantize_model(model, group_size=32, symmetric=False)
    assert names_of(QuantLinear, model) == {"layers.0.linear1", "layers.0.linear2"}
    for name in names_of(QuantLinear, model):
        dense.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize())

    input = torch.randn(2, 5, 32, dtype=torch.float16, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    output = run(input, src_key_padding_mask=padding)[~padding]
    with torch.enable_grad():  # the unfused path
        plain = dense(input, src_key_padding_mask=padding)[~padding]
        wanted = dense.double()(input.double(), src_key_padding_mask=padding)[~padding]
    ulp = torch.finfo(torch.float16).eps * wanted.abs().max()
    assert (output - wanted).abs().max() <= 2 * (plain - wanted).abs().max() + ulp


@pytest.mark.devices("cpu", "cuda")
def test_a_parent_may_pass_the_weight_to_f_linear_and_nothing_else(device):
    model = nn.Sequential(nn.Linear(40, 8, device=device, dtype=torch.float16))
    layer = quantize_model(model, group_size=32, symmetric=False)[0]
    input = torch.randn(3, 40, dtype=torch.float16, device=device)
    assert torch.equal(nn.functional.linear(input, layer.weight, bias=layer.bias), layer(input))
    with pytest.raises(TypeError, match="QuantizedWeight"):
        torch.matmul(input, layer.weight)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": nn.Linear(4, 4)}, TypeError, "QuantLinear.from_linear"),
        ({"model": "gpt2"}, TypeError, "model is a str"),
        ({"skip": [nn.Linear]}, TypeError, "skip is"),
        ({"bits": 5}, ValueError, "^bits is 5"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        quantize_model(**{"model": nn.Sequential()} | change)
