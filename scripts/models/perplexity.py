"""A model's perplexity on a text, before and after `quantize_model`."""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tir_kernels as tk

SCHEMES = {
    "8 bits, groups of 128": {"bits": 8},
    "4 bits, groups of 128": {"bits": 4},
    "4 bits, groups of 32, zero points": {"bits": 4, "group_size": 32, "symmetric": False},
}


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    return float(torch.stack([model(ids[None], labels=ids[None]).loss for ids in windows]).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--window", type=int, default=256, help="tokens that are scored together")
    parser.add_argument("--windows", type=int, default=4, help="the most that are scored, from the start of the text")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text(encoding="utf-8-sig")
    ids = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids, device=device)
    if len(ids) < options.window:
        raise SystemExit(f"{options.text} has {len(ids)} tokens; it needs at least --window, {options.window}")
    windows = ids.unfold(0, options.window, options.window)[: options.windows]

    tk.register_transformers()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation="eager")
    print(f"{windows.numel()} tokens; float32, eager: {perplexity(model.to(device), windows):.2f}", flush=True)
    model.set_attn_implementation("tir_kernels")
    print(f"float32, tir_kernels: {perplexity(model, windows):.2f}", flush=True)
    for name, scheme in SCHEMES.items():
        quantized = tk.quantize_model(copy.deepcopy(model).half(), **scheme)
        print(f"{name}: {perplexity(quantized, windows):.2f}", flush=True)


if __name__ == "__main__":
    main()
