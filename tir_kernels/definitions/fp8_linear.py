"""A layer's FP8 weight times an input that is rounded to FP8 too, with a scale for each token.

The weight stays in the layout of `specs.packing`. A word there holds four codes of one output, and so does a register
of wgmma's left operand: only the order of the inputs differs, within each run of 16. A sum does not depend on that
order. So the words are multiplied as they are, and the kernel that rounds the input writes it in their order.
"""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Index, View, count, let, narrow, scan, sizes, tensor, tiles
from tir_kernels.definitions.epilogue import epilogue
from tir_kernels.definitions.float8 import LARGEST_E4M3, nearest_e4m3
from tir_kernels.definitions.gemm import Operand, Steps
from tir_kernels.definitions.quantized import Outputs, Weight, WeightTile
from tir_kernels.definitions.scaled import Step, Strip, accumulate, row_of
from tir_kernels.specs import GemmConfig, RowsConfig, packing
from tir_kernels.specs.formats import EXPONENT_BIAS, FLOAT32_MANTISSA_BITS
from tir_kernels.specs.kernel import E4M3
from tir_kernels.specs.scaled import RUN, Fp8Linear, RoundRows

# The bits of 2 ** -100. A row of zeros is taken to reach that, so that its scale and the reciprocal are normal numbers.
LEAST_PEAK = (EXPONENT_BIAS - 100) << FLOAT32_MANTISSA_BITS
PARTS = 16  # of a row, whose maxima are found first


def input_at(place: Expr) -> Expr:
    """The input whose code lies at this place among an output's bytes: those of a run's two halves take turns."""
    return place // RUN * RUN + place % 2 * (RUN // 2) + place % RUN // 2


def row_maxima(tile: Buffer) -> Buffer:
    """Of a tile whose rows are spread over many threads. It takes two rounds, so that no thread has much to read."""
    rows, cols = map(int, tile.shape)

    def largest(source: Buffer, shape: Sequence[int], terms: int, where: blocks.Formula) -> Buffer:
        ended = blocks.accumulated(source)
        target = blocks.temporary("largest", shape, "int32")
        return blocks.fold(target, terms, lambda *at: T.int32(0), tirx.Max, lambda *at: ended[where(*at)])

    parts = largest(tile, (rows, PARTS), cols // PARTS, lambda i, part, n: (i, n * PARTS + part))
    return largest(parts, (rows,), PARTS, lambda i, part: (i, part))


def round_rows(spec: RoundRows, config: RowsConfig) -> PrimFunc:
    """Q[i, place] Scale[i] is nearly X[i, input_at(place)]. A row's largest magnitude becomes the largest code.

    A row is read twice, the second time from the cache. One with an infinity or a NaN gets that as its scale.
    """
    height, length, padded = sizes("M K padded_K")
    M, K, padded_K = narrow(height, length, padded)
    rows, cols = shape = config.rows, config.cols
    with blocks.kernel("round_rows") as builder:
        X, Q = tensor("X", (height, length), spec.dtype), tensor("Q", (height, padded), E4M3)
        Scale = tensor("Scale", (height,), "float32")
        with tiles(count(M, rows)) as (m,):
            top = let("top", m * rows)

            def place(step: Expr, i: Expr, k: Expr, end: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, step * cols + k < end), (top + i, step * cols + k)

            def load(step: Expr) -> Buffer:
                return blocks.load("x", shape, X, lambda i, k: place(step, i, k, K))

            def magnitude(x: Expr) -> Expr:
                """As its bits, which are ordered as the numbers are. The maximum of floats would drop a NaN."""
                return T.reinterpret("int32", x.astype("float32")) & 0x7FFFFFFF

            peaks = blocks.compute("peaks", (rows, cols // RUN), lambda i, run: T.int32(LEAST_PEAK), "int32")
            with scan("measure", count(K, cols), peaks) as (step, (new_peaks,)):
                x = load(step)
                blocks.fold(
                    new_peaks, RUN, lambda *at: peaks[at], tirx.Max, lambda i, run, k: magnitude(x[i, run * RUN + k])
                )
            peak = row_maxima(peaks)
            scale = blocks.compute("scale", (rows,), lambda i: T.reinterpret("float32", peak[i]) / LARGEST_E4M3)
            reciprocal = blocks.compute("reciprocal", (rows,), lambda i: 1.0 / scale[i])
            blocks.store("scales", (rows,), Scale, lambda i: (top + i < M, (top + i,)), lambda i: scale[i])
            with scan("round", count(K, cols)) as (step, _):
                y = load(step)
                scaled = blocks.compute(
                    "scaled", shape, lambda i, k: y[i, input_at(k)].astype("float32") * reciprocal[i]
                )
                codes = blocks.compute("codes", shape, lambda *at: nearest_e4m3(scaled[at]), "uint8", blocks.CONVERT)
                blocks.store("out", shape, Q, lambda i, k: place(step, i, k, padded_K), lambda *at: codes[at])
    return builder.get()


def fp8_linear(spec: Fp8Linear, config: GemmConfig) -> PrimFunc:
    """The sums are [outputs, tokens], and the strips are of tokens. Each step lies within one group of the weight."""
    height, width = sizes("M N")
    M, N = narrow(height, width)
    rows, cols = config.rows // config.strips, config.cols
    with blocks.kernel("fp8_linear") as builder:
        X, XScale = Operand("X", (), E4M3), tensor("XScale", (1, *sizes("padded_M")), "float32")
        weight, K = Weight(spec), blocks.scalar("K", "int32")
        Y, finish = tensor("Y", (height, width), spec.dtype), epilogue(spec, height, width)
        with tiles(count(N, cols), count(M, config.rows)) as (n, m):
            left, steps = let("left", n * cols), Steps(config, K)
            tops = [let("top", m * config.rows + number * rows) for number in range(config.strips)]
            strips = [
                Strip(top, X.tiles((), rows, lambda i, top=top: top + i), blocks.zeros("sums", (cols, rows)))
                for top in tops
            ]

            def begin(step: Expr) -> Step:
                w = WeightTile(weight, (), Outputs(cols, [left]), config.depth, lambda lead: step)
                words = w.words

                def code(output: Expr, place: Expr) -> Expr:
                    row, column, _ = packing.locate(output, input_at(place // 4 * 4), spec.bits)
                    return words[row, column] >> place % 4 * 8

                codes = blocks.compute("codes", (cols, config.depth), code, "uint8", blocks.CONVERT)
                scale = blocks.compute("scale", (cols,), lambda output: w.factor(w.scales, 0, output))
                return Step(View(codes, stands_for=E4M3), [lambda output, token: scale[output]] * config.strips)

            accumulate(steps, begin, strips)

            def write(strip: Strip, token_scale: blocks.Formula) -> None:
                def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                    return T.And(strip.first + i < M, left + j < N), (strip.first + i, left + j)

                def result(i: Expr, j: Expr) -> Expr:
                    return finish(total(i, j) * token_scale(i), strip.first + i, left + j)

                total = steps.total(strip.sums, transposed=True)
                blocks.store_rounded("out", (rows, cols), Y, place, result)

            for strip, token_scale in [(strip, row_of(XScale, strip.first, rows)) for strip in strips]:
                write(strip, token_scale)
    return builder.get()
