"""Attention against the back ends of PyTorch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error
from tir_kernels.bench.cases.contest import Calls, Contest, copies, rotate

BACKENDS = {
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
CHECKED_SCORES = 4096 * 4096  # the reference covers the last head, or as many of its last queries as have these


def sdpa(peer: str) -> Callable[..., Tensor]:
    """One back end, or for "PyTorch" whichever it chooses."""

    def forced(*inputs: Any, **options: Any) -> Tensor:
        with sdpa_kernel(BACKENDS[peer]):
            return F.scaled_dot_product_attention(*inputs, **options)

    return F.scaled_dot_product_attention if peer == "PyTorch" else forced


@dataclass(frozen=True)
class AttentionCase:
    batch: int
    heads: int
    length: int
    dim: int
    causal: bool = False
    window: int | None = None  # keys before the query's own that it sees
    bias: bool = False  # an additive [1, H, L, S] mask that needs no gradient
    backward: bool = False  # the backward pass alone
    dtype: torch.dtype = torch.float16
    peers: tuple[str, ...] = tuple(BACKENDS)  # also "PyTorch", and "our causal": ours with no window

    @property
    def label(self) -> str:
        options = " causal" * self.causal + f" window {self.window}" * (self.window is not None)
        return f"B{self.batch} H{self.heads} S{self.length} D{self.dim}{options}" + " backward" * self.backward

    @property
    def flops(self) -> float | None:
        forward = 4 * self.batch * self.heads * self.length**2 * self.dim / (2 if self.causal else 1)
        return forward * (2.5 if self.backward else 1) if self.window is None else None

    def passes(self, forward: Callable[[], Any], inputs: list[Tensor], upstream: Tensor) -> Calls:
        """Autograd runs a backward pass on its forward's stream, so prepare on the stream that will be captured."""
        if not self.backward:
            return [forward]
        return [partial(torch.autograd.grad, forward(), inputs, upstream, retain_graph=True)]

    def expected(
        self, inputs: list[Tensor], mask: Tensor | None, upstream: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """The end of the last head: its output, or its dq and, if all its queries are covered, its dk and dv."""
        rows = slice(-(CHECKED_SCORES // self.length), None)
        q, k, v = (x.detach()[-1, -1:].to(dtype).requires_grad_(self.backward) for x in inputs)
        q = q[:, rows]
        output, _ = reference.attention(
            q,
            k,
            v,
            mask=None if mask is None else mask[-1, -1:, rows],
            causal="bottom_right" if self.causal else None,
            window=None if self.window is None else (self.window, 0),
        )
        if not self.backward:
            return (output,)
        return torch.autograd.grad(output, (q, k, v) if q.shape == k.shape else q, upstream[-1, -1:, rows].to(dtype))

    def prepare(self, device: torch.device) -> Contest:
        randn = partial(torch.randn, device=device, dtype=self.dtype)
        shape = (self.batch, self.heads, self.length, self.dim)
        inputs, upstream = [randn(shape, requires_grad=self.backward) for _ in range(3)], randn(shape)
        mask = randn(1, self.heads, self.length, self.length) if self.bias else None

        def through(function: Callable[..., Tensor]) -> Calls:
            return self.passes(partial(function, *inputs, attn_mask=mask, is_causal=self.causal), inputs, upstream)

        if self.window is None:
            ours = through(tk.scaled_dot_product_attention)
        else:
            windowed = partial(tk.attention, *inputs, mask=mask, causal="top_left", window=(self.window, 0))
            ours = self.passes(windowed, inputs, upstream)

        def check() -> dict[str, float]:
            results = ours[0]() if self.backward else [ours[0]()]
            exact, plain = (self.expected(inputs, mask, upstream, dtype) for dtype in (torch.float64, self.dtype))
            triples = zip(results, exact, plain, strict=False)
            return {
                "error": max(error(x[-1, -1:, -y.shape[1] :], y, z) for x, y, z in triples),
                "results in MiB": sum(x.nbytes for x in results) / 2**20,
            }

        peers: dict[str, Callable[[], Calls]] = {
            name: partial(through, tk.scaled_dot_product_attention if name == "our causal" else sdpa(name))
            for name in self.peers
        }
        return Contest(ours, peers, check, self.flops)


@dataclass(frozen=True)
class DecodeCase:
    """One new token a sequence, against a full cache."""

    batch: int
    length: int
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    dtype: torch.dtype = torch.float16
    peers: tuple[str, ...] = ("flash", "cuDNN")

    @property
    def label(self) -> str:
        return f"B{self.batch} S{self.length} decode"

    def prepare(self, device: torch.device) -> Contest:
        randn = partial(torch.randn, device=device, dtype=self.dtype)
        query = randn(self.batch, self.heads, 1, self.dim)
        key, value = (randn(self.batch, self.key_heads, self.length, self.dim) for _ in range(2))
        caches = copies((key, value), key.nbytes + value.nbytes)
        lengths = torch.full((self.batch,), self.length, dtype=torch.int32, device=device)
        ours = rotate(lambda k, v: tk.kvcache_attention(query, k, v, lengths), caches)

        def check() -> dict[str, float]:
            exact, plain = (
                reference.attention(*(x[-1].to(dtype) for x in (query, key, value)))[0]
                for dtype in (torch.float64, self.dtype)
            )
            return {"error": error(ours[0]()[-1], exact, plain)}

        peers: dict[str, Callable[[], Calls]] = {
            name: partial(rotate, partial(sdpa(name), query, enable_gqa=True), caches) for name in self.peers
        }
        return Contest(ours, peers, check)
