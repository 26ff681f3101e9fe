"""A transformers model that is given a BlockMask."""

import pytest
import torch

import tir_kernels as tk

transformers = pytest.importorskip("transformers")


@pytest.mark.exhaustive
def test_a_block_mask_gives_the_logits_of_the_same_dense_mask():
    tk.register_transformers()
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma2Config(vocab_size=50, num_hidden_layers=1, head_dim=64, **sizes)
    model, tokens, at = transformers.Gemma2ForCausalLM(config).eval(), torch.randint(50, (1, 150)), torch.arange(150)

    def mask_mod(b, h, i, j):
        return (i >= j) & (i // 60 == j // 60)

    with torch.no_grad():
        model.set_attn_implementation("eager")
        dense = torch.where(mask_mod(0, 0, at[:, None], at), 0.0, -torch.inf)[None, None]
        expected = model(tokens, attention_mask=dense).logits
        model.set_attn_implementation("tir_kernels")
        actual = model(tokens, attention_mask=tk.create_block_mask(mask_mod, None, None, 150, 150, "cpu")).logits
    torch.testing.assert_close(actual, expected)
