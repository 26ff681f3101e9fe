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
DROPOUT_SEED = 1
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
    key_heads: int | None = None  # these three are the queries' unless given
    keys: int | None = None
    value_dim: int | None = None
    dropout: float = 0.0
    name: str = ""  # of the model that calls attention so

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """Of the query, the key, the value and the output."""
        queries = self.batch, self.heads, self.length
        keys = self.batch, self.key_heads or self.heads, self.keys or self.length
        value_dim = self.value_dim or self.dim
        return [(*queries, self.dim), (*keys, self.dim), (*keys, value_dim), (*queries, value_dim)]

    @property
    def label(self) -> str:
        words = [
            self.name,
            f"B{self.batch}",
            f"H{self.heads}" + f"/{self.key_heads}" * bool(self.key_heads),
            f"L{self.length} S{self.keys}" if self.keys else f"S{self.length}",
            f"D{self.dim}" + f"/{self.value_dim}" * bool(self.value_dim),
            "causal" * self.causal,
            f"window {self.window}" * (self.window is not None),
            "bias" * self.bias,
            "dropout" * bool(self.dropout),
            "float32" * (self.dtype == torch.float32),
            "backward" * self.backward,
        ]
        return " ".join(filter(None, words))

    @property
    def flops(self) -> float | None:
        _, (_, _, keys, _), (*_, value_dim), _ = self.shapes
        scores = self.batch * self.heads * self.length * keys / (2 if self.causal else 1)
        columns = 3 * self.dim + 2 * value_dim if self.backward else self.dim + value_dim
        return 2 * scores * columns if self.window is None else None

    def passes(self, forward: Callable[[], Any], inputs: list[Tensor], upstream: Tensor) -> Calls:
        """Autograd runs a backward pass on its forward's stream, so prepare on the stream that will be captured."""
        if not self.backward:
            return [forward]
        return [partial(torch.autograd.grad, forward(), inputs, upstream, retain_graph=True)]

    def dropout_factors(self, inputs: list[Tensor]) -> Tensor:
        """What dropout multiplies the last head's weights by, in the first call after `DROPOUT_SEED` is set.

        With equal scores and values that are columns of the identity, the output shows which weights were kept.
        """
        query, key, value = map(torch.zeros_like, inputs)
        (*_, keys, width), kept = value.shape, []
        identity = torch.eye(keys, keys + width, device=value.device)
        for first in range(0, keys, width):
            value[-1, -1] = identity[:, first : first + width]
            torch.manual_seed(DROPOUT_SEED)
            output: Any = tk.attention(query, key, value, dropout_p=self.dropout)
            kept.append(output[-1, -1:] != 0)
        return torch.cat(kept, -1)[..., :keys].double() / (1 - self.dropout)

    def expected(
        self, inputs: list[Tensor], mask: Tensor | None, dropout: Tensor | None, upstream: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """The end of the last head: its output, or its dq and, if no other query adds to them, its dk and dv."""
        rows = slice(-(CHECKED_SCORES // inputs[1].shape[2]), None)
        q, k, v = (x.detach()[-1, -1:].to(dtype).requires_grad_(self.backward) for x in inputs)
        q = q[:, rows]
        output, _ = reference.attention(
            q,
            k,
            v,
            mask=None if mask is None else mask[-1, -1:, rows],
            causal="bottom_right" if self.causal else None,
            window=None if self.window is None else (self.window, 0),
            dropout=None if dropout is None else dropout[:, rows],
        )
        if not self.backward:
            return (output,)
        is_whole = q.shape[1] == self.length and not self.key_heads
        return torch.autograd.grad(output, (q, k, v) if is_whole else q, upstream[-1, -1:, rows].to(dtype))

    def prepare(self, device: torch.device) -> Contest:
        randn = partial(torch.randn, device=device, dtype=self.dtype)
        *shapes, output_shape = self.shapes
        inputs, upstream = [randn(shape, requires_grad=self.backward) for shape in shapes], randn(output_shape)
        mask = randn(1, self.heads, self.length, self.keys or self.length) if self.bias else None
        options = {"attn_mask": mask, "dropout_p": self.dropout, "is_causal": self.causal}

        def through(function: Callable[..., Tensor]) -> Calls:
            return self.passes(partial(function, *inputs, **options, enable_gqa=bool(self.key_heads)), inputs, upstream)

        torch.manual_seed(DROPOUT_SEED)
        if self.window is None:
            ours = through(tk.scaled_dot_product_attention)
        else:
            windowed = partial(tk.attention, *inputs, mask=mask, causal="top_left", window=(self.window, 0))
            ours = self.passes(windowed, inputs, upstream)

        def check() -> dict[str, float]:
            torch.manual_seed(DROPOUT_SEED)
            results = ours[0]() if self.backward else [ours[0]()]
            dropout = self.dropout_factors(inputs) if self.dropout else None
            exact, plain = (
                self.expected(inputs, mask, dropout, upstream, each) for each in (torch.float64, self.dtype)
            )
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
        return f"B{self.batch} H{self.heads}/{self.key_heads} S{self.length} D{self.dim} decode"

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
