"""Attention over all keys, from its results over disjoint sets of them."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.rescale import LOG2_E, LOWEST, nonzero, store_lse, store_statistics
from tir_kernels.definitions.attention.sequences import Rows
from tir_kernels.definitions.blocks import Index, add_up, compute, count, f32, narrow, sizes, tensor
from tir_kernels.specs import Merge, RowsConfig


def merge(spec: Merge, config: RowsConfig) -> PrimFunc:
    """A part's weight is its sum times exp(unit * its peak). The values of a part with no weight do not matter."""
    parts, *shape = sizes("P B H L Dv")
    P, B, H, L, Dv = narrow(parts, *shape)
    rows, cols, many = config.rows, config.cols, config.parts
    with blocks.kernel("merge") as builder:
        Parts = tensor("Parts", (parts, *shape), spec.part_dtype)
        PartStats, unit = tensor("PartStats", (parts, *shape[:3], 2), "float32"), blocks.scalar("unit")
        Out, Stats = tensor("Out", shape, spec.dtype), tensor("Stats", (*shape[:2], *sizes("rows"), 2), "float32")
        Lse, gain = tensor("Lse", shape[:3], "float32", dense_rows=False), unit * LOG2_E

        with blocks.tiles(B, H, count(L, rows), count(Dv, cols)) as (b, h, t, c):
            band = Rows(rows, lambda i: (t * rows + i < L, (b, h, t * rows + i)))
            place = band.columns(Out, c * cols)
            peak, total = compute("peak", (rows,), lambda i: LOWEST), blocks.zeros("total", (rows,))
            acc = blocks.zeros("acc", (rows, cols))
            with blocks.scan("parts", count(P, many), peak, total, acc) as (n, (new_peak, new_total, new_acc)):

                def of_part(source: tirx.Buffer, p: Expr, inside: Expr, at: Sequence[Index]) -> Expr:
                    return blocks.read(source, T.And(inside, n * many + p < P), (n * many + p, *at)).astype("float32")

                def statistic(i: Expr, p: Expr, column: int) -> Expr:
                    return of_part(PartStats, p, band.place(i)[0], (*band.place(i)[1], column))

                values = compute("values", (rows, cols, many), lambda i, d, p: of_part(Parts, p, *place(i, d)))
                sums = compute("sums", (rows, many), lambda i, p: statistic(i, p, 1))
                found = compute("found", (rows, many), lambda i, p: statistic(i, p, 0))
                peaks = compute("peaks", (rows, many), lambda i, p: tirx.Select(sums[i, p] == 0.0, LOWEST, found[i, p]))
                blocks.fold(new_peak, many, lambda i: peak[i], T.max, lambda i, p: peaks[i, p])
                decay = compute("decay", (rows,), lambda i: T.exp2((peak[i] - new_peak[i]) * gain))
                w = compute("w", (rows, many), lambda i, p: sums[i, p] * T.exp2((peaks[i, p] - new_peak[i]) * gain))
                add_up(new_total, many, lambda i, p: w[i, p], lambda i: total[i] * decay[i])

                # The result is an average at every step, so it overflows only if a part does.
                share = compute("share", (rows,), lambda i: 1.0 / nonzero(new_total[i]))

                def weighted(i: Expr, d: Expr, p: Expr) -> Expr:
                    return tirx.Select(w[i, p] == 0.0, f32(0), w[i, p] * share[i] * values[i, d, p])

                add_up(new_acc, many, weighted, lambda i, d: acc[i, d] * (total[i] * decay[i] * share[i]))

            def once(i: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(band.place(i)[0], c == 0), band.place(i)[1]

            blocks.store_rounded("out", acc.shape, Out, place, lambda i, d: acc[i, d])
            store_statistics(Stats, once, peak, total)
            store_lse(Lse, once, lambda i: peak[i] * unit, total)
    return builder.get()
