"""QLoRA: PEFT's adapters on quantized layers, against the same adapters on float layers with the rounded weights."""

import copy

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import OPTIONS, logits_of, padded, quantized_names, small, transformers
from tests.ops.marks import native

peft = pytest.importorskip("peft")

ADAPTERS = {
    "named": {"target_modules": ["q_proj", "v_proj"]},
    "all-linear": {"target_modules": "all-linear"},
    "dora": {"target_modules": "all-linear", "use_dora": True},
}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*was written to")


def quantized(family="qwen2", device="cpu"):
    return tk.quantize_model(small(family, device, torch.float16), **OPTIONS)


def adapted(model, **options):
    """As if trained a little: an adapter moves a weight by less than half a step of the 4 bits."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    return model


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@native
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_logits_and_gradients_are_those_of_the_float_model(device, adapter):
    base, batch = quantized(device=device), padded(device, None)
    models = [adapted(x, **ADAPTERS[adapter]) for x in (copy.deepcopy(base), base.dequantize())]
    outputs = [model(**batch, labels=batch["input_ids"]) for model in models]
    assert distance(*(output.logits for output in outputs)) < 0.01
    for output in outputs:
        output.loss.backward()
    ours, plain = map(trainable, models)
    assert ours.keys() == plain.keys() and len(quantized_names(models[0])) == 14
    assert max(distance(ours[name].grad, plain[name].grad) for name in plain) < 0.02


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("quantized_first", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_keeps_what_was_learnt(tmp_path, family, dora, quantized_first, safe_merge):
    options = {"target_modules": "all-linear", "use_dora": dora}
    if quantized_first:
        model = adapted(quantized(family), **options)
    else:
        model = tk.quantize_model(adapted(small(family, dtype=torch.float16), **options), **OPTIONS)
    expected = logits_of(model)
    with model.disable_adapter():
        learnt = distance(logits_of(model), expected)
    with pytest.warns(UserWarning, match="now takes 8 bits"):
        merged = model.merge_and_unload(safe_merge=safe_merge)
    assert distance(logits_of(merged), expected) < learnt / 3
    assert len(quantized_names(merged)) == len(quantized_names(quantized(family)))

    merged.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), merged.state_dict(), rtol=0, atol=0)


def test_a_merge_turns_fp8_activations_off_in_its_own_layers(tmp_path):
    base = tk.quantize_model(small("qwen2", dtype=torch.float16), format="fp8", fp8_activations=True)
    merged = adapted(base, target_modules=["q_proj"]).merge_and_unload()
    merged.save_pretrained(tmp_path)
    for model in (merged, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        attention = model.model.layers[0].self_attn
        assert (attention.q_proj.fp8_activations, attention.k_proj.fp8_activations) == (False, True)
        assert attention.q_proj.format is None


def test_quantizing_after_get_peft_model_spares_all_that_trains():
    options = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["o_proj"]}
    model = adapted(small("qwen2", dtype=torch.float16), **options)
    before = trainable(model)
    tk.quantize_model(model, **OPTIONS)
    assert trainable(model).keys() == before.keys() and len(quantized_names(model)) == 12
    logits_of(model, gradients=True).square().mean().backward()
    assert all(parameter.grad.any() for parameter in before.values())


def test_an_adapter_saves_and_loads(tmp_path):
    small("qwen2", dtype=torch.float16).save_pretrained(tmp_path / "base")

    def base(name="base"):
        options = tk.QuantizationConfig(**OPTIONS)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, quantization_config=options)

    model = adapted(base(), target_modules="all-linear", use_dora=True)
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), logits_of(model))
    assert distance(logits_of(base("adapter")), logits_of(model)) < 0.01  # transformers loads it in 16 bits


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_gradient_checkpointing_learns_and_resumes(tmp_path, reentrant):
    small("qwen2", dtype=torch.float16).save_pretrained(tmp_path / "base")
    rows = [{"input_ids": ids, "labels": ids} for ids in padded("cpu", None)["input_ids"]]

    def train(**options):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=tk.QuantizationConfig(**OPTIONS)
        )
        model = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": reentrant})
        assert model.is_gradient_checkpointing
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
        arguments = transformers.TrainingArguments(tmp_path, **steps, use_cpu=True, disable_tqdm=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(**options)
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    losses = train()
    assert losses[-1] < losses[0] - 0.3
    assert train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == pytest.approx(losses, abs=0.02)
