"""Small random models of real families, real ones from the hub, and batches for them."""

import copy

import pytest
import torch

import tir_kernels as tk

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # so that attention is far from uniform
}
OPTIONS = {"group_size": 32, "symmetric": False}  # of quantizing: the same everywhere, so that one kernel serves
DECODER = {**SMALL, "num_key_value_heads": 1, "head_dim": 64}
FAMILIES = {
    "llama": DECODER,
    "qwen2": DECODER,
    "mistral": {**DECODER, "sliding_window": 7},
    "gemma2": {**DECODER, "sliding_window": 7, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 32},
    "gpt_oss": {**DECODER, "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {**SMALL, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_neox": SMALL,
    "bloom": SMALL,
    "modernbert": {**SMALL, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
}


def small(family, device="cpu", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    auto = transformers.AutoModelForMaskedLM if family == "modernbert" else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation="eager").to(device, dtype).eval()


def switched(model):
    """A copy on our attention."""
    tk.register_transformers()
    model = copy.deepcopy(model)
    model.set_attn_implementation("tir_kernels")
    return model


def downloaded(auto, name, **options):
    try:
        return getattr(transformers, auto).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")


def padded(device, side, lengths=(24, 9, 17)):
    """`side` is "left", "right", "middle" or None."""
    at, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    masks = {"left": at.flip(0) < lengths, "right": at < lengths, "middle": (at < lengths - 3) | (at >= len(at) - 3)}
    mask = masks.get(side, torch.ones_like(masks["left"]))
    ids = torch.randint(3, 96, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def assert_close(actual, expected):
    """For float32 models: the two differ by rounding, in sums of up to a few thousand terms and a few layers."""
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, tk.QuantLinear)]


def logits_of(model, device=None, gradients=False):
    """For the same tokens each time."""
    with torch.set_grad_enabled(gradients):
        return model(torch.arange(3, 27, device=device or model.device).view(2, 12)).logits.float()
