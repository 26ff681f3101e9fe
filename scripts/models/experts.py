"""`model.generate` at batch 1 on Qwen3-30B-A3B's shape: 4 bits on our kernels, against bfloat16 PyTorch.

Plain, and with a static cache, which `generate` compiles. Each model has a process of its own, as compiling is slow.
Both start in bfloat16 at once, which for the real one's 48 layers takes an H200: `--layers 20` fits a card of 80 GB.
"""

import argparse

import torch
import transformers
from generate import calls, check_rounding, compare, distance, generating, new_process
from llama import TINY, command_line, make_model

import tir_kernels as tk

QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 48,
}


def prepare(options: argparse.Namespace, quantized: bool) -> tuple[int, float]:
    """Gives the weights' bytes, and the distance between the compiled model's logits and the plain one's."""
    tk.register_transformers()  # for both contestants, so that `generate` runs the same loop
    shape = QWEN3_30B_A3B | ({"num_experts": 16, "moe_intermediate_size": TINY["hidden_size"]} if options.tiny else {})
    model = make_model(options, torch.bfloat16, shape, transformers.Qwen3MoeConfig)
    if quantized:
        tk.quantize_model(model, bits=4, group_size=128).set_attn_implementation("tir_kernels")
        torch.cuda.empty_cache()  # of the bfloat16 weights
        tk.warm_up(model)
    calls["plain"] = generating(model, (options.prompt,), options.plain_tokens)
    calls["compiled"] = generating(model, (options.prompt,), options.tokens, cache_implementation="static")
    return model.get_memory_footprint(), distance(calls["plain"], calls["compiled"])


def main() -> None:
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--tokens", type=int, default=256, help="that it generates when compiled")
    parser.add_argument("--plain-tokens", type=int, default=32, help="that it generates when not")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is taken")
    options = parser.parse_args()
    with new_process() as dense, new_process() as quantized:
        prepared = dense.submit(prepare, options, False), quantized.submit(prepare, options, True)
        (before, theirs), (after, ours) = (future.result() for future in prepared)
        print(f"weights: {after / 2**30:.2f} GiB against {before / 2**30:.2f}, or {after / before:.1%}", flush=True)
        for job, tokens in {"compiled": options.tokens, "plain": options.plain_tokens}.items():
            compare(f"4 bits, {job}", tokens, options.rounds, (dense, job), (quantized, job))
        check_rounding("compiled against plain", theirs, ours)


if __name__ == "__main__":
    main()
