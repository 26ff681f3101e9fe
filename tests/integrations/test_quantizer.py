"""Quantizing while transformers loads, and what its own saving and loading make of a quantized model."""

import copy
import json
import logging
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tir_kernels as tk
from tests.integrations.models import OPTIONS, logits_of, quantized_names, small, transformers
from tests.ops.marks import native
from tests.programs import ROOT, python

AUTO = transformers.AutoModelForCausalLM
RELEASED = Path(__file__).with_name("saved_by_0.1.0")  # users have files like these: never edit them


def checkpoint(folder, family="qwen2", **changes):
    """Saves a float model, and gives it quantized."""
    model = small(family, dtype=torch.float16, **changes)
    model.save_pretrained(folder)
    return tk.quantize_model(AUTO.from_pretrained(folder), **OPTIONS)


def load(folder, **options):
    return AUTO.from_pretrained(folder, quantization_config=tk.QuantizationConfig(**OPTIONS), **options)


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


@native
@pytest.mark.parametrize(("family", "tied"), [("qwen2", False), ("qwen2", True), ("gpt2", True)])
def test_quantizing_while_loading_saving_and_loading_all_give_one_model(device, tmp_path, family, tied):
    expected = checkpoint(tmp_path / "float", family, tie_word_embeddings=tied).to(device)
    model = load(tmp_path / "float", device_map=str(device))
    model.save_pretrained(tmp_path / "quantized", max_shard_size="40KB")
    again = AUTO.from_pretrained(tmp_path / "quantized", device_map=str(device))
    for each in (model, again):
        assert_same_state(each, expected)
        assert torch.equal(logits_of(each), logits_of(expected))
        assert each.is_quantized and each.config.quantization_config == tk.QuantizationConfig(**OPTIONS)
        assert (each.lm_head.weight is each.get_input_embeddings().weight) == tied
    assert_same_state(tk.load_quantized(tmp_path / "quantized"), expected)


def test_fp8_activations_reach_every_layer_and_are_saved(tmp_path):
    small("qwen2", dtype=torch.float16).save_pretrained(tmp_path / "float")
    options = {"format": "fp8", "fp8_activations": True}
    model = AUTO.from_pretrained(tmp_path / "float", quantization_config=tk.QuantizationConfig(**options))
    tk.quantize_model(AUTO.from_pretrained(tmp_path / "float"), **options).save_pretrained(tmp_path / "quantized")
    for each in (model, AUTO.from_pretrained(tmp_path / "quantized")):
        assert [each.get_submodule(name).fp8_activations for name in quantized_names(each)] == [True] * 14
    assert "fp8_activations" not in tk.QuantizationConfig(format="fp8").to_dict()


def test_one_float_weight_is_held_at_a_time(tmp_path, monkeypatch):
    from tir_kernels.integrations.transformers import quantizer

    def quantize(weight, **options):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(weight))
        return tk.quantize(weight, **options)

    checkpoint(tmp_path)
    seen = []
    monkeypatch.setattr(quantizer, "quantize", quantize)
    assert len(quantized_names(load(tmp_path))) == len(seen) == 14


@native
@pytest.mark.parametrize(("family", "offloaded_to"), [("qwen2", "cpu"), ("qwen2", "disk"), ("gpt2", "disk")])
def test_offloaded_layers_are_quantized_run_and_saved(device, tmp_path, family, offloaded_to):
    expected = checkpoint(tmp_path / "float", family).to(device)
    blocks = next(name for name, x in expected.named_modules() if isinstance(x, torch.nn.ModuleList))
    # accelerate takes a torch.device for another place than "cpu", so it offloads to that even without a GPU.
    main = device if offloaded_to == "cpu" else str(device)
    places = {f"{expected.base_model_prefix}.{name}": main for name, _ in expected.base_model.named_children()}
    places |= {"lm_head": main, blocks: offloaded_to}

    model = load(tmp_path / "float", device_map=places, offload_folder=tmp_path / "offload")
    model.save_pretrained(tmp_path / "quantized")
    again = AUTO.from_pretrained(tmp_path / "quantized", device_map=places, offload_folder=tmp_path / "offload again")
    for each in (model, again):
        assert quantized_names(each) == quantized_names(expected)
        assert torch.equal(logits_of(each, device), logits_of(expected))
        assert {each.get_submodule(name).weight.device.type for name in quantized_names(each)} == {"meta"}


def test_an_automatic_device_map_counts_the_quantized_bytes(tmp_path):
    size = checkpoint(tmp_path, num_hidden_layers=8).get_memory_footprint()
    model = load(tmp_path, device_map="auto", max_memory={"cpu": int(1.3 * size)})
    assert {buffer.device.type for buffer in model.buffers()} == {"cpu"}
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_a_process_that_has_not_registered_us_refuses_the_folder(tmp_path):
    """Also if told to ignore sizes, as transformers' own error advises. A part leaves only its markers to stop it."""
    checkpoint(tmp_path / "float").save_pretrained(tmp_path / "quantized")
    model = small("qwen2", dtype=torch.float16)
    tk.quantize_model(model.model.layers[0], **OPTIONS)
    model.save_pretrained(tmp_path / "part")
    program = f"""
import sys
from tir_kernels import *
assert "transformers" not in sys.modules
from transformers import AutoModel, AutoModelForCausalLM
for auto in (AutoModel, AutoModelForCausalLM):
    try:
        auto.from_pretrained({str(tmp_path / "quantized")!r}, ignore_mismatched_sizes=True)
    except ValueError as error:
        print("refused" if "tir_kernels" in str(error) else error)
    try:
        auto.from_pretrained({str(tmp_path / "part")!r})
    except RuntimeError:
        print("refused")
register_transformers()
assert isinstance(AutoModel.from_pretrained({str(tmp_path / "quantized")!r}).layers[0].mlp.up_proj, QuantLinear)
"""
    assert python("-c", program).count("refused") == 4


def test_a_saved_model_takes_a_new_head(tmp_path):
    model = checkpoint(tmp_path / "float")
    model.save_pretrained(tmp_path / "quantized")
    classifier = transformers.AutoModelForSequenceClassification
    for loaded in (
        classifier.from_pretrained(tmp_path / "quantized"),
        classifier.from_pretrained(tmp_path / "float", quantization_config=tk.QuantizationConfig(**OPTIONS)),
    ):
        assert_same_state(loaded.model, model.model)
        assert type(loaded.score) is torch.nn.Linear and 0 < loaded.score.weight.std() < 1


def test_a_quantized_head_that_was_tied_comes_back_quantized(tmp_path):
    model = tk.quantize_model(small("qwen2", dtype=torch.float16, tie_word_embeddings=True), **OPTIONS, skip=())
    model.save_pretrained(tmp_path)
    loaded = AUTO.from_pretrained(tmp_path)
    assert_same_state(loaded, model)
    loaded.tie_weights()
    assert type(loaded.lm_head) is torch.nn.Linear and loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("part", ["model", "model.layers.0", "model.layers.0.mlp"])
def test_a_model_of_which_only_a_part_was_given_to_quantize_model_saves_too(tmp_path, part):
    model = small("qwen2", dtype=torch.float16)
    tk.quantize_model(model.get_submodule(part), **OPTIONS)
    model.save_pretrained(tmp_path)
    assert_same_state(tk.load_quantized(tmp_path).get_submodule(part), model.get_submodule(part))
    assert_same_state(load(tmp_path).get_submodule(part), model.get_submodule(part))


@pytest.mark.parametrize("ignore_mismatched_sizes", [False, True])
def test_a_folder_whose_config_does_not_name_us_never_gives_random_layers(tmp_path, ignore_mismatched_sizes):
    model = small("qwen2", dtype=torch.float16)
    tk.quantize_model(model.model.layers[0].mlp, **OPTIONS)
    model.save_pretrained(tmp_path)
    for folder in (tmp_path, RELEASED / "gpt_neox"):
        with pytest.raises(ValueError, match=r"such as \w+\.layers\.0\..* tk\.load_quantized"):
            AUTO.from_pretrained(folder, ignore_mismatched_sizes=ignore_mismatched_sizes)


def test_experts_that_were_spared_keep_their_implementation_through_saving(tmp_path):
    small("gpt_oss", dtype=torch.float16).save_pretrained(tmp_path / "float")
    model = AUTO.from_pretrained(tmp_path / "float")
    with pytest.warns(UserWarning, match="left in 16 bits"):
        tk.quantize_model(model, skip=["lm_head", "experts"]).save_pretrained(tmp_path / "quantized")
    loaded = AUTO.from_pretrained(tmp_path / "quantized")
    assert loaded.config._experts_implementation == model.config._experts_implementation != "tir_kernels"


def test_a_layer_under_two_names_saves_and_loads(tmp_path):
    class Sharing(transformers.Qwen2ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[1].mlp = self.model.layers[0].mlp

    model = tk.quantize_model(Sharing(small("qwen2").config).half(), **OPTIONS)
    model.save_pretrained(tmp_path)
    loaded = Sharing.from_pretrained(tmp_path)
    assert_same_state(loaded, model)
    assert loaded.model.layers[1].mlp.up_proj is loaded.model.layers[0].mlp.up_proj


def test_a_weight_that_checkpoints_name_without_its_layer_saves_and_loads(tmp_path):
    model = checkpoint(tmp_path / "float")
    model.save_pretrained(tmp_path / "quantized")
    # As a family does whose original checkpoints hold a bare parameter where transformers has a linear layer.
    loaded = AUTO.from_pretrained(tmp_path / "quantized", key_mapping={r"up_proj(?!\.weight)": "up_proj.weight"})
    assert_same_state(loaded, model)


def test_the_saved_tensors_are_a_state_dict_too(tmp_path):
    model = checkpoint(tmp_path / "float")
    model.save_pretrained(tmp_path / "quantized")
    fresh = tk.quantize_model(small("qwen2", dtype=torch.float16), **OPTIONS)
    fresh.load_state_dict(load_file(tmp_path / "quantized" / "model.safetensors"))
    assert_same_state(fresh, model)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_dequantize_gives_an_ordinary_model(tmp_path, family):
    checkpoint(tmp_path / "float", family)
    model = load(tmp_path / "float")
    expected = logits_of(model)
    model.dequantize().save_pretrained(tmp_path / "dense")
    dense = AUTO.from_pretrained(tmp_path / "dense")
    assert not quantized_names(dense) and not hasattr(dense.config, "quantization_config")
    assert (logits_of(dense) - expected).abs().max() <= 0.01 * expected.abs().max()


def test_skip_adds_to_the_head_and_the_bytes_are_reported(tmp_path, caplog):
    checkpoint(tmp_path)
    options = tk.QuantizationConfig(skip=["layers.*.mlp.[ud]*", "k_proj", "absent"])
    with caplog.at_level(logging.INFO, "tir_kernels"), pytest.warns(UserWarning) as warned:
        model = AUTO.from_pretrained(tmp_path, quantization_config=options)
    assert {name.rpartition(".")[2][0] for name in quantized_names(model)} == set("qvog")
    assert "'absent', which matches no module" in str(warned[0].message)
    assert "layers in skip" in str(warned[1].message)
    after = sum(x.nbytes for name, x in (*model.named_parameters(), *model.named_buffers()) if "inv_freq" not in name)
    assert f"({small('qwen2').num_parameters() * 2} bytes, then {after})" in caplog.text


def test_experts_that_stay_in_16_bits_are_warned_of():
    model = small("gpt_oss", dtype=torch.float16)
    with pytest.warns(UserWarning, match=r"left in 16 bits or more: .* of experts"):
        tk.quantize_model(model, skip=["lm_head", "experts"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"scales": None}, r"up_proj\.scales is missing"),
        ({"format_version": torch.tensor(2)}, r"up_proj\.format_version is 2"),
        ({"shape": torch.tensor([128, 192])}, r"up_proj\.codes has shape"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, change, named):
    checkpoint(tmp_path).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    state |= {f"model.layers.1.mlp.up_proj.{key}": tensor for key, tensor in change.items()}
    save_file({key: x.clone() for key, x in state.items() if x is not None}, tmp_path / "model.safetensors")
    for loader in (AUTO.from_pretrained, tk.load_quantized):
        with pytest.raises(ValueError, match=named):
            loader(tmp_path)


def test_a_weight_that_cannot_be_quantized_is_named(tmp_path):
    model = small("qwen2", dtype=torch.float16).requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds nan"):
        load(tmp_path)


@pytest.mark.parametrize(("change", "named"), [({"format_version": 2}, "version 2"), ({"rotation": 1}, "'rotation'")])
def test_options_of_a_later_release_are_refused(tmp_path, change, named):
    checkpoint(tmp_path).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(settings))
    for loader in (AUTO.from_pretrained, tk.load_quantized):
        with pytest.raises(ValueError, match=named):
            loader(tmp_path)


def test_the_config_is_checked_and_survives_copying():
    options = tk.QuantizationConfig(8, None, False, "mlp")
    assert isinstance(options, tk.QuantizationConfig) and options != tk.QuantizationConfig()
    assert options == copy.deepcopy(options) == pickle.loads(pickle.dumps(options))
    assert options == tk.QuantizationConfig(8, None, False, ["mlp"]).from_dict(options.to_dict())
    with pytest.raises(ValueError, match="bits is 3"):
        tk.QuantizationConfig(bits=3)


def test_a_folder_of_release_0_1_0_loads_and_saves_anew(tmp_path):
    saved = load_file(RELEASED / "gpt_neox_logits.safetensors")
    tk.load_quantized(RELEASED / "gpt_neox").save_pretrained(tmp_path)
    for model in (
        tk.load_quantized(RELEASED / "gpt_neox"),
        load(RELEASED / "gpt_neox"),
        AUTO.from_pretrained(tmp_path),
    ):
        assert len(quantized_names(model)) == 4
        model.set_attn_implementation("eager")
        torch.testing.assert_close(model(saved["input_ids"]).logits, saved["logits"], rtol=0, atol=2e-3)


def test_renamed_tensors_take_the_dtype_that_is_asked_for(tmp_path):
    checkpoint(tmp_path, "gpt_neox").save_pretrained(tmp_path)  # its head is saved as "embed_out"
    model = tk.load_quantized(tmp_path, dtype=torch.bfloat16)
    layer = model.get_submodule(quantized_names(model)[0])
    assert {x.dtype for x in model.parameters()} == {layer.weight.dtype} == {torch.bfloat16}


def test_a_state_and_a_pickle_of_release_0_1_0_load_whole():
    """That release quantized the head, having no "lm_head" to go by, and left the subclass."""
    state, nn = load_file(RELEASED / "state.safetensors"), torch.nn
    subclass = nn.modules.linear.NonDynamicallyQuantizableLinear(32, 32)
    model = nn.Sequential(nn.Embedding(24, 32), nn.Linear(32, 32), subclass, nn.Linear(32, 24)).half()
    assert quantized_names(tk.quantize_model(model, **OPTIONS)) == ["1", "2"]
    model.load_state_dict(state)
    assert all(torch.equal(model.state_dict()[key], tensor) for key, tensor in state.items() if key != "2.weight")
    assert torch.equal(model[2].weight.dequantize(), tk.quantize(state["2.weight"], **OPTIONS).dequantize())
    assert_same_state(torch.load(RELEASED / "layer.pickle", weights_only=False), model[1])


# A subclass of nn.Linear; a weight read as a tensor; infinity in the config; a layer kept in float32; projections that
# are fused on saving; a vision tower under other names; tied linear layers.
SAMPLE = ["falcon", "mamba", "mamba2", "t5", "nomic_bert", "llava", "zamba"]


@pytest.mark.parametrize("family", SAMPLE)
def test_a_sample_of_the_sweep_over_all_families(family, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "models")
    from quantize_families import check

    assert check(family, tmp_path) > 0
