"""An expert's gate, which makes one value of two, and the kernels that apply it and its derivative on their own."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, Place, count, f32, let, narrow, sizes, tensor, tiles
from tir_kernels.definitions.epilogue import activations, slopes_of
from tir_kernels.definitions.expressions import Captured, Function
from tir_kernels.definitions.operations import ROUGHLY
from tir_kernels.specs import RowsConfig
from tir_kernels.specs.experts import INTERLEAVED, Gate, GateBackward, Gating
from tir_kernels.specs.expression import parse


class Formulas(NamedTuple):
    """Functions of (gate, up)."""

    value: Formula
    slopes: Sequence[Formula]  # by the gate, and by up


def gate_of(spec: Gating) -> Formulas:
    """Declares the numbers that a traced gate takes."""
    is_rough = spec.dtype != "float32"
    if spec.formula:
        function = Function(parse(spec.formula), Captured(), rough=is_rough)
        return Formulas(function, [partial(function, output=n) for n in (1, 2)])
    divide = ROUGHLY["div"] if is_rough else operator.truediv
    activation, slope = activations(divide)[spec.activation], slopes_of(divide)[spec.activation]
    slopes = [lambda gate, up: slope(gate) * up, lambda gate, up: activation(gate)]
    return Formulas(lambda gate, up: activation(gate) * up, slopes)


class Tile:
    """A tile of the gate's result. The values before the gate are [M, 2, N], or interleaved [M, 1, 2N]."""

    def __init__(self, spec: Gating, config: RowsConfig, m: Expr, n: Expr) -> None:
        self.top, self.left = let("top", m * config.rows), let("left", n * config.cols)
        self.shape, self.is_interleaved = (config.rows, config.cols), spec.pairing == INTERLEAVED
        self.pairs_shape = (config.rows, 2 * config.cols) if self.is_interleaved else self.shape

    def within(self, source: Buffer, *half: int) -> Place:
        left = 2 * self.left if half and self.is_interleaved else self.left
        height, *_, width = narrow(*source.shape)

        def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
            return T.And(self.top + i < height, left + j < width), (self.top + i, *half, left + j)

        return place

    def load_pairs(self, Before: Buffer) -> Callable[[Expr, Expr], list[Expr]]:
        """Gives the function from a result's place in the tile to its gate and up."""
        if self.is_interleaved:
            both = blocks.load("both", self.pairs_shape, Before, self.within(Before, 0))
            return lambda i, j: [both[i, 2 * j + half].astype("float32") for half in (0, 1)]
        halves = [blocks.load("half", self.shape, Before, self.within(Before, half)) for half in (0, 1)]
        return lambda i, j: [each[i, j].astype("float32") for each in halves]

    def store_pairs(self, target: Buffer, value: Callable[[int, Expr, Expr], Expr]) -> None:
        """value(half, i, j) goes where `load_pairs` finds that half of result (i, j)."""

        def either(i: Expr, j: Expr) -> Expr:
            return tirx.Select(j % 2 == 0, value(0, i, j // 2), value(1, i, j // 2))

        formulas = [either] if self.is_interleaved else [lambda *at, half=half: value(half, *at) for half in (0, 1)]
        for half, formula in enumerate(formulas):
            blocks.store_rounded("pairs", self.pairs_shape, target, self.within(target, half), formula)


def gate(spec: Gate, config: RowsConfig) -> PrimFunc:
    height, width = sizes("M N")
    M, N = narrow(height, width)
    with blocks.kernel("gate") as builder:
        Before = tensor("Before", (height, *sizes("halves length")), spec.dtype)
        After, formulas = tensor("After", (height, width), spec.dtype), gate_of(spec)
        with tiles(count(M, config.rows), count(N, config.cols)) as (m, n):
            tile = Tile(spec, config, m, n)
            pair = tile.load_pairs(Before)
            blocks.store_rounded("after", tile.shape, After, tile.within(After), lambda *at: formulas.value(*pair(*at)))
    return builder.get()


def gate_backward(spec: GateBackward, config: RowsConfig) -> PrimFunc:
    """Grad is the gradient of the gate's result as if each row had a weight of 1. One pass gives all that needs it.

    GradBefore is the gradient of the values before the gate. Weighted is the gate's result times the row's weight, from
    which the second product's weights get their gradient. Parts, summed over the tiles of a row, is the gradient of the
    row's weight. So the second product's result, which is far larger, need not be kept.
    """
    height, width = sizes("M N")
    M, N = narrow(height, width)
    with blocks.kernel("gate_backward") as builder:
        Before = tensor("Before", (height, *sizes("halves length")), spec.dtype)
        Grad, Weights = tensor("Grad", (height, *sizes("padded")), spec.dtype), tensor("Weights", (height,), "float32")
        GradBefore = tensor("GradBefore", (*Before.shape[:2], *sizes("unpadded")), spec.dtype)
        Weighted = tensor("Weighted", (height, width), spec.dtype)
        Parts, formulas = tensor("Parts", (*sizes("parts"), height), "float32"), gate_of(spec)
        with tiles(count(M, config.rows), count(N, config.cols)) as (m, n):
            tile = Tile(spec, config, m, n)
            pair, grad = tile.load_pairs(Before), blocks.load("grad", tile.shape, Grad, tile.within(Grad))
            weight = blocks.compute("weight", (config.rows,), lambda i: Weights[T.min(tile.top + i, M - 1)])
            after = blocks.compute("after", tile.shape, lambda *at: formulas.value(*pair(*at)))

            def term(i: Expr, j: Expr) -> Expr:
                """A model's own gate may make anything of the zeros past the edge."""
                return tirx.Select(tile.left + j < N, after[i, j] * grad[i, j].astype("float32"), f32(0))

            def gradient(half: int, i: Expr, j: Expr) -> Expr:
                return formulas.slopes[half](*pair(i, j)) * (grad[i, j].astype("float32") * weight[i])

            terms = blocks.compute("terms", tile.shape, term)
            part = blocks.add_up(blocks.temporary("part", (config.rows,)), config.cols, lambda *at: terms[at])
            blocks.store("parts", part.shape, Parts, lambda i: (tile.top + i < M, (n, tile.top + i)), lambda i: part[i])
            place = tile.within(Weighted)
            blocks.store_rounded("weighted", tile.shape, Weighted, place, lambda i, j: after[i, j] * weight[i])
            tile.store_pairs(GradBefore, gradient)
    return builder.get()
