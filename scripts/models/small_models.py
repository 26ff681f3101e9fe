"""A small random model of each transformers family, for the sweeps. Run it to list which families build small.

A family's default config is shrunk by the names of its fields. Where that gives a config which the family refuses, a
model that stays large, or one that cannot run in plain PyTorch, `build` raises `NotSmall`.
"""

import copy
import sys
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

# The first of these that has a family gives its model.
TASKS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
VOCABULARY, WIDTH, HEADS, HEAD_SIZE, LAYERS = 256, 128, 2, 64, 2
MOST_PARAMETERS = 30_000_000
LAYER_COUNTS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers "
    "num_decoder_layers depth"
)
# The names that configs have for one size, and the most that it may be.
SIZES = {
    LAYER_COUNTS: LAYERS,
    "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input entity_vocab_size "
    "encoder_hash_byte_group_vocab unpadded_vocab_size": VOCABULARY,
    "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim d_embed "
    "input_embedding_size output_embedding_size pooler_hidden_size attention_hidden_size lru_width out_hidden_size "
    "projection_dim cross_attention_hidden_size": WIDTH,
    "intermediate_size d_ff dff ffn_dim n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dim_ff mlp_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size mamba_d_ssm": 2 * WIDTH,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input": WIDTH // 2,
    "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads num_kv_heads kv_n_heads "
    "num_global_key_value_heads linear_num_key_heads linear_num_value_heads index_n_heads": HEADS,
    "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_head_dim global_head_dim attention_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim": HEAD_SIZE,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": HEAD_SIZE // 2,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace": 1,
    "state_size mamba_d_state ssm_state_size mamba_chunk_size chunk_size": 16,
}
SIZE_OF = {name: size for names, size in SIZES.items() for name in names.split()}
# Some families' defaults leave these None, and cannot run so.
UNSET = ("num_experts_per_tok", "n_routed_experts", "n_shared_experts", "head_dim", "num_key_value_heads")
DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names")  # a config makes these from its layers
LATENT_ATTENTION = {"head_dim": HEAD_SIZE // 2}  # with it, `head_dim` counts only the rotary part
SHARED_BLOCKS = {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH, "hybrid_layer_ids": [0, 1]}
# What the names of a family's fields do not tell.
PARTICULAR: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "falcon_h1": {"mamba_d_head": HEAD_SIZE},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "reformer": {"axial_pos_embds_dim": [64, 64], "attn_layers": ["local", "local"]},
    "zamba": SHARED_BLOCKS | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": SHARED_BLOCKS | {"layers_block_type": ["hybrid", "hybrid"], "n_mamba_heads": 4, "mamba_headdim": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "textnet": {"image_size": [64, 64]},
    "xlstm": {"num_blocks": LAYERS, "use_cache": False},
    "codegen": {"n_head": 4},
    "xmod": {"default_language": "en_XX"},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


class NotSmall(Exception):
    """The family gives no small model that runs, whatever tir-kernels does."""


def families() -> list[str]:
    return sorted({family for names in TASKS.values() for family in names})


def auto_class(family: str) -> Any:
    return getattr(transformers, next(task for task, names in TASKS.items() if family in names))


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """A config's fields, and those of the configs inside it, at the small sizes."""
    layers = next((settings[name] for name in LAYER_COUNTS.split() if type(settings.get(name)) is int), None)
    small = {}
    for name, value in settings.items():
        if name in DERIVED:
            continue
        if isinstance(value, dict):
            value = shrunk(value)
        elif value is None and name in UNSET:
            value = SIZE_OF.get(name, 1)
        elif type(value) is int and name in SIZE_OF:
            value = min(value, SIZE_OF[name])
        elif type(value) is int and str(name).endswith(("token_id", "token_index")) and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 16  # above the tokens that `inputs` draws
        elif name == "mrope_section" and sum(value or ()) == HEAD_SIZE:  # it shares out half of a head of 128
            value = [share // 2 for share in value]
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            # An entry for each layer: keep two kinds of layer, if there are two.
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        small[name] = value
    if "num_kv_shared_layers" in small:
        small["num_kv_shared_layers"] = 0
    if small.get("qk_rope_head_dim") and "head_dim" in small:
        small |= LATENT_ATTENTION
    return small


def small_config(family: str, **changes: Any) -> Any:
    kind = transformers.CONFIG_MAPPING[family]
    return kind.from_dict(shrunk(kind().to_dict()) | PARTICULAR.get(family, {}) | changes)


def inputs(model: Any, batch: int = 2, length: int = 12) -> dict[str, torch.Tensor]:
    """Keyword arguments for a forward call, the same each time. Models that take text and more get only text."""
    generator = torch.Generator().manual_seed(0)
    if auto_class(model.config.model_type) is transformers.AutoModelForImageClassification:
        config = getattr(model.config, "vision_config", model.config)
        size = getattr(config, "image_size", 64)
        sides = (size, size) if isinstance(size, int) else size
        pixels = torch.randn(batch, getattr(config, "num_channels", 3), *sides, generator=generator)
        return {"pixel_values": pixels.to(model.device, model.dtype)}
    tokens = torch.randint(4, 24, (batch, length), generator=generator).to(model.device)
    arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if model.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = tokens.flip(1)
    return arguments


def build(family: str, dtype: torch.dtype = torch.float32, attention: str = "eager", **changes: Any) -> Any:
    """In eval mode, with seeded weights, and seen to give finite logits. `changes` are fields of its config."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            config, auto = small_config(family, **changes), auto_class(family)
            with torch.device("meta"):
                parameters = auto.from_config(copy.deepcopy(config)).num_parameters()
            if parameters > MOST_PARAMETERS:
                raise ValueError(f"it still has {parameters:,} parameters")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=dtype, attn_implementation=attention).eval()
            if not model(**inputs(model)).logits.isfinite().all():
                raise ValueError("its logits are not finite")
    except Exception as error:
        raise NotSmall(f"{family}: {type(error).__name__}: {' '.join(str(error).split())[:200]}") from error
    return model


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for family in sys.argv[1:] or families():
        try:
            print(f"{family}: {build(family).num_parameters():,} parameters", flush=True)
        except NotSmall as error:
            print(f"not small: {error}", flush=True)
