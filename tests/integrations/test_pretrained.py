"""Real weights against eager attention. These skip where the hub is out of reach, and the larger need -m exhaustive."""

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import assert_close, downloaded
from tests.ops.marks import native

pytestmark = native
slow = pytest.mark.exhaustive
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The tide was out, and the boats lay on their sides in the mud.", "Paris is the capital of"]


def pair(auto, name, device, **options):
    """Ours, then eager."""
    tk.register_transformers()
    kinds = "tir_kernels", "eager"
    return [downloaded(auto, name, attn_implementation=x, dtype=torch.float32, **options).to(device) for x in kinds]


def encoded(name, device, side):
    tokenizer = downloaded("AutoTokenizer", name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)


@pytest.mark.parametrize(
    ("auto", "name"),
    [
        ("AutoModelForCausalLM", GPT2),
        pytest.param("AutoModelForCausalLM", SMOL, marks=slow),
        pytest.param("AutoModelForMaskedLM", "google-bert/bert-base-uncased", marks=slow),
    ],
)
@torch.no_grad()
def test_logits_of_padded_batches(device, auto, name):
    models = pair(auto, name, device)
    for side in ("left", "right"):
        batch = encoded(name, device, side)
        assert_close(*(model(**batch).logits[batch.attention_mask.bool()] for model in models))


@slow
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_greedy_generation(device, name):
    (ours, eager), batch = pair("AutoModelForCausalLM", name, device), encoded(name, device, "left")
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    expected = eager.generate(**batch, **options)
    for cache in ("dynamic", "static"):
        assert torch.equal(ours.generate(**batch, **options, cache_implementation=cache), expected)


@slow
def test_t5_with_its_learnt_position_bias(device):
    name = "google-t5/t5-small"
    models, batch = pair("AutoModelForSeq2SeqLM", name, device), encoded(name, device, "right")
    assert torch.equal(*(model.generate(**batch, max_new_tokens=6) for model in models))
    outputs = [model(**batch, labels=batch.input_ids[:, :5].contiguous()) for model in models]
    assert_close(*(output.logits for output in outputs))
    for stack in ("encoder", "decoder"):
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        pairs = zip(outputs, models, strict=True)
        assert_close(*(torch.autograd.grad(y.loss, x.get_parameter(table), retain_graph=True)[0] for y, x in pairs))


@slow
@torch.no_grad()
def test_vit(device):
    images = torch.rand(2, 3, 224, 224, device=device)
    models = pair("AutoModelForImageClassification", "google/vit-base-patch16-224", device)
    assert_close(*(model(images).logits for model in models))


def test_fine_tune_follows_eagers_loss(device):
    def losses(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("c_attn" in name)
        optimizer, seen = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=2e-2), []
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
            loss.backward()
            optimizer.step()
            seen.append(loss.detach())
        return torch.stack(seen)

    batch, no_dropout = encoded(GPT2, device, "right"), {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    ours, eager = (losses(model.train()) for model in pair("AutoModelForCausalLM", GPT2, device, **no_dropout))
    assert_close(ours, eager)
    assert ours[-1] < ours[0] - 0.1
