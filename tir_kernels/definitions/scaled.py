"""C = (A times its scales) (B times its scales)^T + bias, for operands of 8-bit floats.

The codes are multiplied as they are, and the scales apply to their sums: a block's after each step along K, and a row's
or a tensor's at the end.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import (
    Formula,
    Index,
    View,
    count,
    let,
    narrow,
    read_nearest,
    scan,
    sizes,
    tensor,
    tiles,
)
from tir_kernels.definitions.gemm import Loader, Operand, Steps, first_row
from tir_kernels.specs import BYTES, GemmConfig
from tir_kernels.specs.scaled import BLOCK, BY_BLOCK, BY_ROW, BY_TENSOR, ScaledGemm


class Strip(NamedTuple):
    """Some of a tile's columns, with a product and sums of their own."""

    first: Expr
    load: Loader
    sums: Buffer


class Step(NamedTuple):
    """What all strips share in one step of the main loop."""

    a: View
    factors: Sequence[Formula] = ()  # for each strip, the scale of an element of its sums; none if that is 1


def accumulate(steps: Steps, begin: Callable[[Expr], Step], strips: Sequence[Strip]) -> None:
    """The main loop.

    Hopper's tensor cores add the products of 8-bit floats in only 14 bits. So with `config.staged` they start from zero
    in each step, and that step's sums are promoted: added to the float32 totals by ordinary instructions.

    A strip is loaded only after the one before it has been promoted. The wait for that load keeps ptxas from starting
    its product any earlier, which would take registers that are not there.
    """

    def add(b: View, strip: Strip, new_sums: Buffer, factor: Formula | None) -> None:
        operands = (b, a) if steps.config.swapped else (a, b)
        if factor is None:
            blocks.product(new_sums, *operands, lambda *at: strip.sums[at], steps.config.staged)
        else:
            dots = blocks.product("dots", *operands)
            blocks.assign(new_sums, lambda *at: strip.sums[at] + dots[at] * factor(*at))

    with scan("depth", steps.count, *(strip.sums for strip in strips)) as (step, new_sums):
        first = strips[0].load(steps, step)  # beside the loads of `begin`, so that one barrier serves them all
        a, factors = begin(step)
        for number, strip in enumerate(strips):
            b = strip.load(steps, step) if number else first
            add(b, strip, new_sums[number], factors[number] if factors else None)


def block_scales(source: Buffer, steps: Steps, step: Expr, first: Expr, rows: int) -> Buffer:
    """Loads a step's scales for so many rows of `source`, which is [rows, blocks along K] with any strides."""
    height, width = narrow(*source.shape)

    def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
        *lead, i, _ = at
        block = steps.piece(step, lead) // (BLOCK // steps.config.depth)
        return T.And(first + i < height, block < width), (first + i, block)

    return blocks.load("scales", (*steps.slices, rows, 1), source, place, alignment=BYTES["float32"])


def block_factors(a_scales: Buffer, b_scales: Buffer, config: GemmConfig) -> list[Formula]:
    """A thread has few rows, so it works out their factors ahead of the products. Swapped, they are its columns'."""

    def of_strip(number: int) -> Formula:
        def of_row(*at: Expr) -> Expr:
            return a_scales[(*at, 0)] * b_scales[(*at[:-1], number, 0)]

        if config.swapped:
            return lambda *at: of_row(*at[:-2], at[-1])
        held = blocks.compute("factor", a_scales.shape[:-1], of_row)
        return lambda *at: held[at[:-1]]

    return [of_strip(number) for number in range(config.strips)]


def row_of(source: Buffer, first: Expr, width: int) -> Formula:
    """Loads so many elements of a tensor that is one row. Gives each as float32."""
    _, length = narrow(*source.shape)
    row = blocks.load("row", (1, width), source, lambda i, j: (first + j < length, (i, first + j)))
    return lambda j: row[0, j].astype("float32")


class Epilogue:
    """Declares the scales and the bias, and finishes the sums with those that the main loop has not used."""

    def __init__(self, spec: ScaledGemm, config: GemmConfig, height: Expr) -> None:
        self.spec, self.config = spec, config
        # Whether each thread finishes the sums that it holds. Otherwise they first meet in shared memory.
        self.in_place = config.slices == 1 and not config.swapped
        a_shape, b_shape = {
            BY_TENSOR: ((1, 1), (1, 1)),
            BY_ROW: ((height, 1), (1, *sizes("padded_scales"))),
            BY_BLOCK: ((height, *sizes("a_blocks")), sizes("b_block_rows b_blocks")),
        }[spec.scaling]
        self.a_scale = tensor("AScale", a_shape, "float32", dense_rows=False)
        self.b_scale = tensor("BScale", b_shape, "float32", dense_rows=spec.scaling == BY_ROW)
        self.bias = tensor("Bias", (1, *sizes("padded_biases")), spec.bias_dtype) if spec.bias_dtype else None

    def by_row(self, scale: Formula) -> Formula:
        """A thread has few rows, so it reads their scales ahead of the main loop, which hides the wait for them."""
        if not self.in_place:
            return scale
        held = blocks.compute("row_scale", (self.config.rows,), scale)
        return lambda i: held[i]

    def by_column(self, source: Buffer, left: Expr) -> Formula:
        """A thread has too many columns for that, so their values come by way of shared memory."""
        if not self.in_place:
            return lambda j: read_nearest(source, 0, left + j).astype("float32")
        return row_of(source, left, self.config.cols // self.config.strips)

    def row_scale(self, top: Expr) -> Formula | None:
        if self.spec.scaling == BY_TENSOR:
            return self.by_row(lambda i: self.a_scale[0, 0] * self.b_scale[0, 0])
        return self.by_row(lambda i: read_nearest(self.a_scale, top + i, 0)) if self.spec.scaling == BY_ROW else None

    def finisher(self, row_scale: Formula | None, left: Expr) -> Formula:
        """Gives a function of (sum, i, j) for the strip that starts at column `left`."""
        column_scale = self.by_column(self.b_scale, left) if self.spec.scaling == BY_ROW else None
        bias = None if self.bias is None else self.by_column(self.bias, left)

        def finish(total: Expr, i: Expr, j: Expr) -> Expr:
            total = total * row_scale(i) if row_scale else total
            total = total * column_scale(j) if column_scale else total
            return total + bias(j) if bias else total

        return finish


def scaled_gemm(spec: ScaledGemm, config: GemmConfig) -> PrimFunc:
    height, width = sizes("M N")
    M, N = narrow(height, width)
    rows, cols = config.rows, config.cols // config.strips
    if spec.scaling == BY_BLOCK and (BLOCK % cols or BLOCK % config.depth or (config.strips > 1 and cols != BLOCK)):
        raise ValueError(f"a step's strips of {cols} x {config.depth} would not each have one block of scales")
    with blocks.kernel("scaled_gemm") as builder:
        A, B, K = Operand("A", (), spec.a_dtype), Operand("B", (), spec.b_dtype), blocks.scalar("K", "int32")
        C, epilogue = tensor("C", (height, width), spec.dtype), Epilogue(spec, config, height)
        with tiles(count(M, rows), count(N, config.cols)) as (m, n):
            top, steps = first_row(m, rows, M, config.specialized), Steps(config, K)
            lefts = [let("left", n * config.cols + number * cols) for number in range(config.strips)]
            shape = (*steps.slices, *((cols, rows) if config.swapped else (rows, cols)))
            strips = [
                Strip(left, B.tiles((), cols, lambda j, left=left: left + j), blocks.zeros("sums", shape))
                for left in lefts
            ]

            def begin(step: Expr) -> Step:
                a = A.tiles((), rows, lambda i: top + i)(steps, step)
                if spec.scaling != BY_BLOCK:
                    return Step(a)
                a_scales = block_scales(epilogue.a_scale, steps, step, top, rows)
                b_scales = block_scales(epilogue.b_scale, steps, step, lefts[0] // BLOCK, config.strips)
                return Step(a, block_factors(a_scales, b_scales, config))

            row_scale = epilogue.row_scale(top)
            accumulate(steps, begin, strips)

            def write(strip: Strip, finish: Formula) -> None:
                def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                    return T.And(top + i < M, strip.first + j < N), (top + i, strip.first + j)

                total = steps.total(strip.sums, transposed=config.swapped)
                blocks.store_rounded("out", (rows, cols), C, place, lambda i, j: finish(total(i, j), i, j))

            for strip, finish in [(strip, epilogue.finisher(row_scale, strip.first)) for strip in strips]:
                write(strip, finish)
    return builder.get()
