"""Y = epilogue(X W^T) for W[n, k] = the code's value times its group's scale, and W itself."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, count, let, narrow, scan, sizes, tensor, tiles
from tir_kernels.definitions.codes import code_value, scale_value
from tir_kernels.definitions.epilogue import epilogue
from tir_kernels.definitions.gemm import Steps, first_row
from tir_kernels.specs import Dequantize, GemmConfig, QuantizedMatmul, RowsConfig, packing
from tir_kernels.specs.packing import WORDS_AN_OUTPUT
from tir_kernels.specs.products import Codes


class Weight:
    """Declares the packed weight's tensors. With `stack`, they have those leading axes, and hold so many weights."""

    def __init__(self, spec: Codes, stack: Sequence[Expr] = ()) -> None:
        self.spec = spec
        self.words = tensor("Words", (*stack, *sizes("word_rows word_cols")), "int32")
        self.scales = tensor("Scales", (*stack, *sizes("G padded_N")), spec.scale_dtype)
        self.zeros = tensor("Zeros", self.scales.shape, "uint8") if spec.zero_points else None


class Outputs(NamedTuple):
    """Which outputs of a weight a tile holds: `total` in all, in one or two equal runs that start at `firsts`."""

    total: int
    firsts: Sequence[Expr]
    member: Sequence[Expr] = ()  # which weight of a stack

    @property
    def run(self) -> int:
        return self.total // len(self.firsts)


class WeightTile:
    """`outputs` by `depth` of the weight, in spans of inputs that share a scale. `piece(lead)` says where along K."""

    def __init__(self, weight: Weight, lead: Sequence[int], outputs: Outputs, depth: int, piece: Formula):
        spec = self.spec = weight.spec
        self.lead, self.outputs, self.span = lead, outputs, min(spec.group_size or depth, depth)
        self.spans, word_rows = depth // self.span, depth // packing.tile_depth(spec.bits)

        def load(name: str, source: Buffer, shape: tuple[int, int], row: Formula, column: Formula) -> Buffer:
            def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
                i, j = row(piece(at[:-2]), at[-2]), column(at[-1])
                height, width = narrow(*source.shape[-2:])
                return T.And(i < height, j < width), (*outputs.member, i, j)

            return blocks.load(name, (*lead, *shape), source, place)

        def group(number: Expr, span: Expr) -> Expr:
            return (number * depth + span * self.span) // spec.group_size if spec.group_size else T.int32(0)

        def factors(name: str, source: Buffer) -> list[Buffer]:
            """A tile for each run, since TMA can start one only on a line."""
            shape = self.spans, outputs.run
            return [load(name, source, shape, group, lambda j, first=first: first + j) for first in outputs.firsts]

        def word_column(j: Expr) -> Expr:
            first, *others = (first * WORDS_AN_OUTPUT for first in outputs.firsts)
            run = outputs.run * WORDS_AN_OUTPUT
            return first + j // run * (others[0] - first) + j % run if others else first + j

        words = word_rows, outputs.total * WORDS_AN_OUTPUT
        self.words = load("words", weight.words, words, lambda n, i: n * word_rows + i, word_column)
        self.scales = factors("scales", weight.scales)
        self.zeros = None if weight.zeros is None else factors("zeros", weight.zeros)

    def factor(self, runs: Sequence[Buffer], span: int, *at: Expr) -> Expr:
        """The scale or zero point of output at[-1]."""
        *lead, n = at
        if len(runs) == 1:
            return runs[0][(*lead, span, n)]
        return tirx.Select(n < self.outputs.run, *(each[(*lead, span, n % self.outputs.run)] for each in runs))

    def values(self, span: int) -> Buffer:
        """What the codes stand for before they are scaled, as [outputs, span]."""
        form, dtype, shape = self.spec.weight_format, self.spec.dtype, (*self.lead, self.outputs.total)

        def zero_point(*at: Expr) -> Expr:
            return T.int32(2 ** (form.bits - 1)) if self.zeros is None else self.factor(self.zeros, span, *at)

        def element(*at: Expr) -> Expr:
            *lead, n, k = at
            row, column, _ = packing.locate(n, span * self.span + k, form.bits)
            return code_value(
                form, dtype, self.words[(*lead, row, column)], k, None if zero is None else zero[(*lead, n)]
            )

        zero = blocks.compute(f"zero{span}", shape, zero_point, "int32") if form.allows_zero_points else None
        return blocks.compute(f"integers{span}", (*shape, self.span), element, dtype, blocks.CONVERT)

    def scale(self, span: int, *at: Expr) -> Expr:
        """Of element `at` of a tile whose rows are outputs."""
        return scale_value(self.spec.weight_format, self.factor(self.scales, span, *at[:-1]))


def accumulate(
    steps: Steps, X: Buffer, row: Formula, weight: Weight, outputs: Outputs, gathered: bool = False
) -> Buffer:
    """The main loop. row(i) says whether the tile has a row i, and which of X's it is. Gives each slice's sums.

    The sums are kept as [outputs, tokens]: mma's shorter side then lies along the tokens, which are often few.
    A span's sum is scaled, not its weights. That is fewer operations, and rounds nothing.
    """
    rows, depth, (_, K) = steps.config.rows, steps.config.depth, narrow(*X.shape)
    sums = blocks.zeros("sums", (*steps.slices, outputs.total, rows))
    with scan("depth", steps.count, sums) as (step, (new_sums,)):

        def inputs(g: int) -> Buffer:
            def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
                (exists, i), k = row(at[-2]), steps.piece(step, at[:-2]) * depth + g * w.span + at[-1]
                return T.And(exists, k < K), (i, k)

            return blocks.load(f"x{g}", (*steps.slices, rows, w.span), X, place, gathered=gathered)

        w = WeightTile(weight, steps.slices, outputs, depth, lambda lead: steps.piece(step, lead))
        so_far = sums
        for g, x in enumerate([inputs(g) for g in range(w.spans)]):
            dots = blocks.product(f"dots{g}", w.values(g), x)
            target = new_sums if g == w.spans - 1 else blocks.temporary(f"sums{g}", sums.shape)
            so_far = blocks.assign(target, lambda *at: so_far[at] + dots[at] * w.scale(g, *at))  # noqa: B023
    return sums


def quantized_matmul(spec: QuantizedMatmul, config: GemmConfig) -> PrimFunc:
    height, width, length = sizes("M N K")
    M, N, K = narrow(height, width, length)
    rows, cols = config.rows, config.cols
    with blocks.kernel("quantized_matmul") as builder:
        X, weight = tensor("X", (height, length), spec.dtype), Weight(spec)
        Y, finish = tensor("Y", (height, width), spec.dtype), epilogue(spec, height, width)
        with tiles(count(N, cols), count(M, rows)) as (n, m):
            top, left, steps = first_row(m, rows, M, config.specialized), let("left", n * cols), Steps(config, K)
            sums = accumulate(steps, X, lambda i: (top + i < M, top + i), weight, Outputs(cols, [left]))

            def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, left + j < N), (top + i, left + j)

            total = steps.total(sums, transposed=True)
            blocks.store_rounded("out", (rows, cols), Y, place, lambda i, j: finish(total(i, j), top + i, left + j))
    return builder.get()


def dequantize(spec: Dequantize, config: RowsConfig) -> PrimFunc:
    height, width = sizes("N K")
    (N, K), stack = narrow(height, width), sizes("E") if spec.stacked else []
    with blocks.kernel("dequantize") as builder:
        weight, W = Weight(spec, stack), tensor("W", (*stack, height, width), spec.dtype)
        with tiles(*narrow(*stack), count(N, config.rows), count(K, config.cols)) as (*member, n, piece):
            top, left = let("top", n * config.rows), let("left", piece * config.cols)
            w = WeightTile(weight, (), Outputs(config.rows, [top], member), config.cols, lambda lead: piece)

            def write(g: int) -> None:
                def place(i: Expr, k: Expr) -> tuple[Expr, Sequence[Index]]:
                    at = top + i, left + g * w.span + k
                    return tirx.all(at[0] < N, at[1] < K), (*member, *at)

                values = w.values(g)
                blocks.store_rounded(
                    f"out{g}", values.shape, W, place, lambda *at: values[at].astype("float32") * w.scale(g, *at)
                )

            for g in range(w.spans):
                write(g)
    return builder.get()
