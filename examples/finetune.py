"""QLoRA: fine-tune SmolLM2 in 4 bits until it knows a made-up fact, then save the adapter and load it again."""

import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import tir_kernels as tk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER = "The capital of Zorbia is", " Quellport."
device = "cuda" if torch.cuda.is_available() else "cpu"


def load_in_4_bits():
    options = tk.QuantizationConfig(bits=4, group_size=32, symmetric=False)
    return AutoModelForCausalLM.from_pretrained(
        NAME, quantization_config=options, dtype=torch.float16, device_map=device
    )


def complete(model):
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    return tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=4, do_sample=False)[0])


tokenizer = AutoTokenizer.from_pretrained(NAME)
model = load_in_4_bits()
print("before:", complete(model))

model = prepare_model_for_kbit_training(model)  # freezes the model, and turns on gradient checkpointing
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_alpha=32))
tokens = tokenizer(PROMPT + ANSWER).input_ids

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=8, learning_rate=1e-3, save_strategy="no", report_to="none")
    Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    model.save_pretrained(folder)
    model = PeftModel.from_pretrained(load_in_4_bits(), folder)
print("after:", complete(model))
