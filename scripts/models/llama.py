"""What the model figures share: a model shaped as Llama-3-8B with random weights, and the command line."""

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
    "max_position_embeddings": 8192,
}
TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def command_line(description: str | None, layers: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--layers", type=int, default=layers, help="of the model's 32")
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script on a CPU")
    return parser


def make_model(options: argparse.Namespace, dtype: torch.dtype = torch.float16) -> Any:
    sizes = LLAMA_3_8B | (TINY | {"num_key_value_heads": 1} if options.tiny else {})
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=options.layers, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {options.layers} layers")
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
