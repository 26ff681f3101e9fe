"""Y = epilogue(X W^T) for W[n, k] = the code's value times its group's scale, and W itself."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, count, let, narrow, scan, sizes, tensor, tiles
from tir_kernels.definitions.codes import code_value, scale_value, scaled, times, unit_of
from tir_kernels.definitions.epilogue import epilogue
from tir_kernels.definitions.gemm import Steps, first_row
from tir_kernels.specs import Dequantize, GemmConfig, QuantizedMatmul, RowsConfig, packing
from tir_kernels.specs.packing import WORDS_AN_OUTPUT
from tir_kernels.specs.products import Codes


class Weight:
    """Declares the packed weight's tensors. With `stack`, they have those leading axes, and hold so many weights."""

    def __init__(self, spec: Codes, stack: Sequence[Expr] = ()) -> None:
        self.spec, self.unit = spec, unit_of(spec.weight_format, spec.dtype)
        self.words = tensor("Words", (*stack, *sizes("word_rows word_cols")), "int32")
        self.scales = tensor("Scales", (*stack, *sizes("G padded_N")), spec.scale_dtype)
        self.zeros = tensor("Zeros", self.scales.shape, "uint8") if spec.zero_points else None


class Outputs(NamedTuple):
    """Which outputs of a weight a tile holds: `total` in all, in one or two equal runs that start at `firsts`."""

    total: int
    firsts: Sequence[Expr]
    member: Sequence[Expr] = ()  # which weight of a stack
    turn: int | None = None  # the tile takes so many outputs of each run in turn, or else one run after the other

    @property
    def run(self) -> int:
        return self.total // len(self.firsts)

    def find(self, n: Expr, each: int = 1) -> tuple[Expr, Expr]:
        """The run of the tile's output n, and its place in that run. With `each`, an output counts as so many."""
        turn, runs = (self.turn or self.run) * each, len(self.firsts)
        return (n // turn % runs, n // (turn * runs) * turn + n % turn) if runs > 1 else (T.int32(0), n)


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
        self.loaded_words = load("words", weight.words, words, lambda n, i: n * word_rows + i, word_column)
        self.scales = factors("scales", weight.scales)
        self.zeros = None if weight.zeros is None else factors("zeros", weight.zeros)

    @cached_property
    def words(self) -> Buffer:
        """In the order of the tile's outputs. They are loaded run by run, which takes TMA the fewest boxes."""

        def element(*at: Expr) -> Expr:
            run, place = self.outputs.find(at[-1], WORDS_AN_OUTPUT)
            return self.loaded_words[(*at[:-1], run * self.outputs.run * WORDS_AN_OUTPUT + place)]

        return blocks.compute("ordered_words", self.loaded_words.shape, element, "int32")

    def factor(self, runs: Sequence[Buffer], span: int, *at: Expr) -> Expr:
        """The scale or zero point of output at[-1]."""
        run, place = self.outputs.find(at[-1])
        first, *others = (each[(*at[:-1], span, place)] for each in runs)
        return tirx.Select(run < 1, first, *others) if others else first

    def values(self, span: int, prescaled: bool = False) -> Buffer:
        """What the codes stand for, times `unit`, as [outputs, span]. With `prescaled`, times their scales too."""
        form, dtype, shape = self.spec.weight_format, self.spec.dtype, (*self.lead, self.outputs.total)
        words = self.words

        def zero_point(*at: Expr) -> Expr:
            return T.int32(2 ** (form.bits - 1)) if self.zeros is None else self.factor(self.zeros, span, *at)

        def element(*at: Expr) -> Expr:
            *lead, n, k = at
            row, column, _ = packing.locate(n, span * self.span + k, form.bits)
            value = code_value(form, dtype, words[(*lead, row, column)], k, None if zero is None else zero[(*lead, n)])
            return value if scale is None else scaled(value, scale[(*lead, n)])

        def narrow_scale(*at: Expr) -> Expr:
            return self.factor(self.scales, span, *at) if self.spec.scale_dtype == dtype else self.scale(span, *at)

        zero = blocks.compute(f"zero{span}", shape, zero_point, "int32") if form.allows_zero_points else None
        scale = blocks.compute(f"scale{span}", shape, narrow_scale, dtype) if prescaled else None
        return blocks.compute(f"integers{span}", (*shape, self.span), element, dtype, blocks.CONVERT)

    def scale(self, span: int, *at: Expr) -> Expr:
        """Of output at[-1]."""
        return scale_value(self.spec.weight_format, self.factor(self.scales, span, *at))


def accumulate(
    steps: Steps, X: Buffer, row: Formula, weight: Weight, outputs: Outputs, gathered: bool = False
) -> Buffer:
    """The main loop. row(i) says whether the tile has a row i, and which of X's it is. Gives each slice's sums.

    The sums are kept as [outputs, tokens]: mma's shorter side then lies along the tokens, which are often few.
    Unless the config is `prescaled`, a span's sum is scaled and not its weights. For few tokens that is fewer
    operations, and it rounds nothing.
    """
    rows, depth, (_, K) = steps.config.rows, steps.config.depth, narrow(*X.shape)
    sums = blocks.zeros("sums", (*steps.slices, outputs.total, rows))
    with scan("depth", steps.count, sums) as (step, (new_sums,)):

        def inputs(g: int) -> Buffer:
            def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
                (exists, i), k = row(at[-2]), steps.piece(step, at[:-2]) * depth + g * w.span + at[-1]
                return T.And(exists, k < K), (i, k)

            return blocks.load(f"x{g}", (*steps.slices, rows, w.span), X, place, gathered=gathered)

        def add_span(target: Buffer, before: Buffer, g: int, x: Buffer) -> Buffer:
            if steps.config.prescaled:
                return blocks.product(target, w.values(g, prescaled=True), x, start=lambda *at: before[at])
            dots = blocks.product(f"dots{g}", w.values(g), x)
            return blocks.assign(target, lambda *at: before[at] + dots[at] * w.scale(g, *at[:-1]))

        w = WeightTile(weight, steps.slices, outputs, depth, lambda lead: steps.piece(step, lead))
        so_far = sums
        for g, x in enumerate([inputs(g) for g in range(w.spans)]):
            so_far = add_span(new_sums if g == w.spans - 1 else blocks.temporary(f"sums{g}", sums.shape), so_far, g, x)
    return (
        sums if weight.unit == 1 else blocks.compute("full_sums", sums.shape, lambda *at: sums[at] * (1 / weight.unit))
    )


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

                def element(i: Expr, k: Expr) -> Expr:
                    return times(values[i, k].astype("float32"), 1 / weight.unit) * w.scale(g, i)

                values = w.values(g)
                blocks.store_rounded(f"out{g}", values.shape, W, place, element)

            for g in range(w.spans):
                write(g)
    return builder.get()
