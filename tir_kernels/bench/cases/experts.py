"""A layer of experts and its first grouped product, against compiled PyTorch, routed by the top k of random scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error
from tir_kernels.bench.cases.contest import Calls, Contest, rotate, sample

ROUTINGS = 8  # that a small batch takes in turn, so that L2 holds none of its experts
SMALL_BATCH = 256
PYTORCH, OUR_DENSE = "PyTorch", "our dense"


@dataclass(frozen=True)
class Experts:
    name: str
    count: int
    choices: int
    hidden: int
    intermediate: int


QWEN, MIXTRAL = Experts("Qwen3-30B-A3B", 128, 8, 2048, 768), Experts("Mixtral", 8, 2, 4096, 14336)


# Cases of one layer follow each other, and share its weights.
@lru_cache(maxsize=1)
def dense_weights(layer: Experts, device: torch.device) -> tuple[Tensor, Tensor]:
    def draw(outputs: int, inputs: int) -> Tensor:
        return torch.randn(layer.count, outputs, inputs, dtype=torch.bfloat16, device=device).mul_(inputs**-0.5)

    return draw(2 * layer.intermediate, layer.hidden), draw(layer.hidden, layer.intermediate)


@lru_cache(maxsize=1)
def quantized_weights(layer: Experts, bits: int, device: torch.device) -> list[tk.QuantizedWeight]:
    return [tk.quantize(weight, bits=bits) for weight in dense_weights(layer, device)]


def routing(layer: Experts, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    scores, ids = torch.randn(tokens, layer.count, device=device).topk(layer.choices)
    return ids, scores.softmax(-1).bfloat16()


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and the groups' offsets."""
    in_order, order = ids.flatten().sort()
    return order, torch.searchsorted(in_order, torch.arange(experts, device=ids.device), right=True, out_int32=True)


def pytorch_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    order, offsets = sort(ids, len(down))
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offsets).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * up, down.mT, offsets)
    return (torch.empty_like(y).index_copy(0, order, y).view(*ids.shape, -1) * weights[..., None]).sum(1)


def compiled_layer(device: torch.device) -> Callable[..., Tensor]:
    torch.compiler.reset()  # or the suite's many shapes would pass the limit on recompiling, and run eagerly
    return torch.compile(pytorch_layer, dynamic=False, fullgraph=True, disable=device.type == "cpu")


def by_expert(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The reference in x's dtype, with no more than one expert in that dtype at a time."""
    experts = (slice(e, e + 1) for e in ids.unique().tolist())
    terms = [reference.moe(x, gate_up[e].to(x), down[e].to(x), ids - e.start, weights.to(x)) for e in experts]
    return torch.stack(terms).sum(0)


@dataclass(frozen=True)
class MoeCase:
    layer: Experts
    tokens: int
    bits: int | None = None  # of our experts. PyTorch's stay in bfloat16.
    backward: bool = False

    @property
    def label(self) -> str:
        return f"{self.layer.name} T{self.tokens}" + f" {self.bits}-bit" * bool(self.bits) + " training" * self.backward

    def prepare(self, device: torch.device) -> Contest:
        layer, dense = self.layer, dense_weights(self.layer, device)
        own = quantized_weights(layer, self.bits, device) if self.bits else dense
        x, upstream = torch.randn(2, self.tokens, layer.hidden, dtype=torch.bfloat16, device=device)
        routings = [routing(layer, self.tokens, device) for _ in range(ROUTINGS if self.tokens <= SMALL_BATCH else 1)]

        def run(
            function: Callable[..., Tensor], experts: Any, x: Tensor, upstream: Tensor, ids: Tensor, weights: Tensor
        ) -> Any:
            if not self.backward:
                return (function(x, *experts, ids, weights),)
            x, weights, *experts = leaves = [each.detach().requires_grad_() for each in (x, weights, *experts)]
            out = function(x, *experts, ids, weights)
            return out.detach(), *torch.autograd.grad(out, leaves, upstream)

        ours = rotate(partial(run, tk.moe, own, x, upstream), routings)

        def check() -> dict[str, float]:
            """Of some tokens: the output, and the gradients of the input and of the routing's weights."""
            rows = sample(self.tokens, device, 16)
            stacks = [each if isinstance(each, Tensor) else each.dequantize(torch.float32) for each in own]
            ids, weights = (each[rows] for each in routings[-1])

            def expected(dtype: torch.dtype) -> Any:
                def function(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
                    return by_expert(x, stacks[0], stacks[1], ids, weights)

                return run(function, (), x[rows].to(dtype), upstream[rows].to(dtype), ids, weights.to(dtype))

            results = zip(ours[-1](), expected(torch.float64), expected(torch.bfloat16), strict=False)
            chosen = sum(len(ids.unique()) for ids, _ in routings) / len(routings)
            mebibytes = chosen * 3 * layer.hidden * layer.intermediate * (self.bits or 16) / 8 / 2**20
            worst = max(error(actual[rows], exact, plain) for actual, exact, plain in results)
            return {"error": worst, "chosen experts in MiB": mebibytes}

        def pytorch() -> Calls:
            return rotate(partial(run, compiled_layer(device), dense, x, upstream), routings)

        flops = 6.0 * self.tokens * layer.choices * layer.hidden * layer.intermediate * (3 if self.backward else 1)
        return Contest(ours, {PYTORCH: pytorch}, check, flops)


@dataclass(frozen=True)
class GroupedCase:
    """The layer's first product alone, on rows that are sorted already."""

    layer: Experts
    tokens: int

    @property
    def label(self) -> str:
        return f"{self.layer.name} T{self.tokens} product"

    def prepare(self, device: torch.device) -> Contest:
        (weights, _), (ids, _) = dense_weights(self.layer, device), routing(self.layer, self.tokens, device)
        _, offsets = sort(ids, self.layer.count)
        x = torch.randn(ids.numel(), self.layer.hidden, dtype=torch.bfloat16, device=device)
        ours = partial(tk.grouped_matmul, x, weights.mT, offsets)

        def check() -> dict[str, float]:
            outputs = sample(weights.shape[1], device, 32)
            some = weights[:, outputs].mT
            exact, plain = (reference.grouped_matmul(x.to(t), some.to(t), offsets) for t in (torch.float64, x.dtype))
            return {"error": error(ours()[:, outputs], exact, plain)}

        peers: dict[str, Callable[[], Calls]] = {
            PYTORCH: lambda: [partial(torch._grouped_mm, x, weights.mT, offsets)],
            OUR_DENSE: lambda: [partial(tk.linear, x, weights[0])],  # as many operations, by one expert
        }
        return Contest([ours], peers, check, 2.0 * x.numel() * weights.shape[1])
