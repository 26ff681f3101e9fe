"""Split-KV decoding: which part of which sequence's keys each thread block takes.

A *slot* is the work of one thread block for each key head: one part of one sequence, and the place of its result until
`merge` joins them. Where sequences are alike, each has the same number of slots. Where their lengths are on the device,
`divide_keys` gives each a number in proportion to its live keys, so that one long sequence among short ones does not
leave the card idle. The grid's size depends on the shapes alone, so one captured graph serves any lengths.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.sequences import checked, integers, span
from tir_kernels.definitions.blocks import Index, add_up, compute, count, let, narrow, scalar, sizes, temporary
from tir_kernels.specs import DivideKeys, RowsConfig
from tir_kernels.specs.attention import SHORTEST_PART, TABLE_COLUMNS


class Slot(NamedTuple):
    """A row of the table Slots. A slot that is left over has no parts."""

    sequence: Expr
    part: Expr
    parts: Expr


class Share(NamedTuple):
    """A row of the table Shares: a sequence's slots, and which rows of the result are its own."""

    first_slot: Expr
    parts: Expr
    first_query: Expr
    queries: Expr


def looked_up(name: str) -> "Table":
    return Table(integers(name, (*sizes(f"{name}_rows"), TABLE_COLUMNS)))


class Table(NamedTuple):
    """A caller passes one with no rows if all sequences have the same number of slots."""

    values: tirx.Buffer

    def row(self, number: Expr, otherwise: Sequence[Expr]) -> list[Expr]:
        present = self.values.shape[0] > 0
        return [
            let("entry", blocks.read(self.values, present, (number, n), usual)) for n, usual in enumerate(otherwise)
        ]


def even_slot(slot: Expr, slots: Expr, sequences: Expr) -> Slot:
    parts = T.truncdiv(slots, sequences)
    return Slot(T.truncdiv(slot, parts), T.truncmod(slot, parts), parts)


def even_share(sequence: Expr, slots: Expr, sequences: Expr, queries: Expr) -> Share:
    parts = T.truncdiv(slots, sequences)
    return Share(sequence * parts, parts, T.int32(0), queries)


def divide_keys(spec: DivideKeys, config: RowsConfig) -> PrimFunc:
    """Writes both tables. Each sequence is sure of one slot, and the spare ones are shared out by live keys.

    A thread block for each sequence adds up the keys of those before it and of all. That is quadratic, but takes one
    short kernel with no atomics, and for thousands of sequences it is still nothing beside reading their caches.
    """
    shape, cols = (1, config.cols), config.cols
    with blocks.kernel("divide_keys") as builder:
        Slots, Shares = looked_up("Slots").values, looked_up("Shares").values
        slots, B = narrow(Slots.shape[0], Shares.shape[0])
        Keys, key_limit = integers("Keys", sizes("key_entries")), scalar("key_limit", "int32")  # lengths, or offsets
        longest_L, before = scalar("longest_L", "int32"), scalar("before", "int32")
        if spec.packed_queries:
            QOffsets, tokens = integers("QOffsets", sizes("query_entries")), scalar("tokens", "int32")

        def queries(b: Expr) -> tuple[Expr, Expr]:
            """A sequence with more than longest_L is left to the prefill kernel."""
            first, length = span(QOffsets, tokens, b) if spec.packed_queries else (T.int32(0), longest_L)
            return first, tirx.Select(length <= longest_L, length, 0)

        def live_keys(b: Expr) -> Expr:
            length = span(Keys, key_limit, b)[1] if spec.packed_keys else checked(Keys[b], key_limit)
            return tirx.Select(queries(b)[1] > 0, T.min(length, before + longest_L), 0).astype("int64")

        def wide_zero(*at: Expr) -> Expr:
            return T.int64(0)

        with blocks.tiles(B) as (b,):
            partial = [compute(name, shape, wide_zero, "int64") for name in ("earlier", "all")]
            with blocks.scan("sequences", count(B, cols), *partial) as (n, successors):
                keys = compute("keys", shape, lambda _, j: live_keys(T.min(n * cols + j, B - 1)), "int64")
                for old, new, end in zip(partial, successors, (b, B), strict=True):
                    counted = tirx.Select
                    blocks.assign(new, lambda i, j: old[i, j] + counted(n * cols + j < end, keys[i, j], T.int64(0)))  # noqa: B023
            earlier, total = (sum_of(sums, wide_zero) for sums in partial)

            def spare_slots(keys: Expr) -> Expr:
                return T.truncdiv(keys * (slots - B).astype("int64"), T.max(total[0], T.int64(1))).astype("int32")

            own, (first_query, own_queries) = let("own", live_keys(b)), queries(b)
            first = compute("first", (1,), lambda _: b + spare_slots(earlier[0]), "int32")
            end = compute(
                "end", (1,), lambda _: tirx.Select(b == B - 1, slots, b + 1 + spare_slots(earlier[0] + own)), "int32"
            )
            useful = count(own.astype("int32"), SHORTEST_PART)
            parts = compute(
                "parts",
                (1,),
                lambda _: tirx.Select(own_queries > 0, T.max(T.min(spare_slots(own), useful), 1), 0),
                "int32",
            )
            for column, value in enumerate(Share(first[0], parts[0], first_query, own_queries)):
                blocks.store("share", (1,), Shares, lambda _: (True, (b, column)), lambda _: value)  # noqa: B023
            with blocks.scan("slots", count(slots - B + 1, cols)) as (n, _):

                def write(column: int) -> None:
                    def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                        return first[0] + n * cols + j < end[0], (first[0] + n * cols + j, column)

                    def value(i: Expr, j: Expr) -> Expr:
                        return Slot(b, n * cols + j, tirx.Select(n * cols + j < parts[0], parts[0], 0))[column]

                    blocks.store("slot", shape, Slots, place, value)

                for column in range(len(Slot._fields)):
                    write(column)
    return builder.get()


def sum_of(partial: tirx.Buffer, zero: blocks.Formula) -> tirx.Buffer:
    """Each thread has added up some of the terms. Here all of them add up those sums."""
    ended = blocks.accumulated(partial)
    return add_up(temporary("sum", (1,), partial.dtype), partial.shape[1], lambda i, j: ended[i, j], zero)
