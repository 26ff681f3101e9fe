"""The operator for attention's gradients: of the query, the key, the value, the mask and the sinks."""

from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops.attention.problem import SCHEMA, Problem, empty_like_heads
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import in_vectors
from tir_kernels.runtime.choice.fitting import cover
from tir_kernels.specs import CPU, AttentionBackward, QueryGradient, RowStatistics
from tir_kernels.specs.attention import DELTA, ROW_FACTS, SUM_TILE

backward_spec = cache(AttentionBackward)
EXTRA = "Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, bool[] wanted, bool deterministic"
FIELDS = len(Problem._fields)


def allocate(*arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that is not wanted is empty."""

    def like(n: int, x: Tensor) -> Tensor:
        return empty_like_heads(x, x.shape[3]) if n < 3 else x.new_empty(x.shape)

    pairs = enumerate(zip(arguments, arguments[-2], strict=False))
    return tuple(like(n, x) if wanted else arguments[0].new_empty(0) for n, (x, wanted) in pairs)


def compute(*arguments: Any) -> tuple[Tensor, ...]:
    problem, grads = Problem(*arguments[:FIELDS]), allocate(*arguments)
    out, lse, stats, grad_out, grad_lse, wanted, deterministic = arguments[FIELDS:]
    empty = problem.is_empty or not out.numel()
    for grad in grads if empty or problem.layout == "varlen" else ():
        grad.zero_()
    if not out.numel():
        return grads
    kernels = Kernels(problem, out, stats, grad_out, grad_lse, empty)
    if not empty:
        names = "".join(name for name, wants in zip("qkv", wanted, strict=False) if wants)
        if names == "qkv" and not deterministic and runtime.card_of(out.device) != CPU:
            kernels.all_at_once(*grads[:3])
        else:
            kernels.one_side_at_a_time(dict(zip("qkv", grads, strict=False)), names)
        if wanted[3]:
            kernels.mask(grads[3])
    if wanted[4] and problem.sinks is not None:  # a sink is a key whose value is 0
        shares = torch.where(lse.isneginf(), 0, (problem.sinks[:, None] - lse).exp() * kernels.facts[..., DELTA])
        grads[4].copy_(-shares.sum((0, 2)))
    return grads


class Kernels:
    def __init__(
        self, problem: Problem, out: Tensor, stats: Tensor, grad_out: Tensor, grad_lse: Tensor | None, empty: bool
    ) -> None:
        self.problem, self.features, self.device = problem, problem.features(), out.device
        self.facts, grad_out = stats.new_empty((*out.shape[:3], ROW_FACTS)), in_vectors(grad_out)
        grad_lse = stats.new_empty((*out.shape[:2], 0)) if grad_lse is None else grad_lse
        statistics = runtime.select(RowStatistics(self.features[0]), (), self.device)
        statistics.function(in_vectors(out), grad_out, grad_lse, stats, self.facts)
        self.inputs = [] if empty else [*problem.arguments(), grad_out, self.facts]

    def select(self, gradients: str) -> runtime.Launcher:
        return runtime.select(backward_spec(*self.features, gradients), self.problem.sizes, self.device)

    def all_at_once(self, dq: Tensor, dk: Tensor, dv: Tensor) -> None:
        """Five products a step. The order in which atomics add to dq varies from run to run."""
        (B, H, L, _), dtype, head_dim = dq.shape, *self.features[:2]
        sums = self.facts.new_zeros((B, H, cover(L, SUM_TILE), SUM_TILE * head_dim))
        self.select("qkv").function(*self.inputs, dk, dv, sums)
        runtime.select(QueryGradient(dtype), (), self.device).function(sums, self.problem.scale, dq)

    def one_side_at_a_time(self, grads: dict[str, Tensor], names: str) -> None:
        """Seven products a step for all three gradients, and no atomics."""
        for side in filter(None, ("q" * ("q" in names), names.removeprefix("q"))):
            self.select(side).function(*self.inputs, *(grads[name] for name in side))

    def mask(self, grad: Tensor) -> None:
        """The kernel sums over all that the mask is broadcast across, but for one tile's queries or keys."""
        launcher, (B, H, L, S), (*_, queries, keys) = self.select("mask"), grad.shape, self.problem.sizes
        rows = L if L > 1 else min(queries, launcher.config.rows)
        cols = S if S > 1 else min(keys, launcher.config.cols)
        direct = grad.dtype == torch.float32 and (rows, cols) == (L, S)
        sums = grad if direct else self.facts.new_empty((B, H, rows, cols))
        launcher.function(*self.inputs, sums)
        if not direct:
            grad.copy_(sums.sum_to_size(grad.shape))


def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError("tir_kernels' attention has no double backward: its gradients cannot be differentiated again")


RESULTS = ", ".join(["Tensor"] * 5)
attention_backward = Operator(f"attention_backward({SCHEMA}, {EXTRA}) -> ({RESULTS})", compute, allocate)
attention_backward.differentiate(lambda ctx, inputs, output: None, refuse)
