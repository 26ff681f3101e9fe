"""The operator for attention's gradients: of the query, the key, the value, the mask and the sinks."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds import attention_backward as kind
from tir_kernels.kinds.fitting import cover
from tir_kernels.ops.attention.batching import as_one_batch
from tir_kernels.ops.attention.problem import SCHEMA, Problem, empty_like_heads
from tir_kernels.ops.attention.programs import Program, program_of_mask
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import in_vectors, zero
from tir_kernels.runtime.plans import logged
from tir_kernels.specs import CPU, AttentionBackward, QueryGradient, RowStatistics
from tir_kernels.specs.attention import DELTA, ROW_FACTS, SUM_TILE

backward_spec = cache(AttentionBackward)
# The arguments after a `Problem`, in the order of `Request`.
REQUEST_SCHEMA = (
    "Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, bool[] wanted, bool deterministic"
)


class Gradients(NamedTuple):
    """Something for each of the leading fields of `Problem`, which are those that have gradients."""

    query: Any
    key: Any
    value: Any
    mask: Any
    sinks: Any


class Request(NamedTuple):
    """The forward pass's outputs, their gradients, and what is asked of the backward pass."""

    out: Tensor
    lse: Tensor
    stats: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None
    wanted: Gradients  # a bool for each
    deterministic: bool


def parse(arguments: Sequence[Any]) -> tuple[Problem, Request]:
    problem, (*tensors, wanted, deterministic) = Problem.split(arguments)
    return problem, Request._make((*tensors, Gradients._make(wanted), deterministic))


def allocate(*arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that is not wanted is empty."""
    problem, request = parse(arguments)

    def gradient(name: str) -> Tensor:
        x = getattr(problem, name)
        if not getattr(request.wanted, name):
            return problem.query.new_empty(0)
        return x.new_empty(x.shape) if name in ("mask", "sinks") else empty_like_heads(x, x.shape[3])

    return tuple(map(gradient, Gradients._fields))


def compute(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (out, lse, stats, grad_out, grad_lse, wanted, deterministic) = parse(arguments)
    grads = Gradients._make(map(runtime.scratch, allocate(*arguments)))
    empty = problem.is_empty or not out.numel()
    if empty or problem.layout == "varlen":  # tokens outside every sequence belong to no thread block
        for grad in filter(Tensor.numel, grads):
            zero(grad)
    if not out.numel():
        return tuple(grads)
    names = "".join(name for name, wants in zip("qkv", wanted, strict=False) if wants)
    kernels, by_name = Kernels(problem, out, stats, grad_out, grad_lse), dict(zip("qkv", grads, strict=False))
    if not empty and (names or wanted.mask):
        at_once = names == "qkv" and not deterministic and runtime.card_of(out.device) != CPU
        for_queries, for_keys = wanted.query and not at_once, wanted.key or wanted.value
        kernels.program = program_of_mask(problem, kernels.inputs, for_queries, for_keys)
        if at_once:
            kernels.all_gradients(by_name)
        else:
            kernels.one_side_at_a_time(by_name, names)
        if wanted.mask:
            kernels.mask(grads.mask)
    if wanted.sinks and problem.sinks is not None:
        kernels.find_facts()
        write_sinks_gradient(grads.sinks, problem.sinks, lse, kernels.facts)
    return tuple(grads)


@logged
def write_sinks_gradient(grad: Tensor, sinks: Tensor, lse: Tensor, facts: Tensor) -> None:
    """A sink is a key whose value is 0."""
    shares = torch.where(lse.isneginf(), 0, (sinks[:, None] - lse).exp() * facts[..., DELTA])
    grad.copy_(-shares.sum((0, 2)))


@logged
def write_sum(target: Tensor, terms: Tensor) -> None:
    target.copy_(terms.sum_to_size(target.shape))


class Kernels:
    """The launches of one backward pass."""

    program = Program()
    has_facts = False

    def __init__(self, problem: Problem, out: Tensor, stats: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> None:
        self.problem, self.features, self.device = problem, problem.features(), out.device
        self.out, self.stats, self.grad_out, self.grad_lse = out, stats, in_vectors(grad_out), grad_lse
        self.facts = runtime.scratch(stats.new_empty((*out.shape[:3], ROW_FACTS)))

    def find_facts(self, query_sums: Tensor | None = None) -> None:
        """Launches the kernel that finds each query's statistics, which all the others read. It also zeroes dq's sums.

        With no sums to zero, a second call launches nothing.
        """
        if self.has_facts and query_sums is None:
            return
        self.has_facts, stats, heads = True, self.stats, self.out.shape[:2]
        runtime.select(RowStatistics(self.features[0]), (), self.device)(
            Out=in_vectors(self.out),
            dOut=self.grad_out,
            dLse=stats.new_empty((*heads, 0)) if self.grad_lse is None else self.grad_lse,
            Stats=stats if stats.stride(-1) == 1 else stats.contiguous(),
            Facts=self.facts,
            QSums=stats.new_empty((*heads, 0, 0)) if query_sums is None else query_sums,
        )

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return self.problem.arguments() | {"dOut": self.grad_out, "Facts": self.facts}

    def extras(self, gradients: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Further fields of the spec for these gradients, and further arguments of its kernel."""
        return self.program.features(), {}

    def select(self, gradients: str, **fields: Any) -> runtime.Launcher:
        return runtime.select(backward_spec(*self.features, gradients, **fields), self.problem.sizes, self.device)

    def all_gradients(self, grads: dict[str, Tensor]) -> None:
        """By the fastest kernels. Their thread blocks may add to dq in an order that varies from run to run."""
        spec = backward_spec(*self.features, **self.program.features())
        for names in kind.passes(spec, runtime.target_of(self.device).arch):
            self.gradients({name: grads[name] for name in names})

    def one_side_at_a_time(self, grads: dict[str, Tensor], wanted: str) -> None:
        """Seven products a step for all three gradients, and no atomics."""
        for names in filter(None, ("q" if "q" in wanted else "", wanted.removeprefix("q"))):
            self.gradients({name: grads[name] for name in names})

    def gradients(self, grads: dict[str, Tensor]) -> None:
        """One kernel writes them, or adds to float32 sums from which a small kernel then finishes each."""
        names = "".join(grads)
        fields, extras = self.extras(names)
        launcher = self.select(names, **fields)
        extras |= self.program.arguments(launcher, self.problem)
        spec: Any = launcher.kernel.spec
        summed = list(grads) if launcher.config.split else ["q"] if spec.adds_dq else []
        sums = {
            name: self.sums_in_tiles(grads[name], spec.value_dim if name == "v" else spec.head_dim) for name in summed
        }
        self.find_facts(sums.get("q"))
        for name in sums.keys() - {"q"}:
            zero(sums[name])
        direct = {f"d{name.upper()}": grad for name, grad in grads.items() if name not in sums}
        launcher(**self.inputs, **extras, **direct, **{f"{name.upper()}Sums": each for name, each in sums.items()})
        for name, each in sums.items():
            factor = self.inputs.get("keep_gain", 1.0) if name == "v" else self.problem.scale
            runtime.select(QueryGradient(spec.dtype), (), self.device)(Sums=each, scale=factor, dQ=grads[name])

    def sums_in_tiles(self, grad: Tensor, width: int) -> Tensor:
        """A gradient's float32 sums, in which SUM_TILE rows lie as one: see `definitions.attention.statistics`."""
        B, H, L, _ = grad.shape
        return runtime.scratch(self.facts.new_empty((B, H, cover(L, SUM_TILE), SUM_TILE * width)))

    def mask(self, grad: Tensor) -> None:
        """The kernel sums over all that the mask is broadcast across, but for one tile's queries or keys."""
        launcher, (B, H, L, S), (*_, queries, keys) = self.select("mask"), grad.shape, self.problem.sizes
        rows = L if L > 1 else min(queries, launcher.config.rows)
        cols = S if S > 1 else min(keys, launcher.config.cols)
        direct = grad.dtype == torch.float32 and (rows, cols) == (L, S)
        sums = grad if direct else runtime.scratch(self.facts.new_empty((B, H, rows, cols)))
        self.find_facts()
        launcher(**self.inputs, dMask=sums)
        if not direct:
            write_sum(grad, sums)


def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError("tir_kernels' attention has no double backward: its gradients cannot be differentiated again")


def batched(samples: int, is_batched: Sequence[bool], *arguments: Any) -> tuple[Tensor, ...] | None:
    wanted = parse(arguments)[1].wanted
    if wanted.mask or wanted.sinks:  # these are summed over the batch, which would mix the samples
        return None
    return as_one_batch(attention_backward, samples, is_batched, arguments)


def flops(*arguments: Any) -> int:
    """As PyTorch counts its fused attention: the scores again, then the gradients of the weights, q, k and v."""
    problem, _ = Problem.split(arguments)
    return 2 * problem.count_scores() * (3 * problem.query.shape[3] + 2 * problem.value.shape[3])


RESULTS = ", ".join("Tensor" for _ in Gradients._fields)
attention_backward = Operator(f"attention_backward({SCHEMA}, {REQUEST_SCHEMA}) -> ({RESULTS})", compute, allocate)
attention_backward.differentiate(lambda ctx, inputs, outputs: None, refuse)
attention_backward.batch(batched)
attention_backward.count_flops(flops)
