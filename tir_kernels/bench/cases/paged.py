"""Attention over a cache of shuffled pages, as a server keeps it. PyTorch has no such kernel to be the peer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error
from tir_kernels.bench.cases.contest import Calls, Contest

PAGE = 16
CHECKED_QUERIES = 64  # the last of a sequence
READ_FLOOR, CONTIGUOUS = "read floor", "our contiguous"


@dataclass(frozen=True)
class PagedCase:
    """The live keys and values should far exceed L2, as nothing is rotated."""

    lengths: tuple[int, ...]
    new_tokens: int = 1
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    latent_dim: int | None = None  # if given, the values are a view of so many of the keys' first columns
    dtype: torch.dtype = torch.bfloat16
    # A float32 sum over as many bytes as are live, or our own causal attention on keys that are not in pages.
    peer: str = READ_FLOOR

    @property
    def label(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        lengths = f"{shortest} to " * (shortest < longest) + str(longest)
        return f"B{len(self.lengths)} H{self.heads}/{self.key_heads} L{self.new_tokens} S{lengths} D{self.dim}"

    def shuffled_table(self, device: torch.device) -> tuple[Tensor, int]:
        """The block table, as wide as the longest sequence needs, and the number of pages in use."""
        needed = [-(-length // PAGE) for length in self.lengths]
        rows = torch.randperm(sum(needed), dtype=torch.int32).split(needed)
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).to(device), sum(needed)

    def prepare(self, device: torch.device) -> Contest:
        randn = partial(torch.randn, device=device, dtype=self.dtype)
        (table, pages), batch = self.shuffled_table(device), len(self.lengths)
        query, keys = randn(batch, self.heads, self.new_tokens, self.dim), randn(pages, self.key_heads, PAGE, self.dim)
        values = keys[..., : self.latent_dim] if self.latent_dim else randn(keys.shape)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        ours: Callable[[], Any] = partial(tk.kvcache_attention, query, keys, values, lengths, block_table=table)

        def expected(sequence: int, dtype: torch.dtype) -> Tensor:
            """Of the last head."""
            q, k, v = query[sequence, None, -1:, -CHECKED_QUERIES:], keys[:, -1:], values[:, -1:]
            inputs = q.to(dtype), k.to(dtype), v.to(dtype), lengths[sequence, None]
            return reference.kvcache_attention(*inputs, block_table=table[sequence, None])[0][0]

        def check() -> dict[str, float]:
            out = ours()[:, -1:, -CHECKED_QUERIES:]
            ends = {0, batch - 1}
            return {"error": max(error(out[b], expected(b, torch.float64), expected(b, self.dtype)) for b in ends)}

        def read_floor() -> Calls:
            live = sum(self.lengths) * self.key_heads * self.dim * self.dtype.itemsize * (1 if self.latent_dim else 2)
            return [torch.zeros(live // torch.float32.itemsize, device=device).sum]

        def contiguous() -> Calls:
            k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in (keys, values))
            return [partial(tk.attention, query, k, v, causal="bottom_right")]

        return Contest([ours], {self.peer: read_floor if self.peer == READ_FLOOR else contiguous}, check)
