"""Checkpoints as people have them, written here by a packer that shares no code with the loader."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import tir_kernels as tk
from tests.integrations.models import padded, quantized_names, small
from tests.ops.marks import native
from tests.quantization.samples import sample
from tests.quantization.test_checkpoints import awq, compressed_tensors

WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
GROUP = {"targets": ["Linear"], "weights": WEIGHTS, "input_activations": None}
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
    "compressed": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": GROUP}},
}
PACKERS = {"gptq": lambda drawn: drawn.gptq(), "awq": awq, "compressed": compressed_tensors}


def write(folder, method, family="qwen2", *, spared=("lm_head", "embed_out", "1.mlp.up_proj"), pack=None, **changes):
    """Saves a checkpoint in three shards, and gives the float model that it stands for."""
    model = small(family, dtype=torch.float16, **changes)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for seed, (name, weight) in enumerate(sorted(tensors.items())):
        layer, _, part = name.rpartition(".")
        if part == "bias":
            tensors[name] = torch.randn_like(weight) / 8
        if weight.ndim != 2 or any(
            word in layer for word in (*spared, "embed_tokens", "embed_in", "word_embeddings", "wte", "wpe")
        ):
            continue
        flip = torch.t if family == "gpt2" else torch.clone
        drawn = sample(*flip(weight).shape, zeros=True, act_order=method == "gptq", seed=seed)
        drawn = drawn._replace(scales=drawn.scales / 4)
        tensors[name] = flip(drawn.exact()).half().contiguous()
        parts = (pack or PACKERS[method])(drawn).items()
        tensors |= {f"{layer}.{key}": x.contiguous() for key, x in parts if isinstance(x, torch.Tensor)}
    save_file(
        {name: x for name, x in tensors.items() if name.endswith((".weight", ".bias"))}, folder / "model.safetensors"
    )
    model = type(model).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    (folder / "model.safetensors").unlink()

    for name in [name for name in tensors if name.endswith(("qweight", "weight_packed"))]:
        del tensors[name.rpartition(".")[0] + ".weight"]
    shard(folder, tensors)
    configure(folder, quantization_config=CONFIGS[method])
    return model


def shard(folder, tensors):
    """A layer's tensors fall into different files."""
    places = {name: f"model-0000{n % 3 + 1}-of-00003.safetensors" for n, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({name: x.clone() for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def unshard(folder):
    tensors = {name: x.clone() for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    return tensors


def configure(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: x for key, x in settings.items() if x is not None}))


def assert_stands_for(loaded, model):
    for name, module in model.named_modules():
        ours = loaded.get_submodule(name)
        for part, expected in module.named_parameters(recurse=False):
            actual = getattr(ours, part)
            if isinstance(actual, tk.QuantizedWeight):
                actual = actual.dequantize() if isinstance(module, torch.nn.Linear) else actual.dequantize().T
            assert torch.equal(actual.cpu().float(), expected), f"{name}.{part}"


@native
@pytest.mark.parametrize("method", CONFIGS)
@torch.no_grad()
def test_sharded_with_biases_and_skipped_and_tied_layers(device, tmp_path, method):
    model = write(tmp_path, method, tie_word_embeddings=True)
    loaded = tk.load_quantized(tmp_path, device=device)
    assert_stands_for(loaded, model)
    assert len(quantized_names(loaded)) == 13 and not any(module.training for module in loaded.modules())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.config._attn_implementation == "tir_kernels" and loaded.dtype == torch.float16

    batch = padded(device, "right")
    exact = model.to(device)(**batch).logits
    plain = model.half()(**batch).logits
    assert (loaded(**batch).logits - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "bloom"])
def test_other_layouts_and_names(tmp_path, family):
    model = write(tmp_path, "gptq", family)
    assert_stands_for(tk.load_quantized(str(tmp_path)), model)


def test_quantized_head_is_not_tied(tmp_path):
    model = write(tmp_path, "gptq", spared=(), tie_word_embeddings=False)
    configure(tmp_path, tie_word_embeddings=True)
    loaded = tk.load_quantized(tmp_path)
    assert "lm_head" in quantized_names(loaded)
    assert_stands_for(loaded, model)


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_in_a_file_of_its_own(tmp_path, method, file, settings, encoding):
    model = write(tmp_path, method)
    configure(tmp_path, quantization_config=None)
    (tmp_path / file).write_text(json.dumps(settings))
    save_file(unshard(tmp_path), tmp_path / "model-4bit-32g.safetensors")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_stands_for(tk.load_quantized(tmp_path), model)


def test_gptq_version_named_only_in_the_side_file(tmp_path):
    model = write(tmp_path, "gptq", pack=lambda drawn: drawn.gptq(version=2))
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert_stands_for(tk.load_quantized(tmp_path), model)


def test_settings_that_differ_by_layer(tmp_path):
    model = write(tmp_path, "gptq")
    dynamic = {r"-:.*lm_head": {}, r"+:model\.layers\.": {"bits": 4, "group_size": 32}}
    configure(tmp_path, quantization_config=CONFIGS["gptq"] | {"bits": 8, "group_size": 64, "dynamic": dynamic})
    assert_stands_for(tk.load_quantized(tmp_path), model)

    model = write(tmp_path / "groups", "compressed")
    groups = {"0": GROUP | {"weights": WEIGHTS | {"num_bits": 8, "strategy": "channel"}}, "1": GROUP}
    configure(tmp_path / "groups", quantization_config=CONFIGS["compressed"] | {"config_groups": groups})
    assert_stands_for(tk.load_quantized(tmp_path / "groups"), model)


def test_bias_that_the_architecture_lacks(tmp_path):
    write(tmp_path, "gptq", "llama")
    biases = {
        "model.layers.0.mlp.down_proj.bias": torch.zeros(128),
        "model.layers.1.mlp.down_proj.bias": torch.ones(128),
    }
    shard(tmp_path, unshard(tmp_path) | biases)
    zero, other = (layer.mlp.down_proj.bias for layer in tk.load_quantized(tmp_path).model.layers)
    assert zero is None and other.eq(1).all() and other.dtype == torch.float16


def test_dtype_and_generation_settings(tmp_path):
    write(tmp_path, "awq")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    loaded = tk.load_quantized(tmp_path, dtype=torch.bfloat16)
    assert {x.dtype for x in loaded.parameters()} == {torch.bfloat16}
    assert loaded.generation_config.eos_token_id == [5, 7]


def test_what_quantize_model_made_saves_and_loads(tmp_path):
    model = tk.quantize_model(small("qwen2", dtype=torch.float16), bits=8, symmetric=False)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(tk.load_quantized(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_no_float_weight_is_ever_made(tmp_path, monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
            return result

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    write(tmp_path, "gptq", spared=("lm_head",), intermediate_size=4096, num_hidden_layers=1)
    with Largest() as largest:
        tk.load_quantized(tmp_path)
    assert 0 < largest.elements < 128 * 4096 // 2


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"group_size": 64}, r"layers\.\d.*scales has shape"),
        ("gptq", {"quant_method": "compressed-tensors"}, "config_groups is empty"),
        ("awq", {"version": "GEMV"}, "version is 'GEMV'"),
        ("compressed", {"format": "float-quantized"}, "format is 'float-quantized'"),
        ("compressed", {"config_groups": {"0": GROUP | {"input_activations": WEIGHTS}}}, "input_activations"),
        ("compressed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed", CONFIGS["awq"] | {"format": None}, r"no tensor named \*\.qweight"),
    ],
)
def test_unsupported_scheme_is_named(tmp_path, method, changes, named):
    write(tmp_path, method, num_hidden_layers=1)
    configure(tmp_path, quantization_config=CONFIGS[method] | changes)
    with pytest.raises(ValueError, match=named):
        tk.load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": None}, "no quantization_config"),
        ({"model_type": "homemade"}, "model_type is 'homemade'"),
        ({"intermediate_size": 64}, "by config.json it must be"),
    ],
)
def test_config_that_does_not_fit_is_named(tmp_path, changes, named):
    write(tmp_path, "awq")
    configure(tmp_path, **changes)
    with pytest.raises(ValueError, match=named):
        tk.load_quantized(tmp_path)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight_zero_point"])
def test_missing_tensor_is_named(tmp_path, name):
    write(tmp_path, "compressed")
    shard(tmp_path, {key: x for key, x in unshard(tmp_path).items() if key != name})
    with pytest.raises(ValueError, match=name):
        tk.load_quantized(tmp_path)


def test_scaled_activation_is_not_dropped(tmp_path):
    write(tmp_path, "awq", "gpt_neox")
    shard(tmp_path, unshard(tmp_path) | {"gpt_neox.layers.0.mlp.act.scales": torch.ones(192)})
    with pytest.raises(ValueError, match=r"act\.scales"):
        tk.load_quantized(tmp_path)


@pytest.mark.parametrize("keep", [0, 100, -1])
@pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", "config.json"])
def test_cut_off_file_is_named(tmp_path, name, keep):
    write(tmp_path, "awq", num_hidden_layers=1)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:keep])
    with pytest.raises(ValueError, match=name):
        tk.load_quantized(tmp_path)


def test_missing_files_are_named_and_pickles_left_alone(tmp_path):
    write(tmp_path, "awq")
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003"):
        tk.load_quantized(tmp_path)
    torch.save(unshard(tmp_path), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickles"):
        tk.load_quantized(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        tk.load_quantized(tmp_path / "elsewhere")
