"""The attention operator. It gives the output, the LSE, and the statistics that the backward pass needs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops.attention.backward import Gradients, attention_backward
from tir_kernels.ops.attention.batching import as_one_batch
from tir_kernels.ops.attention.launching import Results, launch
from tir_kernels.ops.attention.problem import FIRST_SCALAR, SCHEMA, Problem, empty_like_heads
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import fill, zero
from tir_kernels.runtime.plans import logged


def allocate_results(problem: Problem, keep_stats: bool, is_packed: bool) -> Results:
    """Statistics that are not kept have no rows."""
    (B, H, L, _), query = problem.query.shape, problem.query
    out = empty_like_heads(query, problem.value.shape[3], by_token=is_packed)
    lse = query.new_empty((B, H, L), dtype=torch.float32)
    return Results(out, lse, lse.new_empty((B, H, L if keep_stats else 0, 2)))


def allocate(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (keep,) = Problem.split(arguments)
    return tuple(allocate_results(problem, keep, problem.layout == "varlen"))


def compute(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, (keep,) = Problem.split(arguments)
    return fill_results(problem, allocate_results(problem, keep, problem.layout == "varlen"))


def fill_results(
    problem: Problem, results: Results, query_offsets: Tensor | None = None, **programmed: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`programmed` are further arguments of `launch`."""
    out, lse, stats = map(runtime.scratch, results)
    offsets = problem.first if problem.layout == "varlen" else query_offsets
    is_empty = problem.is_empty
    if is_empty or offsets is not None:  # tokens outside every sequence belong to no thread block
        zero(out)
        zero(stats)
        fill(lse, -math.inf)
    if not is_empty and out.numel():
        launch(problem, results, query_offsets, **programmed)
    elif problem.sinks is not None:
        write_sinks_alone(lse, problem.sinks, offsets)
    return out, lse, stats


@logged
def write_sinks_alone(lse: Tensor, sinks: Tensor, offsets: Tensor | None) -> None:
    """With no keys, the LSE is the sink. Packed tokens outside every sequence have none."""
    lse.copy_(sinks[:, None])
    if offsets is not None:
        tokens = torch.arange(lse.shape[2], device=lse.device)
        lse.masked_fill_((tokens < offsets[0]) | (tokens >= offsets[-1]), -math.inf)


def save(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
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


def allocate_packed(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse, _ = allocate_results(Problem.split(arguments)[0], keep_stats=False, is_packed=True)
    return out, lse


def compute_packed(*arguments: Any) -> tuple[Tensor, Tensor]:
    """A cache's queries lie end to end in one entry of the batch, and the last argument has their offsets."""
    problem, (offsets,) = Problem.split(arguments)
    out, lse, _ = fill_results(problem, allocate_results(problem, keep_stats=False, is_packed=True), offsets)
    return out, lse


def packed_flops(*arguments: Any) -> int:
    problem, (offsets,) = Problem.split(arguments)
    return 2 * problem.count_scores(offsets) * (problem.query.shape[3] + problem.value.shape[3])


packed_cache_attention = Operator(
    f"packed_cache_attention({SCHEMA}, Tensor query_offsets) -> (Tensor, Tensor)", compute_packed, allocate_packed
)
packed_cache_attention.count_flops(packed_flops)
