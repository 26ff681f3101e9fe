"""Configs with the keys that GPTQModel 7.7 and AutoRound 0.16 write."""

import json

import pytest

import tir_kernels as tk
from tests.integrations.test_loading import CONFIGS, GROUP, WEIGHTS, assert_stands_for, configure, shard, unshard, write
from tests.quantization.samples import sample
from tests.quantization.test_checkpoints import awq
from tir_kernels.integrations.transformers.schemes import take_scheme

GPTQMODEL = {"bits": 4, "group_size": 32, "desc_act": False, "sym": True, "lm_head": False, "pack_dtype": "int32"}
GPTQMODEL |= {"method": "gptq", "quant_method": "gptq", "format": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
GPTQMODEL_AWQ = GPTQMODEL | {"method": "awq", "quant_method": "awq", "format": "gemm", "zero_point": False}
AUTO_ROUND = {"bits": 4, "group_size": 32, "sym": True, "data_type": "int", "autoround_version": "0.16.1"}
AUTO_ROUND |= {
    "quant_method": "auto-round",
    "iters": 1000,
    "model_free": True,
    "block_name_to_quantize": "model.layers",
}
LAYER = "model.layers.1.mlp.up_proj"


def read(folder, settings, packed, side_file=None):
    """One layer's weight, through the scheme that the settings give."""
    if side_file:
        (folder / "quantize_config.json").write_text(json.dumps(side_file))
    scheme = take_scheme(folder, {"quantization_config": json.loads(json.dumps(settings, sort_keys=True))})
    return scheme.read(LAYER, {name: packed[name] for name in (*scheme.required, *scheme.optional) if name in packed})


def is_exact(weight, drawn):
    return weight.dequantize(drawn.exact().dtype).equal(drawn.exact())


@pytest.mark.parametrize(
    ("form", "method", "pack"),
    [
        ("auto_round:auto_gptq", "gptq", None),
        ("auto_round", "gptq", lambda drawn: drawn.gptq(version=2)),
        ("auto_round:auto_awq", "awq", None),
    ],
)
def test_auto_round_in_each_of_its_layouts(tmp_path, form, method, pack):
    model = write(tmp_path, method, pack=pack)
    configure(tmp_path, quantization_config=AUTO_ROUND | {"packing_format": form})
    assert_stands_for(tk.load_quantized(tmp_path), model)


def test_symmetric_awq(tmp_path):
    drawn = sample(16, 64)
    midpoints = drawn._replace(zeros=drawn.codes.new_full((16, 2), 8))
    assert is_exact(read(tmp_path, GPTQMODEL_AWQ, awq(midpoints)), drawn)


def test_first_matching_rule_wins_in_the_side_files_order(tmp_path):
    """Groups of 96 and of 128 give the same shapes here, so only the order can tell."""
    drawn = sample(16, 192, group_size=96, zeros=True)
    settings = GPTQMODEL_AWQ | {"dynamic": {r"+:model\.layers\.1\.": {"group_size": 96}, ".*": {"group_size": 128}}}
    settings["dynamic"] |= {"+:.*mlp": {"group_size": 128, "mse": 2.4}}
    assert is_exact(read(tmp_path, settings, awq(drawn), side_file=settings), drawn)


@pytest.mark.parametrize(
    "settings",
    [
        GPTQMODEL | {"dynamic": {r"+:model\.layers\.1\.": {"bits": 8, "group_size": 64}, "+:.*": {"group_size": 128}}},
        AUTO_ROUND | {"extra_config": {".*mlp.*": {"bits": 2}, LAYER: {"bits": 8, "group_size": 64, "act_bits": 16}}},
        AUTO_ROUND | {"extra_config": {"up_proj": {"bits": 8, "group_size": 64}, "lm_head": {"data_type": "float"}}},
    ],
)
def test_shapes_find_the_rule_where_the_order_is_lost(tmp_path, settings):
    drawn = sample(16, 256, bits=8, group_size=64, zeros=True)
    assert is_exact(read(tmp_path, settings, drawn.gptq()), drawn)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQMODEL | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        (GPTQMODEL_AWQ | {"rotation": "random"}, "rotation is 'random'"),
        (GPTQMODEL | {"activation": {"mode": "w4afp8"}}, "activation is"),
        (GPTQMODEL | {"next_years_feature": 1}, "next_years_feature is 1"),
        (GPTQMODEL | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQMODEL | {"dynamic": {".*up_proj": {"rotation": "hadamard"}}}, "rotation is"),
        (GPTQMODEL | {"dynamic": {".*up_proj": {"format": "gptq_v2"}}}, "format is"),
        (GPTQMODEL | {"dynamic": {"(": {}}}, "dynamic holds '\\('"),
        (GPTQMODEL | {"dynamic": ["up_proj"]}, "dynamic is"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is"),
        (AUTO_ROUND | {"act_bits": 8, "act_sym": True}, "act_bits is 8"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND | {"static_kv_dtype": "fp8"}, "static_kv_dtype is"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format is"),
        (AUTO_ROUND | {"extra_config": {LAYER: {"act_bits": 4}}}, "act_bits is 4"),
        (CONFIGS["compressed"] | {"moe_sparsity_config": {"keep": 4}}, "moe_sparsity_config is"),
        (CONFIGS["compressed"] | {"config_groups": {"0": GROUP | {"weights": WEIGHTS | {"dynamic": True}}}}, "dynamic"),
    ],
)
def test_what_could_change_the_result_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(ValueError, match=named):
        read(tmp_path, settings, sample(16, 64).gptq())


def test_null_in_one_file_does_not_hide_the_other_files_key(tmp_path):
    drawn, settings = sample(16, 64), GPTQMODEL | {"rotation": None, "switched_off": False}
    assert is_exact(read(tmp_path, settings, drawn.gptq()), drawn)
    with pytest.raises(ValueError, match="rotation is 'hadamard'"):
        read(tmp_path, settings, drawn.gptq(), side_file={"rotation": "hadamard"})


def test_act_order_without_its_index_is_refused(tmp_path):
    write(tmp_path, "gptq", num_hidden_layers=1)
    shard(tmp_path, {name: x for name, x in unshard(tmp_path).items() if not name.endswith("g_idx")})
    with pytest.raises(ValueError, match="g_idx is missing"):
        tk.load_quantized(tmp_path)
