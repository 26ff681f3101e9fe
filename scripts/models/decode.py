"""Decoding at batch 1 under a CUDA graph: 4-bit weights and our attention, against float16 PyTorch with sdpa.

Both run transformers' own layers over a static cache. With --compile, torch.compile also fuses the norms, the rotary
embedding and the activation of both, as `generate` does with such a cache; one layer is compiled, and serves all.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from llama import DEVICE, command_line, make_model, race
from torch import Tensor

import tir_kernels as tk


class LayerCache:
    """One layer's static cache, holding a random prompt. transformers' is indexed by layer, which would recompile."""

    def __init__(self, config: Any, length: int, position: Tensor) -> None:
        shape = 1, config.num_key_value_heads, length, config.head_dim
        self.keys, self.values = (torch.randn(shape, dtype=torch.float16, device=DEVICE) for _ in range(2))
        self.position = position

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, key), self.values.index_copy_(2, self.position, value)


class Decoder:
    def __init__(self, model: Any, prompt: int, tokens: int, compiled: bool) -> None:
        self.model, self.prompt, self.tokens = model, prompt, tokens
        self.token = torch.ones(1, 1, dtype=torch.long, device=DEVICE)
        self.position, self.slots = self.token.new_full((1,), prompt), torch.arange(prompt + tokens, device=DEVICE)
        torch.manual_seed(1)
        self.caches = [LayerCache(model.config, prompt + tokens, self.position) for _ in model.model.layers]
        forward = type(model.model.layers[0]).forward
        self.keyword = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
        self.forward = torch.compile(forward, fullgraph=True, dynamic=False) if compiled else forward
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0
        self.first_logits = self.step().float()
        self.replay = captured(self.step)

    def step(self) -> Tensor:
        body = self.model.model
        x = body.embed_tokens(self.token)
        shared = {"position_embeddings": body.rotary_emb(x, self.position[None])}
        shared["attention_mask"] = (self.slots <= self.position).view(1, 1, 1, -1)
        for layer, cache in zip(body.layers, self.caches, strict=True):
            x = self.forward(layer, x, **shared, **{self.keyword: cache})
        logits = self.model.lm_head(body.norm(x))
        self.token.copy_(logits.argmax(-1))
        self.position += 1
        return logits

    def __call__(self) -> None:
        self.position.fill_(self.prompt)
        for _ in range(self.tokens):
            self.replay()


def captured(step: Callable[[], object]) -> Callable[[], object]:
    if DEVICE.type != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def weight_bytes(model: Any) -> int:
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


@torch.no_grad()
def main() -> None:
    parser = command_line(__doc__, layers=32)
    parser.add_argument("--prompt", type=int, default=448, help="tokens already in the cache")
    parser.add_argument("--tokens", type=int, default=64, help="to decode in each round, at least 3")
    parser.add_argument("--compile", action="store_true", help="measure with torch.compile as well")
    options = parser.parse_args()

    tk.register_transformers()
    plain = make_model(options)
    ours = tk.quantize_model(copy.deepcopy(plain), bits=4, group_size=128)
    ours.set_attn_implementation("tir_kernels")
    for name, module in ours.named_modules():  # the same weights in both, so that their logits can be compared
        if isinstance(module, tk.QuantLinear):
            plain.get_submodule(name).weight.copy_(module.weight.dequantize())
    theirs, own = weight_bytes(plain), weight_bytes(ours)
    print(f"weights: {own / 2**30:.2f} GiB against {theirs / 2**30:.2f} GiB, {own / theirs:.1%}")

    for compiled in (False, True)[: 1 + options.compile]:
        first, second = (Decoder(model, options.prompt, options.tokens, compiled) for model in (plain, ours))
        apart = float((first.first_logits - second.first_logits).norm() / first.first_logits.norm())
        rates = {name: options.tokens / x for name, x in race({"float16": first, "4 bits": second}, 5).items()}
        print(
            f"{'compiled' if compiled else 'eager'} layers: {rates['4 bits']:.1f} tokens/s against "
            f"{rates['float16']:.1f}, {rates['4 bits'] / rates['float16']:.2f}x; logits differ by {apart:.2%}",
            flush=True,
        )
        if not apart < 0.05:
            raise SystemExit("the logits differ by more than rounding")


if __name__ == "__main__":
    main()
