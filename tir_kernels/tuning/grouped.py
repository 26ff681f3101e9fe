"""The tuner's calls of the grouped products. Only a layer gathers rows or applies a gate, so they go below it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tir_kernels.bench import reference
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.kinds.experts import gate_alone
from tir_kernels.kinds.kind import Workload
from tir_kernels.ops import stacks
from tir_kernels.ops.stacks import BoundGate, Sorted, Stack, Unsorted
from tir_kernels.specs.experts import INTERLEAVED, GroupedQuantized
from tir_kernels.tuning.problems import Problem

CHOICES = 2  # of a token, where rows are gathered


def even_routing(experts: int, rows: int, gathered: bool, device: torch.device) -> Sorted:
    sizes = torch.randint(experts, (rows,), device=device).bincount(minlength=experts)
    tokens = torch.randperm(rows, device=device).int() // CHOICES if gathered else None
    return Sorted(sizes.cumsum(0).int(), tokens)


def tokens_for(rows: int, gathered: bool) -> int:
    return -(-rows // CHOICES) if gathered else rows


def product(workload: Workload, device: torch.device) -> Problem:
    spec, (E, M, N, K) = workload.spec, workload.sizes
    randn = partial(torch.randn, device=device, dtype=getattr(torch, spec.dtype))
    by_offsets = even_routing(E, M, spec.gathered, device)
    groups: Sorted | Unsorted = by_offsets
    if spec.ids:  # in order, so that the formula can go by the offsets
        groups = Unsorted(by_offsets.experts(M).to(getattr(torch, spec.ids)), CHOICES if spec.gathered else None)
    if isinstance(spec, GroupedQuantized):
        form = WeightFormat.of(spec)
        codes = form.draw(N, K, device, (E,))
        weights: Any = form.pack(codes)
    else:
        weights = randn(E, K, N).mT if spec.b_transposed else randn(E, N, K)

    def ours(x: Tensor, weights: Any, bias: Tensor | None = None) -> Tensor:
        stack = Stack.of(weights) if isinstance(weights, Tensor) else Stack(*weights._packed)
        gate = BoundGate(gate_alone(spec)) if spec.pairing else None
        return stacks.multiply(x, stack, groups, x.new_empty(M, N // 2 if gate else N), bias, gate)

    def formula(x: Tensor, weights: Any, bias: Tensor | None = None) -> Tensor:
        dense = weights if isinstance(weights, Tensor) else weights.dequantize(x.dtype)
        y = reference.grouped_matmul(groups.gather(x), dense.mT, by_offsets.offsets)
        y = y if bias is None else y + bias[by_offsets.experts(M)]
        return reference.gated(y, spec.activation, spec.pairing == INTERLEAVED) if spec.pairing else y

    inputs = [randn(tokens_for(M, spec.gathered), K) * K**-0.5, weights, *([randn(E, N)] if spec.bias else [])]
    return Problem(ours, formula, inputs, min(E, M) * N * K * getattr(spec, "bits", 16) // 8)


def outer(workload: Workload, device: torch.device) -> Problem:
    spec, (E, M, N, K) = workload.spec, workload.sizes
    randn = partial(torch.randn, device=device, dtype=getattr(torch, spec.dtype))
    groups = even_routing(E, M, bool(spec.gathered), device)

    def formula(*operands: Tensor) -> Tensor:
        a, b = (groups.gather(x) if name == spec.gathered else x for name, x in zip("AB", operands, strict=True))
        ends = groups.offsets[:-1].tolist()
        return torch.stack([x.T @ y for x, y in zip(a.tensor_split(ends), b.tensor_split(ends), strict=True)])

    inputs = [randn(tokens_for(M, spec.gathered == name), width) for name, width in zip("AB", (N, K), strict=True)]
    return Problem(lambda a, b: stacks.outer(a, b, groups, spec.gathered), formula, inputs)
