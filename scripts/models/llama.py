"""What the model figures share: models shaped as Llamas, with random weights, and the command line."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 8192,
}
LLAMA_3_2_3B = LLAMA_3_8B | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_hidden_layers": 28,
    "tie_word_embeddings": True,
}
TINY = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def command_line(description: str | None, layers: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--layers", type=int, default=layers, help="at most this many")
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script on a CPU")
    return parser


def make_model(
    options: argparse.Namespace,
    dtype: torch.dtype = torch.float16,
    shape: dict[str, Any] = LLAMA_3_8B,
    family: Any = transformers.LlamaConfig,
) -> Any:
    layers = min(options.layers, shape["num_hidden_layers"])
    sizes = shape | (TINY if options.tiny else {}) | {"num_hidden_layers": layers}
    torch.manual_seed(0)
    with DEVICE:
        config = family(**sizes, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {layers} layers")
    return model.eval()


def seconds(call: Callable[[], object]) -> float:
    finish = torch.get_device_module(DEVICE).synchronize
    finish()
    start = time.perf_counter()
    call()
    finish()
    return time.perf_counter() - start


def race(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that a drifting clock hits all alike."""
    samples = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in samples) for name in calls}
