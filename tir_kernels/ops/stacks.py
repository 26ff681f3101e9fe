"""Launching the grouped products, on a stack of dense or quantized weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.quantized import dequantizer
from tir_kernels.ops import checks
from tir_kernels.ops.gemm import as_stored
from tir_kernels.ops.quantized import bands, dequantized, name_of, weight_arguments
from tir_kernels.ops.tensors import in_vectors, one_pass, zero
from tir_kernels.ops.tracer import kernel_arguments
from tir_kernels.runtime.plans import logged
from tir_kernels.specs import packing
from tir_kernels.specs.experts import HALVES_PAIRED, Gating, Grouped, GroupedGemm, GroupedOuter, GroupedQuantized
from tir_kernels.specs.kernel import VECTOR


class Stack(NamedTuple):
    """E weights of [N, K]. The operators take its fields as so many arguments."""

    values: Tensor  # [E, N, K]; or if there are scales, the words of the codes
    scales: Tensor | None
    zeros: Tensor | None
    permutation: Tensor | None  # column j of the codes multiplies input permutation[e, j]
    out_features: int
    in_features: int
    bits: int
    group_size: int | None
    format: str | None = None

    @classmethod
    def of(cls, weights: Tensor) -> "Stack":
        return cls(weights, None, None, None, weights.shape[1], weights.shape[2], 8 * weights.itemsize, None)

    @staticmethod
    def schema(name: str) -> str:
        types = "Tensor", "Tensor?", "Tensor?", "Tensor?", "SymInt", "SymInt", "int", "int?", "str?"
        return ", ".join(f"{kind} {name}_{field}" for kind, field in zip(types, Stack._fields, strict=True))

    def codes(self, dtype: torch.dtype) -> dict[str, Any]:
        """The fields of a spec that say how the weights are quantized."""
        assert self.scales is not None
        options = {"bits": self.bits, "group_size": self.group_size, "zero_points": self.zeros is not None}
        return {"dtype": name_of(dtype), "scale_dtype": name_of(self.scales.dtype), "format": self.format, **options}

    def packed(self) -> dict[str, Tensor]:
        assert self.scales is not None
        return weight_arguments(self.values, self.scales, self.zeros)


STACK_FIELDS = len(Stack._fields)


class Sorted(NamedTuple):
    """Rows in groups, one for each weight. With `tokens`, row r is row tokens[r] of the input."""

    offsets: Tensor
    tokens: Tensor | None = None

    @property
    def gathered(self) -> bool:
        return self.tokens is not None

    def in_place(self) -> "Sorted":
        """The same groups, of an input that has the rows themselves."""
        return Sorted(self.offsets)

    def arguments(self) -> dict[str, Any]:
        return {"Offsets": self.offsets, "Tokens": self.tokens}

    def experts(self, rows: int) -> Tensor:
        return torch.searchsorted(self.offsets.contiguous(), torch.arange(rows, device=self.offsets.device), right=True)

    def gather(self, x: Tensor) -> Tensor:
        return x if self.tokens is None else x.index_select(0, self.tokens.clamp(0, len(x) - 1))


class Unsorted(NamedTuple):
    """Each row has an id that names its weight. With `choices`, so many rows in turn are one row of the input."""

    ids: Tensor
    choices: int | None = None

    @property
    def gathered(self) -> bool:
        return self.choices is not None

    def in_place(self) -> "Unsorted":
        return Unsorted(self.ids)

    def arguments(self) -> dict[str, Any]:
        return {"Ids": self.ids, "choices": self.choices}

    def experts(self, rows: int) -> Tensor:
        return self.ids

    def gather(self, x: Tensor) -> Tensor:
        return x if self.choices is None else x.repeat_interleave(self.choices, 0)


class BoundGate(NamedTuple):
    """A gate, with the numbers that its formula takes."""

    spec: Gating
    numbers: Sequence[Any] = ()

    def arguments(self) -> dict[str, Any]:
        return kernel_arguments([self.spec.formula], (), self.numbers)


@logged
def copy_rows(target: Tensor, source: Tensor, rows: Tensor) -> None:
    torch.index_select(source, 0, rows.clamp(0, len(source) - 1), out=target)


def act_order(stack: Stack, groups: Sorted | Unsorted, rows: int) -> Tensor:
    """For each row, the order in which its weight's codes take the inputs."""
    assert stack.permutation is not None
    return stack.permutation.long().index_select(0, groups.experts(rows).clamp(0, len(stack.values) - 1))


def multiply(
    x: Tensor,
    stack: Stack,
    groups: Sorted | Unsorted,
    out: Tensor,
    bias: Tensor | None = None,
    gate: BoundGate | None = None,
) -> Tensor:
    """out[row] = gate(x[row] @ stack[e]^T + bias[e]), or 0 for a row of no group."""
    E, M, N, K = sizes = len(stack.values), len(out), stack.out_features, stack.in_features
    if not (E and out.numel()):
        zero(out)
        return out
    checks.lengths("the product's M, N and K", M, N * packing.WORDS_AN_OUTPUT, K)
    if K == 0:  # the launcher wants a pointer, though it reads nothing
        x, stack = x.new_empty(1, 8), Stack.of(x.new_empty(1, 1, 8).expand(E, 1, 8))
    if stack.permutation is not None:  # each expert has an order of its own, so no two rows can share a load
        x, groups = groups.gather(x).gather(1, act_order(stack, groups, M)), groups.in_place()
        stack = stack._replace(permutation=None)

    features: dict[str, Any] = {"bias": bias is not None, "gathered": groups.gathered}
    features |= {"ids": name_of(groups.ids.dtype)} if isinstance(groups, Unsorted) else {}
    spec: Grouped
    if stack.scales is None:
        b, transposed = as_stored(stack.values)
        spec = GroupedGemm(name_of(x.dtype), **features, b_transposed=transposed, tf32=one_pass(x))
        weights, run_alignment = {"B": in_vectors(b), "K": K}, VECTOR // x.itemsize if transposed else 1
    else:
        spec = GroupedQuantized(**stack.codes(x.dtype), **features)
        weights, run_alignment = dict(stack.packed()), packing.TILE_OUTPUTS
    # The kernel can apply the gate only if up's outputs start where a load can.
    if gate and not (gate.spec.pairing == HALVES_PAIRED and N // 2 % run_alignment):
        spec = replace(spec, pairing=gate.spec.pairing, activation=gate.spec.activation, formula=gate.spec.formula)

    launcher = runtime.select(spec, sizes, x.device)
    if isinstance(groups, Sorted) and groups.gathered and not getattr(launcher.kernel.spec, "gathered", True):
        copy_rows(rows := runtime.scratch(x.new_empty(M, x.shape[1])), x, groups.tokens)  # a detour
        x, groups = rows, groups.in_place()
    launch = partial(launcher, A=in_vectors(x), Bias=bias, **weights, **groups.arguments())
    if gate and not getattr(launcher.kernel.spec, "pairing", None):
        launch(C=(before := runtime.scratch(out.new_empty(M, N))))
        return apply_gate(gate, before, out)
    launch(C=out, **(gate.arguments() if gate else {}))
    return out


def in_pairs(gate: Gating, before: Tensor) -> Tensor:
    """The values before a gate, in the shape in which its kernels take them."""
    halves = 2 if gate.pairing == HALVES_PAIRED else 1
    return before.view(len(before), halves, before.shape[1] // halves)


def apply_gate(gate: BoundGate, before: Tensor, after: Tensor) -> Tensor:
    if after.numel():
        launcher = runtime.select(gate.spec, (), after.device)
        launcher(Before=in_vectors(in_pairs(gate.spec, before)), After=after, **gate.arguments())
    return after


def multiply_transposed(x: Tensor, stack: Stack, groups: Sorted, out: Tensor) -> Tensor:
    """out[row] = x[row] @ stack[e]. Codes are laid out for the other direction, so they are dequantized, in bands."""
    if stack.scales is None:
        return multiply(x, Stack.of(stack.values.mT), groups, out)
    E, N = len(stack.values), stack.out_features
    if not (E and N and out.numel()):
        zero(out)
        return out
    spec, packed = dequantizer(GroupedQuantized(**stack.codes(x.dtype)), stacked=True), stack.packed()
    by_column = out if stack.permutation is None else out.new_empty(len(out), stack.permutation.shape[1])
    for band in bands(by_column.shape[1], E * N):
        weights = dequantized(spec, packed, slice(0, N), slice(band.start, band.stop + -band.stop % 8))
        multiply(x, Stack.of(weights.mT), groups, by_column[:, band])
    if stack.permutation is None:
        return out
    return torch.zeros_like(out).scatter_add(1, act_order(stack, groups, len(out)), by_column)


def outer(a: Tensor, b: Tensor, groups: Sorted, gathered: str | None = None) -> Tensor:
    """For each group, a[rows]^T @ b[rows]. `gathered` says which of "A" and "B" has tokens for rows."""
    (E,), M = groups.offsets.shape, len(b if gathered == "A" else a)
    out = runtime.scratch(a.new_empty(E, a.shape[1], b.shape[1]))
    if not (M and out.numel()):
        zero(out)
        return out
    checks.lengths("the product's M, N and K", M, *out.shape[1:])
    launcher = runtime.select(GroupedOuter(name_of(a.dtype), gathered, one_pass(a)), (E, M, *out.shape[1:]), a.device)
    launcher(A=in_vectors(a), B=in_vectors(b), C=out, **(groups if gathered else groups.in_place()).arguments())
    return out


def is_stored_transposed(weights: Tensor) -> bool:
    """A gradient is then made that way round too, or autograd would copy it."""
    return weights.stride(1) == 1 and weights.stride(2) != 1
