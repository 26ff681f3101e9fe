"""How the operators take DTensors: their sharding strategies.

A strategy places the arguments and outputs over one axis of a mesh so that each rank computes without communicating.
DTensor picks the one that is cheapest to reach. This module is imported only once a program has imported DTensor.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from tir_kernels.ops.attention.backward import Gradients, parse
from tir_kernels.ops.attention.problem import Problem
from tir_kernels.ops.scaled import scaling_of
from tir_kernels.specs.scaled import BY_BLOCK

Placements = list[Placement | None]
Strategy = tuple[Placements, Placements]  # of the outputs, and of the arguments
REPLICATED = Replicate()
BATCH, HEADS = 0, 1


def rule(operator: Any) -> Callable[[Callable[..., list[Strategy]]], Any]:
    def register(strategies: Callable[..., list[Strategy]]) -> None:
        register_sharding(operator)(strategies)
        # DTensor caches its choice and the outputs' dtypes by the tensors alone. This adds the other arguments to the
        # key, since an activation or a dtype changes the answer.
        propagator = DTensor._op_dispatcher.sharding_propagator
        propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(0, needs_pytree=True)

    return register


def given(arguments: Sequence[Any], placements: Sequence[Placement]) -> Placements:
    """The placements of the leading arguments. Other tensors are replicated, and what is no tensor has none."""
    filled = [*placements, *(REPLICATED for _ in arguments[len(placements) :])]
    return [place if hasattr(x, "placements") else None for x, place in zip(arguments, filled, strict=True)]


def along(x: Any, axis: int, size: int) -> Placement:
    """Sharded on this axis, unless x is broadcast along it."""
    return Shard(axis % x.ndim) if x is not None and x.ndim >= -axis and x.shape[axis] == size else REPLICATED


@rule(torch.ops.tir_kernels.gemm.default)
def gemm_strategies(*arguments: Any) -> list[Strategy]:
    a, b, addend, _, _, activation, _ = arguments
    rank, M, N = max(a.ndim, b.ndim), a.shape[-2], b.shape[-2]
    strategies: list[tuple[Placement, list[Placement]]] = [
        (REPLICATED, []),
        (Shard(rank - 2), [Shard(a.ndim - 2), REPLICATED, along(addend, -2, M)]),
        (Shard(rank - 1), [REPLICATED, Shard(b.ndim - 2), along(addend, -1, N)]),
    ]
    for axis in range(-rank, -2):
        size = max(x.shape[axis] for x in (a, b) if x.ndim >= -axis)
        if size > 1:
            strategies.append((Shard(rank + axis), [along(a, axis, size), along(b, axis, size)]))
    if activation is None:
        strategies += [(Partial(), [Shard(a.ndim - 1), Shard(b.ndim - 1), Partial()])]
    return [([output], given(arguments, inputs)) for output, inputs in strategies]


@rule(torch.ops.tir_kernels.scaled_matmul.default)
def scaled_matmul_strategies(*arguments: Any) -> list[Strategy]:
    """A rank's share of the columns need not be whole blocks, so with scales by block only the rows are sharded."""
    a, b, a_scale, b_scale, bias, *_ = arguments
    M, N = a.shape[0], b.shape[1]
    strategies: list[tuple[Placement, list[Placement]]] = [
        (REPLICATED, []),
        (Shard(0), [Shard(0), REPLICATED, along(a_scale, -2, M)]),
    ]
    if scaling_of(a, b, a_scale, b_scale) != BY_BLOCK:
        strategies.append((Shard(1), [REPLICATED, Shard(1), REPLICATED, along(b_scale, -1, N), along(bias, -1, N)]))
    return [([output], given(arguments, inputs)) for output, inputs in strategies]


def attention_axes(problem: Any) -> dict[int, dict[str, Placement]]:
    """For each axis that can be sharded: the placements of a `Problem`'s tensors. The others are replicated."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    batched = (all(x.placements[n] == Shard(BATCH) for x in (query, key, value)) for n in range(query.mesh.ndim))
    ranks = math.prod(size for size, taken in zip(query.mesh.shape, batched, strict=True) if not taken)
    axes: dict[int, dict[str, Placement]] = {}
    if problem.layout in ("dense", "cache"):
        axes[BATCH] = dict.fromkeys(("query", "key", "value", "first"), Shard(BATCH))
        axes[BATCH]["mask"] = along(mask, -4, query.shape[0])
    if key.shape[1] == query.shape[1] or key.shape[1] % ranks == 0:  # else a rank's query heads would lack their keys
        axes[HEADS] = dict.fromkeys(("query", "key", "value"), Shard(HEADS))
        axes[HEADS] |= {"mask": along(mask, -3, query.shape[1]), "sinks": Shard(0), "head_values": Shard(0)}
    return axes


def in_order(placements: dict[str, Placement], names: Sequence[str]) -> list[Placement]:
    return [placements.get(name, REPLICATED) for name in names]


@rule(torch.ops.tir_kernels.attention.default)
def attention_strategies(*arguments: Any) -> list[Strategy]:
    """The output, the LSE and the statistics are placed alike."""
    problem, _ = Problem.split(arguments)
    strategies: list[Strategy] = [([REPLICATED, REPLICATED, REPLICATED], given(arguments, []))]
    for axis, placements in attention_axes(problem).items():
        shard = Shard(axis)
        strategies.append(([shard, shard, shard], given(arguments, in_order(placements, Problem._fields))))
    return strategies


@rule(torch.ops.tir_kernels.packed_cache_attention.default)
def packed_cache_strategies(*arguments: Any) -> list[Strategy]:
    """All sequences' queries lie in one entry of the batch, so only the heads can be sharded."""
    problem, _ = Problem.split(arguments)
    strategies: list[Strategy] = [([REPLICATED, REPLICATED], given(arguments, []))]
    if placements := attention_axes(problem).get(HEADS):
        strategies.append(([Shard(HEADS), Shard(HEADS)], given(arguments, in_order(placements, Problem._fields))))
    return strategies


@rule(torch.ops.tir_kernels.attention_backward.default)
def attention_backward_strategies(*arguments: Any) -> list[Strategy]:
    """The gradient of a tensor that every rank holds whole is a sum over the ranks."""
    problem, request = parse(arguments)
    strategies: list[Strategy] = [([REPLICATED for _ in Gradients._fields], given(arguments, []))]
    for axis, placements in attention_axes(problem).items():
        sums = [Partial() if place == REPLICATED else place for place in in_order(placements, Gradients._fields)]
        outputs: Placements = [
            place if wanted else REPLICATED for place, wanted in zip(sums, request.wanted, strict=True)
        ]
        inputs = in_order(placements, Problem._fields) + [Shard(axis) for _ in request]
        strategies.append((outputs, given(arguments, inputs)))
    return strategies


@rule(torch.ops.tir_kernels.merge_attention.default)
def merge_strategies(parts: Any, lses: Any) -> list[Strategy]:
    strategies: list[Strategy] = [([REPLICATED, REPLICATED], [REPLICATED, REPLICATED])]
    for axis in range(1, lses.ndim):  # axis 0 counts the parts, and the outputs lack it
        of_outputs, of_inputs = Shard(axis - 1), Shard(axis)
        strategies.append(([of_outputs, of_outputs], [of_inputs, of_inputs]))
    return strategies


def seed_beside(seed: Tensor, query: Tensor) -> Tensor:
    """Dropout's seed for a DTensor query. Ranks are usually seeded alike, and their shards must not drop alike."""
    if not isinstance(query, DTensor):
        return seed
    mesh, shard = query.device_mesh, 0
    for axis, placement in enumerate(query.placements):
        shard = shard * mesh.size(axis) + mesh.get_local_rank(axis) * placement.is_shard()
    return DTensor.from_local(seed ^ shard, mesh, [REPLICATED] * mesh.ndim, run_check=False)
