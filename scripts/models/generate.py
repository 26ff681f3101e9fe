"""`model.generate` on our kernels against bfloat16 PyTorch with sdpa. A time covers the whole call, prompt and all.

Llama-3-8B's shape in 4 bits, at batch 1: plain, and with a static cache, which `generate` compiles.
Llama-3.2-3B's shape with only its attention switched, plain: eight padded prompts, and one short one.

Compiling is slow, so each contestant has a process of its own. They get ready side by side, then take turns.
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from llama import DEVICE, LLAMA_3_2_3B, command_line, make_model, seconds

import tir_kernels as tk

UNEVEN_PROMPTS = 1024, 900, 771, 640, 512, 385, 256, 130
calls: dict[str, Callable[[], object]] = {}  # what this process can be asked to time


def generating(model: Any, lengths: tuple[int, ...], tokens: int, **options: Any) -> Callable[..., Any]:
    """Prompts are padded on the left. No token ends a sequence, so every call does the same work."""
    torch.manual_seed(1)
    mask = torch.arange(max(lengths), device=DEVICE).flip(0) < torch.tensor(lengths, device=DEVICE)[:, None]
    ids = torch.randint(1, model.config.vocab_size, mask.shape, device=DEVICE) * mask
    options |= {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    return partial(model.generate, input_ids=ids, attention_mask=mask.long(), **options)


def distance(first: Callable[..., Any], second: Callable[..., Any]) -> float:
    """Between their logits in the first decoding step. Both are made to take token 1 before it."""

    def only_token_1(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.where(torch.arange(scores.shape[1], device=DEVICE) == 1, 0.0, -torch.inf).expand_as(scores)

    options = {"logits_processor": [only_token_1], "return_dict_in_generate": True, "output_logits": True}
    one, other = (call(**options).logits[1] for call in (first, second))
    return float((one - other).norm() / one.norm())


def check_rounding(title: str, pytorchs: float, ours: float) -> None:
    """Rounding grows with depth, to 6% in 32 random layers. So ours is held to twice PyTorch's own."""
    print(f"{title}: logits differ by {ours:.1%}, and PyTorch's own by {pytorchs:.1%}", flush=True)
    if not ours <= 2 * pytorchs + torch.finfo(torch.bfloat16).eps:
        raise SystemExit("that is more than rounding")


def prepare_8b(options: argparse.Namespace, quantized: bool) -> float:
    """Gives the distance between the compiled model's logits and the plain one's."""
    tk.register_transformers()  # for both contestants, so that `generate` runs the same loop
    model = make_model(options, torch.bfloat16)
    if quantized:
        tk.quantize_model(model, bits=4, group_size=128).set_attn_implementation("tir_kernels")
        tk.warm_up(model)
    calls["plain"] = generating(model, (options.prompt,), options.plain_tokens)
    calls["compiled"] = generating(model, (options.prompt,), options.tokens, cache_implementation="static")
    size = sum(x.nbytes for x in model.state_dict().values()) / 2**30
    print(f"8B in {size:.2f} GiB: the first compiled call took {seconds(calls['compiled']):.0f} s", flush=True)
    return distance(calls["plain"], calls["compiled"])


def prepare_3b(options: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Gives eager attention's distance from sdpa, and ours. One process serves both, so they have the same core."""
    tk.register_transformers()
    models = {name: make_model(options, torch.bfloat16, LLAMA_3_2_3B) for name in ("sdpa", "eager", "tir_kernels")}
    for name, model in models.items():
        model.set_attn_implementation(name)
    tk.warm_up(models["tir_kernels"])
    distances = {}
    for job, lengths in {"padded": UNEVEN_PROMPTS, "single": (128,)}.items():
        lengths = tuple(length // 32 for length in lengths) if options.tiny else lengths
        sdpa, eager, ours = (generating(model, lengths, tokens=20) for model in models.values())
        calls.update({f"{job} sdpa": sdpa, f"{job} tir_kernels": ours})
        distances[job] = distance(sdpa, eager), distance(sdpa, ours)
    return distances


def time_call(name: str) -> float:
    return seconds(calls[name])


def compare(title: str, tokens: int, rounds: int, *contestants: tuple[ProcessPoolExecutor, str]) -> None:
    """PyTorch's process and call, then ours. They take turns, so that a drifting clock hits both alike."""
    turns = [[process.submit(time_call, name).result() for process, name in contestants] for _ in range(rounds)]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    times, rates = (
        f"{1e3 * ours:.0f} ms against {1e3 * theirs:.0f}",
        f"{tokens / ours:.0f} against {tokens / theirs:.0f}",
    )
    print(f"{title}: {theirs / ours:.2f}x; {times}; tokens/s {rates}", flush=True)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), transformers.logging.set_verbosity_error)


def parse_options() -> argparse.Namespace:
    parser = command_line(__doc__, layers=32)
    parser.add_argument("--prompt", type=int, default=128, help="tokens, for the 8B shape")
    parser.add_argument("--tokens", type=int, default=256, help="that it generates when compiled")
    parser.add_argument("--plain-tokens", type=int, default=32, help="that it generates when not")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is taken")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with new_process() as dense, new_process() as quantized, new_process() as switched:
        large = dense.submit(prepare_8b, options, False), quantized.submit(prepare_8b, options, True)
        for job, distances in switched.submit(prepare_3b, options).result().items():
            check_rounding(f"3B, {job}, against sdpa", *distances)
        check_rounding("8B, compiled against plain", *(future.result() for future in large))
        for job, tokens in {"compiled": options.tokens, "plain": options.plain_tokens}.items():
            compare(f"8B in 4 bits, {job}", tokens, options.rounds, (dense, job), (quantized, job))
        for job, tokens in {"padded": 20 * len(UNEVEN_PROMPTS), "single": 20}.items():
            contestants = (switched, f"{job} sdpa"), (switched, f"{job} tir_kernels")
            compare(f"3B on our attention, {job}", tokens, options.rounds, *contestants)


if __name__ == "__main__":
    main()
