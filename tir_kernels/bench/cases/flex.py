"""Programmable attention against compiled FlexAttention on the same BlockMask, and against our own other paths."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error
from tir_kernels.bench.cases.contest import Calls, Contest

FLEX, BUILT_IN, BLOCK_MASK, FIXED_TABLE = "FlexAttention", "our causal", "our BlockMask", "our fixed table"
VARIANTS = ("causal", "documents", "prefix", "neighbourhood", "alibi", "relative", "softcap-window")
DOCUMENTS, PREFIX, IMAGE_WIDTH, REACH, FARTHEST, CAP, WINDOW = 12, 1000, 128, 6, 128, 30.0, 1024


class Mods(NamedTuple):
    score: Callable[..., Tensor] | None
    mask: Callable[..., Tensor] | None


def mods_of(name: str, table: Tensor, length: int) -> Mods:
    """`table` is [heads, 2 * FARTHEST + 1]."""
    heads, device = len(table), table.device
    starts = torch.randperm(length, generator=torch.Generator().manual_seed(0))[: DOCUMENTS - 1].sort().values
    document = torch.bucketize(torch.arange(length), starts, right=True).to(device)
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)

    def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i >= j

    def neighbourhood(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        down, across = i // IMAGE_WIDTH - j // IMAGE_WIDTH, i % IMAGE_WIDTH - j % IMAGE_WIDTH
        return (down.abs() <= REACH) & (across.abs() <= REACH)

    return {
        "causal": Mods(None, causal),
        "documents": Mods(None, lambda b, h, i, j: (document[i] == document[j]) & (i >= j)),
        "prefix": Mods(None, lambda b, h, i, j: (j < PREFIX) | (i >= j)),
        "neighbourhood": Mods(None, neighbourhood),
        "alibi": Mods(lambda score, b, h, i, j: score + slopes[h] * (j - i), causal),
        "relative": Mods(lambda s, b, h, i, j: s + table[h, torch.clamp(j - i, -FARTHEST, FARTHEST) + FARTHEST], None),
        "softcap-window": Mods(
            lambda score, b, h, i, j: CAP * torch.tanh(score / CAP), lambda b, h, i, j: (i >= j) & (i - j < WINDOW)
        ),
    }[name]


@dataclass(frozen=True)
class FlexCase:
    variant: str
    backward: bool = False  # the backward pass alone
    peer: str = FLEX
    learnt: bool = False  # the relative variant's table needs a gradient
    dense: bool = False  # ours is `attention` with the mask as a tensor
    shape: tuple[int, int, int, int] = (2, 16, 8192, 128)
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> str:
        words = [self.variant, "learnt" * self.learnt, "dense" * self.dense, "B{} H{} S{} D{}".format(*self.shape)]
        return " ".join(filter(None, [*words, "backward" * self.backward]))

    def prepare(self, device: torch.device) -> Contest:
        _, heads, length, _ = self.shape
        randn = partial(torch.randn, self.shape, device=device, dtype=self.dtype)
        inputs, upstream = [randn(requires_grad=self.backward) for _ in "qkv"], randn()
        table = torch.randn(heads, 2 * FARTHEST + 1, device=device)
        fixed = mods_of(self.variant, table, length)
        learnt = [table.clone().requires_grad_()] if self.learnt else []
        mods = mods_of(self.variant, learnt[0], length) if learnt else fixed
        block_mask = mods.mask and tk.create_block_mask(mods.mask, None, None, length, length, device)

        def passes(forward: Callable[[], Any], *leaves: Tensor) -> Calls:
            if not self.backward:
                return [forward]
            return [partial(torch.autograd.grad, forward(), [*inputs, *leaves], upstream, retain_graph=True)]

        def flex(operator: Callable[..., Any], mods: Mods = fixed) -> Callable[[], Any]:
            return partial(operator, *inputs, mods.score, block_mask)

        def compiled() -> Calls:
            from torch.nn.attention.flex_attention import flex_attention

            torch.compiler.reset()  # or the suite would pass Dynamo's limit on recompiling, and time the eager path
            with torch._functorch.config.patch(donated_buffer=False):  # the backward pass runs many times
                return passes(flex(torch.compile(flex_attention, dynamic=False)))

        if self.dense and mods.mask:
            at = torch.arange(length, device=device)
            ours = passes(partial(tk.attention, *inputs, mask=mods.mask(0, 0, at[:, None], at)))
        else:
            ours = passes(flex(tk.flex_attention, mods), *learnt)

        def expected(dtype: torch.dtype) -> tuple[Tensor, ...]:
            """Of the first head."""
            qkv = [x.detach()[:1, :1].to(dtype).requires_grad_(self.backward) for x in inputs]
            query, key, value = qkv
            output, _ = reference.flex_attention(query, key, value, *fixed)
            return torch.autograd.grad(output, qkv, upstream[:1, :1].to(dtype)) if self.backward else (output,)

        def check() -> dict[str, float]:
            results = ours[0]()[:3] if self.backward else [ours[0]()]
            actual = [x[:1, :1] for x in results]
            return {"error": max(map(error, actual, expected(torch.float64), expected(self.dtype)))}

        peers: dict[str, Callable[[], Calls]] = {
            FLEX: compiled,
            BUILT_IN: lambda: passes(partial(tk.attention, *inputs, causal="top_left")),
            **dict.fromkeys((BLOCK_MASK, FIXED_TABLE), lambda: passes(flex(tk.flex_attention))),
        }
        return Contest(ours, {self.peer: peers[self.peer]}, check)


def both_passes(name: str, *cases: FlexCase) -> dict[str, list[FlexCase]]:
    return {f"{name}forward": list(cases), f"{name}backward": [replace(case, backward=True) for case in cases]}


AGAINST_FLEX = (
    both_passes("without relative, ", *(FlexCase(name) for name in VARIANTS if name != "relative"))
    | both_passes("documents, ", FlexCase("documents"))
    | both_passes("relative, ", FlexCase("relative"))
)
AGAINST_OURS = (
    both_passes("causal as a mask_mod, ", FlexCase("causal", peer=BUILT_IN))
    | both_passes("a dense mask, ", FlexCase("documents", peer=BLOCK_MASK, dense=True))
    | {"the table's gradient": [FlexCase("relative", backward=True, peer=FIXED_TABLE, learnt=True)]}
)
SMALL_CALLS = [FlexCase(name, shape=(1, 2, 128, 64)) for name in ("documents", "alibi")]
