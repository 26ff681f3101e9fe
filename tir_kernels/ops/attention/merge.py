"""merge_attention: one result from those over disjoint sets of keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops import checks
from tir_kernels.ops.checks import FLOATS, NAMES
from tir_kernels.ops.library import Operator
from tir_kernels.specs import Merge
from tir_kernels.specs.attention import TABLE_COLUMNS


def allocate(parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return parts.new_empty(parts.shape[1:]), lses.new_empty(lses.shape[1:])


def compute(parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Parts are [P, ..., D], and their LSEs [P, ...]."""
    out, lse = allocate(parts, lses)
    if out.numel():
        rows, name = (1, lse.numel()), NAMES[parts.dtype]
        checks.lengths("the rows and the columns to merge", lse.numel(), out.shape[-1])
        stats = torch.stack((lses, (lses != -math.inf).float()), -1).contiguous().view(-1, *rows, 2)
        parts = parts.contiguous().view(len(parts), *rows, -1)
        runtime.select(Merge(name, name), (out.numel(),), out.device)(
            Parts=parts,
            PartStats=stats,
            Shares=lse.new_empty((0, TABLE_COLUMNS), dtype=torch.int32),
            sequences=1,
            unit=1.0,
            Out=out.view(1, *rows, -1),
            Stats=lse.new_empty((1, 1, 0, 2)),
            Lse=lse.view(1, *rows),
        )
    return out, lse


def save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def shares(parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Each part's weight in the result, and the parts in float32. Both are 0 where a part had no keys."""
    empty = lses.isneginf()
    weights = torch.where(empty, 0, lses.masked_fill(empty.all(0), 0).softmax(0))
    return weights, torch.where(empty[..., None], 0, parts).float()


def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor, Tensor]:
    parts, lses = ctx.saved_tensors
    weights, values = shares(parts, lses)
    grad_out = parts.new_zeros(parts.shape[1:]) if grad_out is None else grad_out
    dots = (values * grad_out).sum(-1)
    grad_lses = weights * (dots - (weights * dots).sum(0) + (0 if grad_lse is None else grad_lse))
    return (weights[..., None] * grad_out).to(parts.dtype), grad_lses


def tangent(inputs: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    parts, lses = inputs
    tangent_parts, tangent_lses = (
        torch.zeros_like(x) if t is None else t for x, t in zip(inputs, tangents, strict=True)
    )
    weights, values = shares(parts, lses)
    empty = lses.isneginf()
    tangent_parts, tangent_lses = tangent_parts.masked_fill(empty[..., None], 0), tangent_lses.masked_fill(empty, 0)
    tangent_lse = (weights * tangent_lses).sum(0)
    terms = tangent_parts + (tangent_lses - tangent_lse)[..., None] * values
    return (weights[..., None] * terms).sum(0).to(parts.dtype), tangent_lse


def batched(samples: int, is_batched: Sequence[bool], parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The samples become more rows."""
    pairs = zip((parts, lses), is_batched, strict=True)
    return merge(*((x if has_samples else x.expand(samples, *x.shape)).transpose(0, 1) for x, has_samples in pairs))


merge = Operator("merge_attention", compute, allocate)
merge.differentiate(save, backward, tangent)
merge.batch(batched)


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and the LSE over all keys, from those over disjoint sets of them.

    Outputs are [B, H, L, Dv] with LSEs of [B, H, L], or [tokens, H, Dv] with LSEs of [H, tokens].
    Outputs of different dtypes are merged in float32.
    """
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, list | tuple | Tensor):
            raise TypeError(f"{name} is a {type(parts).__name__}; it must be a sequence of tensors")
    if len(outputs) == 0 or len(lses) != len(outputs):
        raise ValueError(f"outputs has {len(outputs)} tensors and lses {len(lses)}; they must pair up, at least once")
    first = outputs[0]
    for n, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        checks.tensor(f"outputs[{n}]", output, FLOATS, first if n else None)
        right = output.ndim in (3, 4) and output.shape == first.shape and output.shape[-1] > 0
        checks.shape(f"outputs[{n}]", output, right, "be [B, H, L, Dv] or [tokens, H, Dv], the same for all")
        checks.tensor(f"lses[{n}]", lse, (torch.float32,), first)
        rows = first.shape[:3] if first.ndim == 4 else (first.shape[1], first.shape[0])
        if lse.shape != rows:
            raise checks.bad_shape(f"lses[{n}]", lse, f"be {list(rows)}")
    if first.ndim == 4:
        return merge(torch.stack(list(outputs)), torch.stack(list(lses)))
    out, lse = merge(torch.stack(list(outputs)), torch.stack([lse.mT for lse in lses]))
    return out, lse.mT
