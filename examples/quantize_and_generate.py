"""Quantize a model's linear layers to 4 bits while loading it, save it, load it again and generate."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tir_kernels as tk

NAME = "distilbert/distilgpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"

options = tk.QuantizationConfig(bits=4, group_size=32, symmetric=False)  # which also tells transformers of us
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=options, dtype=torch.float16, device_map=device)
print(f"weights: {model.get_memory_footprint() / 2**20:.0f} MiB")

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("Once upon a", return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
