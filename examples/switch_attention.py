"""Run a transformers model on these kernels: register them, and name them when loading."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tir_kernels as tk

NAME = "distilbert/distilgpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"

tk.register_transformers()
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="tir_kernels").to(device)

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
batch = tokenizer(["The ferry leaves the harbour at", "Once upon a"], padding=True, return_tensors="pt").to(device)
tokens = model.generate(**batch, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.pad_token_id)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
