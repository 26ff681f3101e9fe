"""The attention operator. It gives the output, the LSE, and the statistics that the backward pass needs."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.attention import key_parts
from tir_kernels.ops.attention.backward import Gradients, attention_backward
from tir_kernels.ops.attention.batching import as_one_batch
from tir_kernels.ops.attention.problem import FIRST_SCALAR, SCHEMA, Problem, empty_like_heads
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import fill, zero
from tir_kernels.runtime.plans import logged
from tir_kernels.specs import Attention, Merge

attention_spec = cache(Attention)
Results = tuple[Tensor, Tensor, Tensor]


def allocate(*arguments: Any) -> Results:
    """After a `Problem` comes whether to keep the statistics. If not, they have no rows."""
    problem, (keep,) = Problem.split(arguments)
    (B, H, L, _), query = problem.query.shape, problem.query
    out = empty_like_heads(query, problem.value.shape[3], by_token=problem.layout == "varlen")
    lse = query.new_empty((B, H, L), dtype=torch.float32)
    return out, lse, lse.new_empty((B, H, L if keep else 0, 2))


def compute(*arguments: Any) -> Results:
    problem, _ = Problem.split(arguments)
    out, lse, stats = map(runtime.scratch, allocate(*arguments))
    is_empty = problem.is_empty
    if is_empty or problem.layout == "varlen":  # tokens outside every sequence belong to no thread block
        zero(out)
        zero(stats)
        fill(lse, -math.inf)
    if not is_empty and out.numel():
        launch(problem, out, lse, stats)
    elif problem.sinks is not None:
        write_sinks_alone(lse, problem.sinks, problem.first if problem.layout == "varlen" else None)
    return out, lse, stats


@logged
def write_sinks_alone(lse: Tensor, sinks: Tensor, offsets: Tensor | None) -> None:
    """With no keys, the LSE is the sink. Packed tokens outside every sequence have none."""
    lse.copy_(sinks[:, None])
    if offsets is not None:
        tokens = torch.arange(lse.shape[2], device=lse.device)
        lse.masked_fill_((tokens < offsets[0]) | (tokens >= offsets[-1]), -math.inf)


def launch(problem: Problem, out: Tensor, lse: Tensor, stats: Tensor) -> None:
    spec, device = attention_spec(*problem.features(), problem.sinks is not None), out.device
    launcher = runtime.select(spec, problem.sizes, device)
    inputs = problem.arguments()
    if not launcher.config.split:
        running = runtime.scratch(lse.new_empty(out.shape)) if launcher.config.chunk else None
        launcher(**inputs, Sinks=problem.sinks, Out=out, Stats=stats, Lse=lse, Running=running)
        return
    count = key_parts(launcher.config, problem.sizes, runtime.card_of(device))
    parts, part_stats = lse.new_empty((count, *out.shape)), lse.new_empty((count, *lse.shape, 2))
    if problem.layout == "varlen":
        zero(part_stats)
    launcher(**inputs, Sinks=problem.sinks, Out=runtime.scratch(parts), Stats=runtime.scratch(part_stats))
    merge, unit = runtime.select(Merge(spec.dtype), (), device), 1.0 if spec.scales_scores else problem.scale
    merge(Parts=parts, PartStats=part_stats, unit=unit, Out=out, Stats=stats, Lse=lse)


def save(ctx: Any, inputs: Sequence[Any], outputs: Results) -> None:
    out, lse, stats = outputs
    ctx.save_for_backward(*inputs[:FIRST_SCALAR], out, lse, stats)
    ctx.scalars = inputs[FIRST_SCALAR:]
    ctx.mark_non_differentiable(stats)


def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, grad_stats: None) -> list[Tensor | None]:
    *tensors, out, lse, stats = ctx.saved_tensors
    *scalars, kept_stats = ctx.scalars
    if not kept_stats:  # a graph that was traced for inference, or tensors whose need of a gradient `vmap` hid
        _, _, stats = attention(*tensors, *scalars, True)
    wanted = ctx.needs_input_grad[: len(Gradients._fields)]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    deterministic = torch.are_deterministic_algorithms_enabled()
    grads = attention_backward(*tensors, *scalars, out, lse, stats, grad_out, grad_lse, wanted, deterministic)
    return [grad if wants else None for grad, wants in zip(grads, wanted, strict=True)]


def flops(*arguments: Any) -> int:
    problem, _ = Problem.split(arguments)
    return 2 * problem.count_scores() * (problem.query.shape[3] + problem.value.shape[3])


attention = Operator(f"attention({SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor)", compute, allocate)
attention.differentiate(save, backward, replay_backward=True)
attention.batch(lambda samples, is_batched, *arguments: as_one_batch(attention, samples, is_batched, arguments))
attention.count_flops(flops)
