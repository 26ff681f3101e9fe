"""What `warm_up` builds for an H200, against what the model then asks for. Neither launches anything."""

import copy

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import padded, small, switched, transformers
from tir_kernels import runtime
from tir_kernels.cli.tracing import trace
from tir_kernels.integrations.warm_up import warm_up
from tir_kernels.runtime.records import kernels_for
from tir_kernels.specs import CARDS, AttentionBackward

CARD = CARDS["H200"]
pytestmark = pytest.mark.filterwarnings("error:warm_up")


@pytest.fixture
def built(monkeypatch):
    def built(model, *examples, arch="sm_90a", **options):
        specs = []
        monkeypatch.setattr(runtime, "build_ahead", lambda asked, device: specs.extend(asked))
        with runtime.using(runtime.Target(CARD, arch)):
            warm_up(model, examples, **options)
        return {kernel for spec in specs for kernel in kernels_for(spec, CARD, arch)}

    return built


def launched(call, arch="sm_90a"):
    kernels = set(trace(call, runtime.Target(CARD, arch)))
    assert kernels
    return kernels


@pytest.mark.parametrize(
    ("name", "arch"), [("llama", "sm_80"), ("qwen2", "sm_90a"), ("gemma2", "sm_90a"), ("gpt_oss", "sm_90a")]
)
def test_generation_needs_nothing_more(built, name, arch):
    model = tk.quantize_model(switched(small(name, dtype=torch.bfloat16)))

    def generate():
        for lengths in [(1,), (5,), (400,), (5, 2), (300, 17)]:
            for cache in ("dynamic", "static"):
                model.generate(**padded("cpu", "left", lengths), max_new_tokens=2, cache_implementation=cache)

    kernels = built(model, arch=arch)
    assert launched(generate, arch) <= kernels
    assert not any(isinstance(kernel.spec, AttentionBackward) for kernel in kernels)


def test_training_needs_nothing_more_and_nothing_changes(built):
    model = tk.quantize_model(switched(small("llama", dtype=torch.float16, attention_dropout=0.1))).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    kernels = built(model)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator) and all(x.grad is None for x in model.parameters())
    assert model.is_gradient_checkpointing and all(module.training for module in model.modules())

    def train():
        ids, positions = padded("cpu", None, (30,))["input_ids"], torch.arange(15).repeat(1, 2)
        for batch in (padded("cpu", None), padded("cpu", "right"), {"input_ids": ids, "position_ids": positions}):
            model(**batch, use_cache=False).logits.sum().backward()

    assert launched(train) <= kernels


def test_images_and_a_users_own_examples(built):
    tk.register_transformers()
    config = transformers.ViTConfig(hidden_size=128, num_attention_heads=2, num_hidden_layers=1, image_size=32)
    model = transformers.AutoModel.from_config(config, attn_implementation="tir_kernels").eval()
    assert launched(lambda: model(torch.randn(3, 3, 32, 32))) <= built(model)

    model = switched(small("llama"))
    own = {"input_ids": torch.ones(1, 9, dtype=torch.long), "attention_mask": torch.randn(1, 1, 9, 9)}
    assert not launched(lambda: model(**own)) <= built(model)
    assert launched(lambda: model(**own)) <= built(model, own)


def test_running_statistics_are_left_alone(built):
    layers = tk.quantize_model(torch.nn.Sequential(torch.nn.Linear(128, 32), torch.nn.BatchNorm1d(32)).half())
    assert built(layers, {"input": torch.randn(4, 128).half()})
    assert layers[1].num_batches_tracked == 0 and layers[1].training


@torch.no_grad()
def test_the_model_computes_as_before():
    model, batch = switched(small("llama")), padded("cpu", "left")
    before = model(**batch).logits
    warm_up(model)
    assert torch.equal(model(**batch).logits, before)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="model is a str"):
        warm_up("gpt2")
    with pytest.raises(TypeError, match="examples must be a list of dicts"):
        warm_up(torch.nn.Linear(1, 1), {"input": torch.ones(1)})


def test_fp8_activations_need_nothing_more(built):
    layers = torch.nn.Sequential(torch.nn.Linear(256, 64, dtype=torch.bfloat16))
    model = tk.quantize_model(layers, format="fp8", fp8_activations=True)
    inputs = [torch.zeros(rows, 256, dtype=torch.bfloat16) for rows in (1, 100, 4000)]
    assert launched(lambda: [model(x) for x in inputs]) <= built(model)
