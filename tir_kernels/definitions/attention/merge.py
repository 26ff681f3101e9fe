"""Attention over all keys, from its results over disjoint sets of them."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.rescale import LOG2_E, LOWEST, nonzero, store_lse, store_statistics
from tir_kernels.definitions.attention.sequences import Rows
from tir_kernels.definitions.attention.sinks import Sinks
from tir_kernels.definitions.attention.split import Share, even_share, looked_up
from tir_kernels.definitions.blocks import Index, add_up, compute, count, f32, let, narrow, sizes, tensor
from tir_kernels.specs import Merge, RowsConfig


def merge(spec: Merge, config: RowsConfig) -> PrimFunc:
    """The parts lie in slots (see `split`). A part's weight is its sum times exp(unit * its peak).

    The values of a part with no weight do not matter. A tile's rows run through a sequence's heads and queries.
    """
    slots, heads, queries, width, entries, rows_out = sizes("slots H L Dv entries rows_out")
    H, L, Dv = narrow(heads, queries, width)
    rows, cols, many = config.rows, config.cols, config.parts
    with blocks.kernel("merge") as builder:
        Parts = tensor("Parts", (slots, heads, queries, width), spec.part_dtype)
        PartStats, shares = tensor("PartStats", (slots, heads, queries, 2), "float32"), looked_up("Shares")
        B, unit = blocks.scalar("sequences", "int32"), blocks.scalar("unit")
        sinks, gain = Sinks(spec.sinks, heads, unit), unit * LOG2_E
        Out = tensor("Out", (entries, heads, rows_out, width), spec.dtype)
        Stats = tensor("Stats", (entries, heads, *sizes("stats_rows"), 2), "float32")
        Lse = tensor("Lse", Out.shape[:3], "float32", dense_rows=False)

        with blocks.tiles(B, count(H * L, rows), count(Dv, cols)) as (b, t, c):
            share = Share(*shares.row(b, even_share(b, narrow(slots)[0], B, L)))
            entry = let("entry", T.min(b, narrow(entries)[0] - 1))  # packed sequences all lie in entry 0
            head = compute("head", (rows,), lambda i: T.truncdiv(T.min(t * rows + i, H * L - 1), L), "int32")
            query = compute("query", (rows,), lambda i: t * rows + i - head[i] * L, "int32")
            band = Rows(rows, lambda i: (query[i] < share.queries, (entry, head[i], share.first_query + query[i])))
            place = band.columns(Out, c * cols)
            peak = compute("peak", (rows,), lambda i: sinks.peak(head[i]))
            total, acc = compute("total", (rows,), lambda i: sinks.weight(head[i])), blocks.zeros("acc", (rows, cols))
            with blocks.scan("parts", count(share.parts, many), peak, total, acc) as (n, successors):
                new_peak, new_total, new_acc = successors

                def of_part(source: tirx.Buffer, inside: Expr, i: Expr, p: Expr, column: Index) -> Expr:
                    at = share.first_slot + n * many + p, head[i], query[i], column
                    return blocks.read(source, T.And(inside, n * many + p < share.parts), at).astype("float32")

                def value(i: Expr, d: Expr, p: Expr) -> Expr:
                    return of_part(Parts, place(i, d)[0], i, p, c * cols + d)

                values = compute("values", (rows, cols, many), value)
                sums = compute("sums", (rows, many), lambda i, p: of_part(PartStats, band.place(i)[0], i, p, 1))
                found = compute("found", (rows, many), lambda i, p: of_part(PartStats, band.place(i)[0], i, p, 0))
                peaks = compute("peaks", (rows, many), lambda i, p: tirx.Select(sums[i, p] == 0.0, LOWEST, found[i, p]))
                blocks.fold(new_peak, many, lambda i: peak[i], T.max, lambda i, p: peaks[i, p])
                kept = compute("kept", (rows,), lambda i: total[i] * T.exp2((peak[i] - new_peak[i]) * gain))
                w = compute("w", (rows, many), lambda i, p: sums[i, p] * T.exp2((peaks[i, p] - new_peak[i]) * gain))
                add_up(new_total, many, lambda i, p: w[i, p], lambda i: kept[i])

                # The result is an average at every step, so it overflows only if a part does.
                inverse = compute("inverse", (rows,), lambda i: 1.0 / nonzero(new_total[i]))

                def weighted(i: Expr, d: Expr, p: Expr) -> Expr:
                    return tirx.Select(w[i, p] == 0.0, f32(0), w[i, p] * inverse[i] * values[i, d, p])

                add_up(new_acc, many, weighted, lambda i, d: acc[i, d] * (kept[i] * inverse[i]))

            def once(i: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(band.place(i)[0], c == 0), band.place(i)[1]

            blocks.store_rounded("out", acc.shape, Out, place, lambda i, d: acc[i, d])
            store_statistics(Stats, once, peak, total)
            store_lse(Lse, once, lambda i: sinks.natural(head[i], peak[i]), total)
    return builder.get()
