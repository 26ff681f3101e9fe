"""Training as most programs run it: eagerly, with no CUDA graph, so that the host's time counts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error, errors
from tir_kernels.bench.cases.contest import Contest

CHAIN_LENGTH = 8


def chain(operator: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """Each call's output is the next one's first argument."""
    for _ in range(CHAIN_LENGTH):
        x = operator(x, *others)
    return x


def chain_contest(
    ours: Callable[..., Tensor], peer: Callable[..., Tensor], formula: Callable[..., Any], inputs: list[Tensor]
) -> Contest:
    leaves, upstream = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[0])

    def step(operator: Callable[..., Tensor]) -> None:
        torch.autograd.grad(chain(operator, *leaves), leaves, upstream)

    def check() -> dict[str, float]:
        ours(*leaves).backward(upstream)  # so that the call which is checked is replayed, as the timed ones are
        return {"error": max(errors(ours, formula, *leaves).values())}

    return Contest([partial(step, ours)], {"PyTorch": lambda: [partial(step, peer)]}, check)


@dataclass(frozen=True)
class AttentionChainCase:
    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> str:
        return f"{CHAIN_LENGTH} attention calls on {list(self.shape)}"

    def prepare(self, device: torch.device) -> Contest:
        inputs = [torch.randn(self.shape, device=device, dtype=self.dtype) for _ in "qkv"]
        ours, peer = tk.scaled_dot_product_attention, F.scaled_dot_product_attention
        return chain_contest(ours, peer, lambda *heads: reference.attention(*heads)[0], inputs)


@dataclass(frozen=True)
class LinearChainCase:
    size: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> str:
        return f"{CHAIN_LENGTH} linear calls on [{self.size}, {self.size}]"

    def prepare(self, device: torch.device) -> Contest:
        x, weight = (torch.randn(self.size, self.size, device=device, dtype=self.dtype) for _ in range(2))
        return chain_contest(tk.linear, F.linear, reference.linear, [x, weight * self.size**-0.5])


@dataclass(frozen=True)
class TrainingStepCase:
    """A timm model's forward pass under bfloat16 autocast, its backward pass, and a step of AdamW."""

    model: str
    batch: int

    @property
    def label(self) -> str:
        return f"{self.model}, batch {self.batch}"

    def prepare(self, device: torch.device) -> Contest:
        try:
            import timm
        except ModuleNotFoundError as missing:
            raise ModuleNotFoundError(f"this case trains a model of timm's: pip install timm ({missing})") from None
        model = timm.create_model(self.model).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        images = torch.randn(self.batch, *model.pretrained_cfg["input_size"], device=device)
        labels = torch.randint(model.num_classes, (self.batch,), device=device)

        def logits(attention: Callable[[], AbstractContextManager[Any]]) -> Tensor:
            with attention(), torch.autocast(device.type, torch.bfloat16):
                return model(images)

        def step(attention: Callable[[], AbstractContextManager[Any]]) -> None:
            F.cross_entropy(logits(attention).float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        @torch.no_grad()
        def check() -> dict[str, float]:
            return {"error": error(logits(tk.use_for_sdpa), model(images).double(), logits(nullcontext))}

        return Contest([partial(step, tk.use_for_sdpa)], {"PyTorch": lambda: [partial(step, nullcontext)]}, check)
