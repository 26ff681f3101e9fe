"""Checkpoints in FP8, MXFP4 and NF4: written here, and by their own libraries, which the `dev` extra installs."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

import tir_kernels as tk
from tests.integrations.models import quantized_names, small, transformers
from tests.integrations.test_experts import assert_close_in_16_bits, experts_of, logits_of, mixture, using
from tests.integrations.test_loading import configure, shard, unshard
from tests.quantization import formats
from tests.quantization.formats import FORMATS, assert_exact
from tir_kernels.integrations.transformers.schemes import take_scheme
from tir_kernels.specs.formats import NAMED

BF16, F64 = torch.bfloat16, torch.float64
exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint asks for FP8 activations")

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FLOATS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_threshold": 6.0}
STATE = "weight.quant_state.bitsandbytes__nf4"


def compressed(activations=FLOATS, **weights):
    group = {"targets": ["Linear"], "weights": FLOATS | weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}


def in_fp8(scale_name, block):
    def pack(shape):
        weight, scale, exact = formats.fp8(shape, block)
        return {"weight": weight, scale_name: scale, "input_scale": torch.ones(1)}, exact

    return pack


def in_nested_nf4(shape):
    packed, absmax, exact = formats.nf4(shape)
    indices, table = torch.randint(256, absmax.shape), torch.linspace(-1, 1, 256)
    outer = torch.rand(-(-len(indices) // 256)) / 20
    nested = table[indices] * outer.repeat_interleave(256)[: len(indices)] + 0.2
    state = {"quant_type": "nf4", "blocksize": 64, "shape": shape, "nested_blocksize": 256, "nested_offset": 0.2}
    tensors = {
        "weight": packed,
        "weight.absmax": indices.byte(),
        "weight.quant_map": torch.tensor(NAMED["nf4"].values),
        "weight.nested_absmax": outer,
        "weight.nested_quant_map": table,
        STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }
    return tensors, (exact.view(-1, 64) / absmax[:, None] * nested[:, None]).view(shape)


WHOLE = 2**10  # a block's side that spans any weight here
CHECKPOINTS = {
    "fp8": (FP8, in_fp8("weight_scale_inv", (128, 128))),
    "by channel": (compressed(), in_fp8("weight_scale", (1, WHOLE))),
    "by tensor": (compressed(strategy="tensor"), in_fp8("weight_scale", (WHOLE, WHOLE))),
    "by block": (compressed(strategy="block", block_structure=[128, 128]), in_fp8("weight_scale", (128, 128))),
    "by group": (compressed(None, strategy="group", group_size=32), in_fp8("weight_scale", (1, 32))),
    "nf4": (NF4, in_nested_nf4),
}


def write(folder, model, kind):
    """Gives the exact weights of the layers that it quantized, by name."""
    settings, pack = CHECKPOINTS[kind]
    model.save_pretrained(folder)
    tensors, exact = unshard(folder), {}
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        parts, exact[layer] = pack(tuple(tensors[f"{layer}.weight"].shape))
        tensors |= {f"{layer}.{part}": x for part, x in parts.items() if part != "input_scale" or kind != "nf4"}
    shard(folder, tensors)
    configure(folder, quantization_config=settings)
    return exact


def llama():
    return small("llama", dtype=BF16, num_hidden_layers=1)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_every_weight_is_kept_and_fp8_activations_are_mentioned_once(tmp_path, kind):
    exact = write(tmp_path, llama(), kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = tk.load_quantized(tmp_path)
    assert sum("activations stay in 16" in str(x.message) for x in caught) == (kind not in ("nf4", "by group"))
    assert set(quantized_names(model)) == set(exact) and model.dtype == BF16
    model.save_pretrained(tmp_path / "ours")
    for loaded in (model, tk.load_quantized(tmp_path / "ours")):
        for name, weight in exact.items():
            assert_exact(loaded.get_submodule(name).weight.dequantize(F64), weight)


def test_fp8_experts_are_joined(tmp_path):
    exact = write(tmp_path, mixture("qwen3_moe"), "fp8")
    model = tk.load_quantized(tmp_path)
    path = next(name for name, module in model.named_modules() if module is experts_of(model))
    both = [torch.cat([exact[f"{path}.{e}.{part}_proj"] for part in ("gate", "up")]) for e in range(4)]
    assert torch.equal(experts_of(model).gate_up_proj.dequantize(F64), torch.stack(both))


@pytest.mark.parametrize("kind", ["fp8", "nf4"])
def test_layers_for_multi_token_prediction_are_passed_over(tmp_path, monkeypatch, kind):
    """DeepSeek's checkpoints have a layer 61, which its model ignores. GLM's patterns match a real layer too."""
    floats = mixture("deepseek_v3")
    patterns = [*floats._keys_to_ignore_on_load_unexpected, r"model\.layers\.0.*"]
    monkeypatch.setattr(type(floats), "_keys_to_ignore_on_load_unexpected", patterns)
    write(tmp_path, floats, kind)
    expected, tensors = tk.load_quantized(tmp_path), unshard(tmp_path)

    def with_layer(number):
        more = {name.replace("layers.0", f"layers.{number}"): x.clone() for name, x in tensors.items()}
        shard(tmp_path, tensors | more)
        return tk.load_quantized(tmp_path)

    assert experts_of(expected).quantized_down_proj.format == kind
    torch.testing.assert_close(with_layer(61).state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"layers\.1\..* is quantized, but is no linear layer that the model uses"):
        with_layer(1)


def write_gpt_oss(folder):
    """Gives the float model that transformers itself makes of the blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = mixture("gpt_oss", dtype=BF16)
    model.save_pretrained(folder)
    tensors = unshard(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        blocks, scales, _ = formats.mxfp4(tensors.pop(name).mT.shape)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales)
    shard(folder, tensors)
    configure(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model


def test_gpt_oss_is_what_transformers_dequantizes(tmp_path):
    expected, model = write_gpt_oss(tmp_path), tk.load_quantized(tmp_path)
    assert experts_of(model).quantized_down_proj.format == "mxfp4"
    model.save_pretrained(tmp_path / "ours")
    for loaded in (model, tk.load_quantized(tmp_path / "ours")):
        for name, parameter in expected.named_parameters():
            assert torch.equal(loaded.get_parameter(name), parameter), name


@exhaustive
@pytest.mark.devices("cpu", "cuda")
def test_gpt_oss_runs_on_its_codes(device, tmp_path):
    expected = write_gpt_oss(tmp_path).to(device, torch.float16)
    model = tk.load_quantized(tmp_path, device=device, dtype=torch.float16)
    model.set_attn_implementation("eager")
    assert_close_in_16_bits(logits_of(model), logits_of(using(expected, "eager")))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, BF16])
def test_checkpoint_that_bitsandbytes_wrote(tmp_path, nested, storage):
    library = pytest.importorskip("bitsandbytes.functional")
    small("llama", dtype=BF16, intermediate_size=200).save_pretrained(tmp_path / "floats")
    options = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested, bnb_4bit_quant_storage=storage
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats", quantization_config=options)
    theirs.save_pretrained(tmp_path / "nf4")
    ours = tk.load_quantized(tmp_path / "nf4")
    assert len(quantized_names(ours)) == 14
    for name in quantized_names(ours):
        weight = theirs.get_submodule(name).weight
        expected = library.dequantize_4bit(weight.data, weight.quant_state)
        assert torch.equal(ours.get_submodule(name).weight.dequantize(), expected)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "W8A16"])
def test_checkpoint_that_compressed_tensors_wrote(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    model = small("llama", dtype=BF16, intermediate_size=256)
    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    config = library.QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    expected = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(0.001, 0.002)
            zero = None if scheme.weights.symmetric else layer.weight_zero_point.data.random_(-8, 8)
            expected[name] = library.quantization.fake_quantize(layer.weight, layer.weight_scale, zero, scheme.weights)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours = tk.load_quantized(tmp_path)
    assert len(expected) == 14
    assert all(torch.equal(ours.get_submodule(name).weight, weight) for name, weight in expected.items())


def test_fp8_is_what_transformers_dequantizes(tmp_path):
    write(tmp_path, small("llama", dtype=BF16, intermediate_size=256), "fp8")
    tensors = {name: x for name, x in unshard(tmp_path).items() if not name.endswith("input_scale")}
    save_file(tensors, tmp_path / "model.safetensors")
    options = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options)
    ours = tk.load_quantized(tmp_path)
    assert len(quantized_names(ours)) == 14
    assert all(torch.equal(ours.get_submodule(x).weight, theirs.get_submodule(x).weight) for x in quantized_names(ours))


@pytest.mark.parametrize("format", FORMATS)
def test_quantizing_on_load_saving_and_loading(tmp_path, format):
    floats = mixture("qwen3_moe")
    floats.save_pretrained(tmp_path)
    model = type(floats).from_pretrained(tmp_path, quantization_config=tk.QuantizationConfig(format=format))
    model.save_pretrained(tmp_path / "ours")
    expected = tk.quantize_model(floats, format=format)
    for loaded in (model, type(floats).from_pretrained(tmp_path / "ours")):
        assert loaded.config.quantization_config.format == experts_of(loaded).quantized_down_proj.format == format
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (FP8 | {"kv_cache_scheme": "static"}, "kv_cache_scheme"),
        (compressed(num_bits=4), "num_bits is 4"),
        (compressed(symmetric=False), "symmetric is False"),
        (compressed(strategy="tensor_group"), "strategy is 'tensor_group'"),
        (compressed(FLOATS | {"type": "int"}), "input_activations"),
        (compressed() | {"kv_cache_scheme": FLOATS}, "kv_cache_scheme"),
        (compressed() | {"format": "mxfp8-quantized"}, "format is 'mxfp8-quantized'"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type is 'fp4'"),
        (NF4 | {"load_in_4bit": False, "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "mxfp4", "rotation": True}, "rotation"),
    ],
)
def test_unsupported_scheme_is_named(tmp_path, settings, named):
    with pytest.raises(ValueError, match=named):
        take_scheme(tmp_path, {"quantization_config": settings})


@pytest.mark.parametrize(
    ("kind", "part", "replacement", "named"),
    [
        ("fp8", "weight_scale_inv", None, "up_proj.weight is in FP8"),
        ("fp8", "weight_scale_inv", torch.ones(3, 3), "up_proj.scale, for blocks of 128 x 128"),
        ("by channel", "weight_zero_point", torch.ones(1), "weight_zero_point is not 0"),
        ("nf4", "weight.nested_absmax", None, "nested_absmax is missing"),
        ("nf4", "weight.quant_map", torch.linspace(-1, 1, 16), "quant_map does not hold"),
        ("nf4", STATE, torch.zeros(3, dtype=torch.uint8), "cannot be read"),
        ("nf4", STATE, None, "up_proj.weight"),
    ],
)
def test_damaged_layer_is_named(tmp_path, kind, part, replacement, named):
    write(tmp_path, llama(), kind)
    tensors = unshard(tmp_path) | {f"model.layers.0.mlp.up_proj.{part}": replacement}
    shard(tmp_path, {name: x for name, x in tensors.items() if x is not None})
    with pytest.raises(ValueError, match=named):
        tk.load_quantized(tmp_path)
