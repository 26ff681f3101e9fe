"""A sample of scripts/models/attention_sweep.py, with a family for each way in which one can go wrong."""

import runpy
from pathlib import Path

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import assert_close, small, switched, transformers

SCRIPTS = Path(__file__).parents[2] / "scripts" / "models"


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return runpy.run_path(SCRIPTS / "attention_sweep.py")


def skip_unless_known(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")


@pytest.mark.parametrize(
    ("family", "outcome"),
    [
        ("bart", "right"),  # cross-attention
        ("paligemma", "right"),  # layers that are not causal, under a mask that is
        ("got_ocr2", "right"),  # one part has attention of its own
        ("inkling2_text", "right"),  # a sink for each query
        ("mamba", "no attention"),
        ("bloom", "refused"),
        ("deberta", "refused"),  # makes its own masks too
        ("gpt_neo", "refused"),  # looks its layers' class up by the implementation's name
        ("git", "refused"),  # does so in one of its parts
    ],
)
def test_family(sweep, family, outcome):
    skip_unless_known(family)
    found, details = sweep["verdict"](family)
    assert found == outcome, details


@pytest.mark.parametrize("cache", [None, "static"])
@torch.no_grad()
def test_layers_that_keep_only_their_last_queries(cache):
    skip_unless_known("gemma4_unified_text")
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.AutoConfig.for_model(
        "gemma4_unified_text",
        **{"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "global_head_dim": 64},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "num_kv_shared_layers": 2, **layers},
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ours, ids = switched(model), torch.randint(3, 96, (2, 12))
    for kept in (1, 4):
        past = {"past_key_values": transformers.StaticCache(config=ours.config, max_cache_len=20)} if cache else {}
        assert_close(ours(ids, logits_to_keep=kept, **past).logits, model(ids).logits[:, -kept:])


def test_refusal_names_the_family_before_a_model_is_built():
    tk.register_transformers()
    with pytest.raises(ValueError, match="Bloom models have attention code of their own"):
        transformers.AutoModel.from_config(small("bloom").config, attn_implementation="tir_kernels")


def test_switching_a_family_that_would_never_call_us_leaves_it_as_it_is():
    assert switched(small("bloom")).config._attn_implementation == "eager"
