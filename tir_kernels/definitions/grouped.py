"""Grouped products: each group of rows has its own weight. The main loops are the GEMM's and the quantized one's."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.definitions import blocks, quantized
from tir_kernels.definitions.attention.sequences import integers
from tir_kernels.definitions.blocks import Index, count, f32, let, narrow, scalar, sizes, tensor, tiles
from tir_kernels.definitions.gates import gate_of
from tir_kernels.definitions.gemm import Operand, Steps, accumulate
from tir_kernels.definitions.groups import Columns, Groups, Slot, bounds, token_of
from tir_kernels.specs import GemmConfig
from tir_kernels.specs.experts import HALVES_PAIRED, Grouped, GroupedGemm, GroupedOuter, GroupedQuantized


def results(spec: Grouped, experts: Expr, height: Expr, width: Expr, columns: Columns) -> Callable[..., None]:
    """Declares C and the bias. Gives the function that ends a tile: it adds the bias, applies the gate, and stores."""
    C = tensor("C", (height, width), spec.dtype)
    Bias = tensor("Bias", (experts, *sizes("outputs")), spec.dtype, dense_rows=False) if spec.bias else None
    gate = gate_of(spec) if spec.pairing else None

    def finish(slot: Slot, left: Expr, rows: int, totals: Sequence[blocks.Formula]) -> None:
        def value(i: Expr, j: Expr) -> Expr:
            terms = [total(i, j) for total in totals]
            if Bias is not None:  # results past the last column are dropped, so any element will do for them
                last = narrow(Bias.shape[1])[0] - 1
                outputs = (T.min(columns.output(left, source(j)), last) for source in columns.sources)
                terms = [x + Bias[slot.expert, n].astype("float32") for x, n in zip(terms, outputs, strict=True)]
            result = gate.value(*terms) if gate else terms[0]
            # The sums of a slot with no weight are 0, and only a bias or a formula makes something else of those.
            return tirx.Select(slot.has_weight, result, f32(0)) if spec.bias or spec.formula else result

        def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
            return T.And(slot.top + i < slot.end, left + j < columns.N), (slot.top + i, left + j)

        blocks.store_rounded("out", (rows, columns.results), C, place, value)

    return finish


def grouped_gemm(spec: GroupedGemm, config: GemmConfig) -> PrimFunc:
    """C[row] = gate(A[row] B[e]^T + Bias[e]), where e is the row's group."""
    experts, height, width = sizes("E M N")
    rows, cols = config.rows, config.cols
    columns = Columns(spec.pairing, cols, cols // config.warp_cols // 2, *narrow(width))
    with blocks.kernel("grouped_gemm") as builder:
        A, B = Operand("A", (), spec.dtype), Operand("B", (experts,), spec.dtype, spec.b_transposed)
        K, groups = scalar("K", "int32"), Groups(spec, config, experts, height)
        finish = results(spec, experts, height, width, columns)
        with tiles(groups.slots, count(columns.N, columns.results)) as (m, n):
            slot, left = groups.slot(m), let("left", n * columns.results)
            steps = Steps(config, tirx.Select(slot.has_weight, K, 0))
            a = A.tiles(
                (), rows, lambda i: slot.top + i, groups.input_rows(slot, config.specialized), spec.looks_rows_up
            )
            b = B.tiles((slot.expert,), cols, partial(columns.output, left))
            finish(slot, left, rows, steps.totals(accumulate(steps, a, b), columns.sources))
    return builder.get()


def grouped_quantized(spec: GroupedQuantized, config: GemmConfig) -> PrimFunc:
    """As `grouped_gemm`, by quantized weights."""
    experts, height, width = sizes("E M N")
    rows, cols = config.rows, config.cols
    run = cols // 2 if spec.exchanges_sums(config) else cols // config.warp_cols // 2
    columns = Columns(spec.pairing, cols, run, *narrow(width))
    with blocks.kernel("grouped_quantized") as builder:
        A, weight = tensor("A", sizes("A_rows K"), spec.dtype), quantized.Weight(spec, (experts,))
        groups, finish = Groups(spec, config, experts, height), results(spec, experts, height, width, columns)
        tokens, K = narrow(*A.shape)
        with tiles(groups.slots, count(columns.N, columns.results)) as (m, n):
            slot, left = groups.slot(m), let("left", n * columns.results)
            steps, input_row = (
                Steps(config, tirx.Select(slot.has_weight, K, 0)),
                groups.input_rows(slot, config.specialized),
            )
            firsts = [left, columns.N + left] if spec.pairing == HALVES_PAIRED else [columns.output(left, 0)]
            outputs = quantized.Outputs(cols, firsts, (slot.expert,), run)
            sums = quantized.accumulate(
                steps, A, lambda i: input_row(slot.top + i, tokens), weight, outputs, spec.looks_rows_up
            )
            finish(slot, left, rows, steps.totals(sums, columns.sources, transposed=True))
    return builder.get()


def grouped_outer(spec: GroupedOuter, config: GemmConfig) -> PrimFunc:
    """C[e] = A[rows]^T B[rows], over the rows of group e. So K is the group's size, and an empty group gives 0."""
    experts, height, width = sizes("E M N")
    E, M, N = narrow(experts, height, width)
    rows, cols = config.rows, config.cols
    with blocks.kernel("grouped_outer") as builder:
        A, B = (Operand(name, (), spec.dtype, transposed=True) for name in "AB")
        Offsets, C = integers("Offsets", (experts,)), tensor("C", (experts, height, width), spec.dtype)
        length = (B if spec.gathered == "A" else A).source.shape[0]
        Tokens = integers("Tokens", (length,)) if spec.gathered else None
        with tiles(E, count(M, rows), count(N, cols)) as (e, m, n):
            top, left = let("top", m * rows), let("left", n * cols)
            start, end = bounds(Offsets, e, *narrow(length))

            def stored_row(name: str, k: Expr, height: Expr) -> tuple[Expr, Expr]:
                return start + k < end, token_of(Tokens, start + k, height) if name == spec.gathered else start + k

            steps = Steps(config, T.max(end - start, 0))
            a = A.tiles((), rows, lambda i: top + i, partial(stored_row, "A"), spec.gathered == "A")
            b = B.tiles((), cols, lambda j: left + j, partial(stored_row, "B"), spec.gathered == "B")
            total = steps.total(accumulate(steps, a, b))

            def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, left + j < N), (e, top + i, left + j)

            blocks.store_rounded("out", (rows, cols), C, place, total)
    return builder.get()
