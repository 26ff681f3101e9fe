import copy
import logging

import pytest
import torch
from torch import nn

from tests.quantization.samples import sample, values
from tir_kernels.quantization import QuantLinear, quantize, quantize_model

KINDS = [{}, {"zeros": True}, {"act_order": True, "dtype": torch.float32}]  # weights that have different tensors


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
        (iter(["0.up_gate", "lm_head"]), {"layers.0.up_gate", "lm_head"}),
        (["layers.*.up"], {"layers.0.up", "layers.1.up"}),
        (["*_gate", "*.lm_head"], {"layers.0.up_gate", "layers.1.up_gate", "lm_head"}),
        (["layers.[1-3]"], {"layers.1.up", "layers.1.up_gate"}),
    ],
)
def test_skip_matches_whole_parts_of_a_name(skip, spared):
    assert names_of(nn.Linear, quantize_model(language_model(), skip=skip)) == spared


def test_an_entry_of_skip_that_matches_nothing_is_warned_of():
    with pytest.warns(UserWarning, match=r"skip holds 'head', 'layers\.2\.\*', which matches no module"):
        quantize_model(language_model(), skip=["head", "0.up", "layers.2.*"])


@pytest.mark.parametrize("stacked", [False, True])
def test_heads_and_routers_are_left_whatever_their_names(stacked):
    def mixture():
        listed = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        experts = nn.ParameterList([torch.ones(3, 8, 8)]) if stacked else listed
        block = nn.ModuleDict({"a": nn.Linear(8, 3), "b": experts, "c": nn.Linear(8, 8), "d": nn.Conv1d(8, 8, 1)})
        return nn.Sequential(nn.Embedding(11, 8), block, nn.Linear(8, 11))

    assert names_of(nn.Linear, quantize_model(mixture())) == {"1.a", "2"}
    assert not names_of(nn.Linear, quantize_model(mixture(), skip=()))


def test_a_float32_layer_of_a_16_bit_model_is_left():
    model = nn.Sequential(nn.Linear(64, 64).half(), nn.Linear(64, 8))
    assert names_of(nn.Linear, quantize_model(model)) == {"1"}


@pytest.mark.parametrize(
    ("forward", "plain"),
    [
        (lambda layer, x: x @ layer.weight.T + layer.bias, True),
        (lambda layer, x: x @ layer.weight.T, False),
        (lambda layer, x: nn.Linear.forward(layer, x).clamp(-1e4, 1e4), False),
        (lambda layer, x: nn.Linear.forward(layer, x.float()), False),
        (lambda layer, x: nn.functional.dropout(nn.Linear.forward(layer, x), 1e-6, layer.training), False),
        (lambda layer, x, scale=1: nn.Linear.forward(layer, x), False),
    ],
)
def test_a_subclass_is_quantized_only_if_it_is_just_a_product(forward, plain):
    model = nn.Sequential(type("Spelt", (nn.Linear,), {"forward": forward})(8, 8)).eval()
    assert isinstance(quantize_model(model)[0], QuantLinear) == plain


def test_the_bytes_are_logged_and_much_left_is_warned_of(caplog, recwarn):
    model = nn.Sequential(nn.Linear(128, 64, bias=False), nn.Linear(128, 32, bias=False)).half()
    with caplog.at_level(logging.INFO, "tir_kernels"):
        quantize_model(copy.deepcopy(model))
    assert f"({96 * 128 * 2} bytes, then {96 * (64 + 2)})" in caplog.text and not recwarn
    with pytest.warns(UserWarning, match="33% of the model is left in 16 bits or more: 8.0 KiB of layers in skip"):
        quantize_model(model, skip="1")


@pytest.mark.parametrize("held", KINDS)
@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("last", KINDS)
def test_tied_layers_both_hold_the_last_state_loaded_whole(held, first, last):
    def state(*drawn):
        return nn.Sequential(*(QuantLinear.from_weight(x.weight()) for x in drawn)).state_dict()

    model = nn.Sequential(*(nn.Linear(64, 8, bias=False, dtype=torch.float16) for _ in range(2)))
    model[1].weight = model[0].weight
    quantize_model(model, group_size=32)
    old, *new = (sample(8, 64, **kind, seed=seed) for seed, kind in enumerate((held, first, last)))
    model.load_state_dict(state(old, old))
    earlier = model[0].weight
    model.load_state_dict(state(*new))
    assert all(torch.equal(values(layer.weight), new[1].exact()) for layer in model)
    assert all(x is y for x, y in zip(model[0].buffers(), model[1].buffers(), strict=True))
    assert any(torch.equal(values(earlier), drawn.exact()) for drawn in (old, *new))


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
def test_a_parent_may_pass_the_weight_to_f_linear(device):
    model = nn.Sequential(nn.Linear(40, 8, device=device, dtype=torch.float16))
    layer = quantize_model(model, group_size=32, symmetric=False)[0]
    input = torch.randn(3, 40, dtype=torch.float16, device=device)
    assert torch.equal(nn.functional.linear(input, layer.weight, bias=layer.bias), layer(input))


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
