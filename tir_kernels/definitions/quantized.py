"""Y = epilogue(X W^T) for W[n, k] = (code - zero) * scale, and W itself."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, count, let, narrow, scan, sizes, tensor, tiles
from tir_kernels.definitions.epilogue import epilogue
from tir_kernels.definitions.gemm import Steps, first_row
from tir_kernels.specs import Dequantize, GemmConfig, QuantizedMatmul, RowsConfig, packing
from tir_kernels.specs.packing import WORDS_AN_OUTPUT
from tir_kernels.specs.products import Codes


def centered(word: Expr, k: Index, zero: Expr, bits: int, dtype: str) -> Expr:
    """Input k's code less its zero point: an integer that both 16-bit formats hold exactly."""
    return T.Cast(dtype, (word >> packing.locate(0, k, bits)[2] & 2**bits - 1) - zero)


class Weight:
    """Declares the packed weight's tensors."""

    def __init__(self, spec: Codes) -> None:
        self.spec = spec
        self.words = tensor("Words", sizes("word_rows word_cols"), "int32")
        self.scales = tensor("Scales", sizes("G padded_N"), spec.scale_dtype)
        self.zeros = tensor("Zeros", self.scales.shape, "uint8") if spec.zero_points else None


class WeightTile:
    """`outputs` by `depth` of the weight, in spans of inputs that share a scale. `piece(lead)` says where along K."""

    def __init__(self, weight: Weight, lead: Sequence[int], first: Expr, outputs: int, depth: int, piece: Formula):
        spec = self.spec = weight.spec
        self.lead, self.outputs, self.span = lead, outputs, min(spec.group_size or depth, depth)
        self.spans, word_rows = depth // self.span, depth // packing.tile_depth(spec.bits)

        def load(name: str, source: Buffer, shape: tuple[int, int], row: Formula, left: Expr) -> Buffer:
            def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
                i, j = row(piece(at[:-2]), at[-2]), left + at[-1]
                height, width = narrow(*source.shape)
                return T.And(i < height, j < width), (i, j)

            return blocks.load(name, (*lead, *shape), source, place)

        def group(number: Expr, span: Expr) -> Expr:
            return (number * depth + span * self.span) // spec.group_size if spec.group_size else T.int32(0)

        words = word_rows, outputs * WORDS_AN_OUTPUT
        self.words = load("words", weight.words, words, lambda n, i: n * word_rows + i, first * WORDS_AN_OUTPUT)
        self.scales = load("scales", weight.scales, (self.spans, outputs), group, first)
        self.zeros = None if weight.zeros is None else load("zeros", weight.zeros, (self.spans, outputs), group, first)

    def integers(self, span: int) -> Buffer:
        """code - zero, as [outputs, span]."""
        bits, dtype, shape = self.spec.bits, self.spec.dtype, (*self.lead, self.outputs)

        def zero_point(*at: Expr) -> Expr:
            return T.int32(2 ** (bits - 1)) if self.zeros is None else self.zeros[(*at[:-1], span, at[-1])]

        def element(*at: Expr) -> Expr:
            *lead, n, k = at
            row, column, _ = packing.locate(n, span * self.span + k, bits)
            return centered(self.words[(*lead, row, column)], k, zero[(*lead, n)], bits, dtype)

        zero = blocks.compute(f"zero{span}", shape, zero_point, "int32")
        return blocks.compute(f"integers{span}", (*shape, self.span), element, dtype, blocks.CONVERT)

    def scale(self, span: int, *at: Expr) -> Expr:
        """Of element `at` of a tile whose rows are outputs."""
        return self.scales[(*at[:-2], span, at[-2])].astype("float32")


def quantized_matmul(spec: QuantizedMatmul, config: GemmConfig) -> PrimFunc:
    """The sums are kept as [outputs, tokens]: mma's shorter side then lies along the tokens, which are often few.

    A span's sum is scaled, not its weights. That is fewer operations, and rounds nothing.
    """
    height, width, length = sizes("M N K")
    M, N, K = narrow(height, width, length)
    rows, cols, depth = config.rows, config.cols, config.depth
    with blocks.kernel("quantized_matmul") as builder:
        X, weight = tensor("X", (height, length), spec.dtype), Weight(spec)
        Y, finish = tensor("Y", (height, width), spec.dtype), epilogue(spec, height, width)
        with tiles(count(N, cols), count(M, rows)) as (n, m):
            top, left, steps = first_row(m, rows, M, config.specialized), let("left", n * cols), Steps(config, K)
            sums = blocks.zeros("sums", (*steps.slices, cols, rows))
            with scan("depth", steps.count, sums) as (step, (new_sums,)):

                def inputs(g: int) -> Buffer:
                    def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
                        i, k = top + at[-2], steps.piece(step, at[:-2]) * depth + g * w.span + at[-1]
                        return T.And(i < M, k < K), (i, k)

                    return blocks.load(f"x{g}", (*steps.slices, rows, w.span), X, place)

                w = WeightTile(weight, steps.slices, left, cols, depth, lambda lead: steps.piece(step, lead))
                so_far = sums
                for g, x in enumerate([inputs(g) for g in range(w.spans)]):
                    dots = blocks.product(f"dots{g}", w.integers(g), x)
                    target = new_sums if g == w.spans - 1 else blocks.temporary(f"sums{g}", sums.shape)
                    so_far = blocks.assign(target, lambda *at: so_far[at] + dots[at] * w.scale(g, *at))  # noqa: B023

            def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, left + j < N), (top + i, left + j)

            total = steps.total(sums, transposed=True)
            blocks.store_rounded("out", (rows, cols), Y, place, lambda i, j: finish(total[i, j], top + i, left + j))
    return builder.get()


def dequantize(spec: Dequantize, config: RowsConfig) -> PrimFunc:
    height, width = sizes("N K")
    N, K = narrow(height, width)
    with blocks.kernel("dequantize") as builder:
        weight, W = Weight(spec), tensor("W", (height, width), spec.dtype)
        with tiles(count(N, config.rows), count(K, config.cols)) as (n, piece):
            top, left = let("top", n * config.rows), let("left", piece * config.cols)
            w = WeightTile(weight, (), top, config.rows, config.cols, lambda lead: piece)

            def write(g: int) -> None:
                def place(i: Expr, k: Expr) -> tuple[Expr, Sequence[Index]]:
                    at = top + i, left + g * w.span + k
                    return tirx.all(at[0] < N, at[1] < K), at

                integers = w.integers(g)
                blocks.store_rounded(
                    f"out{g}", integers.shape, W, place, lambda *at: integers[at].astype("float32") * w.scale(g, *at)
                )

            for g in range(w.spans):
                write(g)
    return builder.get()
