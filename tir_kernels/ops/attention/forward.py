"""The attention operator. It gives the output, the LSE, and the statistics that the backward pass needs."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops.attention.backward import attention_backward
from tir_kernels.ops.attention.problem import SCHEMA, TENSORS, Problem, empty_like_heads
from tir_kernels.ops.library import Operator
from tir_kernels.runtime.choice.attention import key_parts
from tir_kernels.specs import Attention, Merge

attention_spec = cache(Attention)
Results = tuple[Tensor, Tensor, Tensor]


def allocate(*arguments: Any) -> Results:
    """After a `Problem` comes whether to keep the statistics. If not, they have no rows."""
    problem, keep = Problem(*arguments[:-1]), arguments[-1]
    (B, H, L, _), query = problem.query.shape, problem.query
    out = empty_like_heads(query, problem.value.shape[3], by_token=problem.layout == "varlen")
    lse = query.new_empty((B, H, L), dtype=torch.float32)
    return out, lse, lse.new_empty((B, H, L if keep else 0, 2))


def compute(*arguments: Any) -> Results:
    problem, (out, lse, stats) = Problem(*arguments[:-1]), map(runtime.scratch, allocate(*arguments))
    if problem.is_empty or problem.layout == "varlen":  # tokens outside every sequence belong to no thread block
        out.zero_(), stats.zero_(), lse.fill_(-math.inf)
    if not problem.is_empty and out.numel():
        launch(problem, out, lse, stats)
    elif problem.sinks is not None:
        lse.copy_(problem.sinks[:, None])
        if problem.layout == "varlen" and problem.first is not None:
            tokens = torch.arange(lse.shape[2], device=lse.device)
            lse.masked_fill_((tokens < problem.first[0]) | (tokens >= problem.first[-1]), -math.inf)
    return out, lse, stats


def launch(problem: Problem, out: Tensor, lse: Tensor, stats: Tensor) -> None:
    spec, device = attention_spec(*problem.features(), problem.sinks is not None), out.device
    launcher = runtime.select(spec, problem.sizes, device)
    inputs = problem.arguments() + ([] if problem.sinks is None else [problem.sinks])
    if not launcher.config.split:
        running = [runtime.scratch(lse.new_empty(out.shape))] if launcher.config.chunk else []
        launcher.function(*inputs, out, stats, lse, *running)
        return
    count = key_parts(launcher.config, problem.sizes, runtime.card_of(device))
    parts, part_stats = lse.new_empty((count, *out.shape)), lse.new_empty((count, *lse.shape, 2))
    if problem.layout == "varlen":
        part_stats.zero_()
    launcher.function(*inputs, runtime.scratch(parts), runtime.scratch(part_stats))
    runtime.select(Merge(spec.dtype), (), device).function(parts, part_stats, problem.unit, out, stats, lse)


def save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.save_for_backward(*inputs[:TENSORS], *output)
    ctx.options, ctx.kept = inputs[TENSORS:-1], inputs[-1]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *tensors, out, lse, stats = ctx.saved_tensors
    if not ctx.kept:  # a graph that was traced for inference
        stats = attention(*tensors, *ctx.options, True)[2]
    wanted = list(ctx.needs_input_grad[:5])
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    deterministic = torch.are_deterministic_algorithms_enabled()
    grads = attention_backward(*tensors, *ctx.options, out, lse, stats, grad_out, grad_lse, wanted, deterministic)
    return *(grad if wants else None for grad, wants in zip(grads, wanted, strict=True)), *[None] * 15


attention = Operator(f"attention({SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor)", compute, allocate)
attention.differentiate(save, backward)
