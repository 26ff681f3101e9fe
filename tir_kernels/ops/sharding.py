"""How the operators take DTensors: the ways of sharding their arguments over one axis of a mesh that need no exchange.

DTensor picks the way that is cheapest to reach. This module is imported only once a program has imported DTensor.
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

Placements = list[Placement | None]
Way = tuple[Placements, Placements]  # of the outputs, and of the arguments
WHOLE = Replicate()
BATCH, HEADS = 0, 1


def rule(operator: Any) -> Callable[[Callable[..., list[Way]]], Any]:
    def register(ways: Callable[..., list[Way]]) -> None:
        register_sharding(operator)(ways)
        # Left alone, DTensor remembers its choice and the outputs' dtypes whatever the arguments that are not tensors.
        propagator = DTensor._op_dispatcher.sharding_propagator
        propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(0, needs_pytree=True)

    return register


def given(arguments: Sequence[Any], placements: Sequence[Placement]) -> Placements:
    """The placements of the leading arguments. Other tensors are whole, and what is no tensor has none."""
    filled = [*placements, *[WHOLE] * (len(arguments) - len(placements))]
    return [place if hasattr(x, "placements") else None for x, place in zip(arguments, filled, strict=True)]


def along(x: Any, axis: int, size: int) -> Placement:
    """Sharded on this axis, unless x is broadcast along it."""
    return Shard(axis % x.ndim) if x is not None and x.ndim >= -axis and x.shape[axis] == size else WHOLE


@rule(torch.ops.tir_kernels.gemm.default)
def gemm_ways(*arguments: Any) -> list[Way]:
    a, b, addend, _, _, activation, _ = arguments
    rank, M, N = max(a.ndim, b.ndim), a.shape[-2], b.shape[-2]
    ways: list[tuple[Placement, list[Placement]]] = [
        (WHOLE, []),
        (Shard(rank - 2), [Shard(a.ndim - 2), WHOLE, along(addend, -2, M)]),
        (Shard(rank - 1), [WHOLE, Shard(b.ndim - 2), along(addend, -1, N)]),
    ]
    for axis in range(-rank, -2):
        size = max(x.shape[axis] for x in (a, b) if x.ndim >= -axis)
        if size > 1:
            ways.append((Shard(rank + axis), [along(a, axis, size), along(b, axis, size)]))
    if activation is None:
        ways += [(Partial(), [Shard(a.ndim - 1), Shard(b.ndim - 1), Partial()])]
    return [([output], given(arguments, inputs)) for output, inputs in ways]


def attention_axes(problem: Any) -> dict[int, dict[str, Placement]]:
    """For each axis that can be sharded: the placements of a `Problem`'s tensors. Those not named are whole."""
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
    return [placements.get(name, WHOLE) for name in names]


@rule(torch.ops.tir_kernels.attention.default)
def attention_ways(*arguments: Any) -> list[Way]:
    """The output, the LSE and the statistics are placed alike."""
    problem, _ = Problem.split(arguments)
    ways: list[Way] = [([WHOLE, WHOLE, WHOLE], given(arguments, []))]
    for axis, placements in attention_axes(problem).items():
        shard = Shard(axis)
        ways.append(([shard, shard, shard], given(arguments, in_order(placements, Problem._fields))))
    return ways


@rule(torch.ops.tir_kernels.attention_backward.default)
def attention_backward_ways(*arguments: Any) -> list[Way]:
    """The gradient of a tensor that every rank holds whole is a sum over the ranks."""
    problem, request = parse(arguments)
    ways: list[Way] = [([WHOLE for _ in Gradients._fields], given(arguments, []))]
    for axis, placements in attention_axes(problem).items():
        sums = [Partial() if place == WHOLE else place for place in in_order(placements, Gradients._fields)]
        outputs: Placements = [place if wanted else WHOLE for place, wanted in zip(sums, request.wanted, strict=True)]
        inputs = in_order(placements, Problem._fields) + [Shard(axis) for _ in request]
        ways.append((outputs, given(arguments, inputs)))
    return ways


@rule(torch.ops.tir_kernels.merge_attention.default)
def merge_ways(parts: Any, lses: Any) -> list[Way]:
    ways: list[Way] = [([WHOLE] * 2, [WHOLE] * 2)]
    return ways + [([Shard(axis - 1)] * 2, [Shard(axis)] * 2) for axis in range(1, lses.ndim)]


def seed_beside(seed: Tensor, query: Tensor) -> Tensor:
    """Dropout's seed for a DTensor query. Ranks are usually seeded alike, and their shards must not drop alike."""
    if not isinstance(query, DTensor):
        return seed
    mesh, shard = query.device_mesh, 0
    for axis, placement in enumerate(query.placements):
        shard = shard * mesh.size(axis) + mesh.get_local_rank(axis) * placement.is_shard()
    return DTensor.from_local(seed ^ shard, mesh, [WHOLE] * mesh.ndim, run_check=False)
