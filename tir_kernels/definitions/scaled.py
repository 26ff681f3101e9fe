"""C = (A times its scales) (B times its scales)^T + bias, for operands of 8-bit floats.

The codes are multiplied as they are, and the scales apply to their sums: a block's after each step along K, and a row's
or a tensor's at the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, count, let, narrow, read_nearest, scan, sizes, tensor, tiles
from tir_kernels.definitions.gemm import Loader, Operand, Steps, first_row
from tir_kernels.specs import GemmConfig
from tir_kernels.specs.scaled import BLOCK, BY_BLOCK, BY_ROW, BY_TENSOR, ScaledGemm


class Strip(NamedTuple):
    """Some of a tile's columns, with a product and sums of their own."""

    left: Expr
    load: Loader
    sums: Buffer


class BlockScales:
    """The scales that a step's sums take. They are state of the scan, so that each is read a step before its use."""

    def __init__(self, steps: Steps, a_scale: Formula, b_scales: Sequence[Formula]) -> None:
        """a_scale(i, block) is that of the tile's row i in a block along K. Each strip has one b_scale(block)."""
        config, self.steps = steps.config, steps
        self.formulas = [a_scale, *(lambda i, block, scale=scale: scale(block) for scale in b_scales)]
        # A thread can hold a value for each row of its sums, but not for each column: that takes a whole tile.
        shape = (*steps.slices, *((config.cols, config.rows) if config.swapped else (config.rows,)))
        self.tiles = [blocks.temporary("scale", shape) for _ in self.formulas]
        self.read(self.tiles, T.int32(0))

    def read(self, targets: Sequence[Buffer], step: Expr) -> None:
        def block(at: Sequence[Expr]) -> Expr:
            return self.steps.piece(step, at[: len(self.steps.slices)]) * self.steps.config.depth // BLOCK

        for target, scale in zip(targets, self.formulas, strict=True):
            blocks.assign(target, lambda *at, scale=scale: scale(at[-1], block(at)))

    def factor(self, strip: int, *at: Expr) -> Expr:
        """Of element `at` of a strip's sums."""
        a, b = (tile[at[: len(tile.shape)]] for tile in (self.tiles[0], self.tiles[1 + strip]))
        return a * b


def accumulate(steps: Steps, load_a: Loader, strips: Sequence[Strip], scales: BlockScales | None) -> None:
    """The main loop.

    Hopper's tensor cores add the products of 8-bit floats in only 14 bits. So with `config.staged` they start from zero
    in each step, and that step's sums are promoted: added to the float32 totals by ordinary instructions.
    """
    state = [*(strip.sums for strip in strips), *(scales.tiles if scales else ())]
    with scan("depth", steps.count, *state) as (step, successors):
        if scales:
            scales.read(successors[len(strips) :], step + 1)
        a = load_a(steps, step)
        for n, (strip, new_sums) in enumerate(zip(strips, successors, strict=False)):
            b = strip.load(steps, step)
            operands = (b, a) if steps.config.swapped else (a, b)
            if scales:
                dots = blocks.product("dots", *operands)
                blocks.assign(new_sums, lambda *at: strip.sums[at] + dots[at] * scales.factor(n, *at))  # noqa: B023
            else:
                blocks.product(new_sums, *operands, lambda *at: strip.sums[at], steps.config.staged)  # noqa: B023


class Epilogue:
    """Declares the scales and the bias, and finishes the sums with those that the main loop has not used."""

    def __init__(self, spec: ScaledGemm, config: GemmConfig, height: Expr) -> None:
        self.spec, self.config = spec, config
        # Whether each thread finishes the sums that it holds. Otherwise they first meet in shared memory.
        self.in_place = config.slices == 1 and not config.swapped
        a_shape, b_shape = {
            BY_TENSOR: ((1, 1), (1, 1)),
            BY_ROW: ((height, 1), (1, *sizes("padded_scales"))),
            BY_BLOCK: ((height, *sizes("a_blocks")), sizes("b_blocks b_block_cols")),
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
        _, length = narrow(*source.shape)
        shape = 1, self.config.cols // self.config.strips
        row = blocks.load("by_column", shape, source, lambda i, j: (left + j < length, (i, left + j)))
        return lambda j: row[0, j].astype("float32")

    def row_factors(self, top: Expr) -> list[Formula]:
        if self.spec.scaling == BY_BLOCK:
            return []
        factors = [self.by_row(lambda i: read_nearest(self.a_scale, top + i, 0))]
        if self.spec.scaling == BY_TENSOR:
            factors.append(self.by_row(lambda i: self.b_scale[0, 0]))
        return factors

    def finisher(self, row_factors: Sequence[Formula], left: Expr) -> Formula:
        """Gives a function of (sum, i, j) for the strip that starts at column `left`."""
        column_scale = self.by_column(self.b_scale, left) if self.spec.scaling == BY_ROW else None
        bias = None if self.bias is None else self.by_column(self.bias, left)

        def finish(total: Expr, i: Expr, j: Expr) -> Expr:
            for factor in row_factors:
                total *= factor(i)
            total = total * column_scale(j) if column_scale else total
            return total + bias(j) if bias else total

        return finish


def scaled_gemm(spec: ScaledGemm, config: GemmConfig) -> PrimFunc:
    height, width = sizes("M N")
    M, N = narrow(height, width)
    rows, cols = config.rows, config.cols // config.strips
    if spec.scaling == BY_BLOCK and (BLOCK % cols or BLOCK % config.depth):
        raise ValueError(f"a step's strip of {cols} x {config.depth} would lie in more than one block of scales")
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
            scales = None
            if spec.scaling == BY_BLOCK:
                b_scales = [lambda k, left=left: read_nearest(epilogue.b_scale, k, left // BLOCK) for left in lefts]
                scales = BlockScales(steps, lambda i, k: read_nearest(epilogue.a_scale, top + i, k), b_scales)
            row_factors = epilogue.row_factors(top)
            accumulate(steps, A.tiles((), rows, lambda i: top + i), strips, scales)

            def write(strip: Strip, finish: Formula) -> None:
                def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                    return T.And(top + i < M, strip.left + j < N), (top + i, strip.left + j)

                total = steps.total(strip.sums, transposed=config.swapped)
                blocks.store_rounded("out", (rows, cols), C, place, lambda i, j: finish(total(i, j), i, j))

            for strip, finish in [(strip, epilogue.finisher(row_factors, strip.left)) for strip in strips]:
                write(strip, finish)
    return builder.get()
