"""The two small kernels before and after the backward pass."""

from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.rescale import LOG2_E, nonzero
from tir_kernels.definitions.attention.sequences import Rows
from tir_kernels.definitions.blocks import Formula, Index, count, f32, narrow, sizes, tensor
from tir_kernels.specs import QueryGradient, RowsConfig, RowStatistics
from tir_kernels.specs.attention import DELTA, PEAK, ROW_FACTS, SUM, SUM_TILE


def row_statistics(spec: RowStatistics, config: RowsConfig) -> PrimFunc:
    """For each query: its peak, its sum, and delta = dOut . Out - dLse. dLse may have no rows: it is then 0.

    The sum is given as its log2, which joins the exponent for nothing, or for float32 as its inverse, which is exacter.

    It also sets dq's sums to 0, which takes less time beside its reads than in a launch of its own. Where dq is not
    summed they have no columns.
    """
    shape, (lse_rows,) = sizes("B H L Dv"), sizes("lse_rows")
    B, H, L, Dv = narrow(*shape)
    rows, cols = config.rows, config.cols
    form: Formula = (lambda total: 1.0 / total) if spec.dtype == "float32" else (lambda total: T.log(total) * LOG2_E)
    with blocks.kernel("row_statistics") as builder:
        Out, dOut = tensor("Out", shape, spec.dtype), tensor("dOut", shape, spec.dtype)
        dLse = tensor("dLse", (*shape[:2], lse_rows), "float32", dense_rows=False)
        Stats, Facts = tensor("Stats", (*shape[:3], 2), "float32"), tensor("Facts", (*shape[:3], ROW_FACTS), "float32")
        QSums = summed_gradient("QSums", shape)
        widest = T.max(Dv, narrow(QSums.shape[-1])[0] // SUM_TILE)
        with blocks.tiles(B, H, count(L, rows)) as (b, h, t):
            band = Rows(rows, lambda i: (t * rows + i < L, (b, h, t * rows + i)))
            sums = blocks.zeros("sums", (rows, cols))
            with blocks.scan("chunks", count(widest, cols), sums) as (c, (new_sums,)):
                o, do = band.load("o", Out, cols, c * cols), band.load("do", dOut, cols, c * cols)
                blocks.store("cleared", (rows, cols), QSums, summed_place(band, c * cols, QSums), blocks.zero)
                blocks.assign(new_sums, lambda *at: sums[at] + o[at].astype("float32") * do[at].astype("float32"))
            # The backward pass subtracts this from a product that may be nearly equal, so its rounding shows.
            dot = blocks.add_up(blocks.temporary("dot", (rows,)), cols, lambda i, d: sums[i, d], in_pieces=True)

            def at(i: Expr, column: int) -> tuple[Index, ...]:
                return *band.place(i)[1], column

            facts: dict[int, Formula] = dict.fromkeys(range(ROW_FACTS), lambda i: f32(0))
            facts[PEAK] = lambda i: Stats[at(i, 0)]
            facts[SUM] = lambda i: form(nonzero(Stats[at(i, 1)]))
            facts[DELTA] = lambda i: dot[i] - blocks.read(dLse, t * rows + i < narrow(lse_rows)[0], band.place(i)[1])
            for n, formula in facts.items():
                blocks.store(f"fact{n}", (rows,), Facts, lambda i, n=n: (band.place(i)[0], at(i, n)), formula)
    return builder.get()


def summed_place(rows: Rows, first: Index, bound: Buffer | None = None) -> blocks.Place:
    """Where dq is summed: in tiles of 8 by 8, ordered so that what one warp adds at a time is 128 contiguous bytes.

    The columns from `first` on are all there, unless `bound`, the sums' tensor, is given to test them against.
    """

    def place(i: Expr, d: Expr) -> tuple[Expr, Sequence[Index]]:
        inside, (b, h, row) = rows.place(i)
        within = d % 2 * 32 + row % SUM_TILE * 4 + d % SUM_TILE // 2
        column = first * SUM_TILE + d // SUM_TILE * SUM_TILE**2
        inside = inside if bound is None else T.And(inside, column < narrow(bound.shape[-1])[0])
        return inside, (b, h, row // SUM_TILE, column + within)

    return place


def summed_gradient(name: str, shape: Sequence[Expr]) -> Buffer:
    """Declares a gradient's float32 sums: [B, H, ceil(L / 8), 8 * the head dimension's bucket]."""
    return tensor(name, (*shape[:2], *sizes(f"{name}_rows {name}_cols")), "float32")


def query_gradient(spec: QueryGradient, config: RowsConfig) -> PrimFunc:
    """dQ = scale * its sums, in plain order."""
    shape = sizes("B H L D")
    B, H, L, D = narrow(*shape)
    rows, cols = config.rows, config.cols
    with blocks.kernel("query_gradient") as builder:
        Sums, scale, dQ = summed_gradient("Sums", shape), blocks.scalar("scale"), tensor("dQ", shape, spec.dtype)
        with blocks.tiles(B, H, count(L, rows), count(D, cols)) as (b, h, t, c):
            band = Rows(rows, lambda i: (t * rows + i < L, (b, h, t * rows + i)))
            place, summed = band.columns(dQ, c * cols), summed_place(band, c * cols)
            sums = blocks.compute(
                "sums", (rows, cols), lambda i, d: blocks.read(Sums, place(i, d)[0], summed(i, d)[1]) * scale
            )
            blocks.store_rounded("out", sums.shape, dQ, place, lambda i, d: sums[i, d])
    return builder.get()
