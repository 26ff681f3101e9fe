"""Where a sequence's queries and keys are: in dense tensors, packed end to end, or in a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Index, Place, let, narrow, scalar, sizes, tensor
from tir_kernels.specs.attention import PAGE_ROWS, AttentionFeatures

# (head, first, i) -> where position first + i is: a row of a [batch, head, row] tensor
Address = Callable[[Expr, Index, Expr], tuple[Index, ...]]


@dataclass(frozen=True)
class Rows:
    """Some rows of a tensor: `place(i)` says whether row i exists and where it is."""

    count: int
    place: Place

    def columns(self, source: Buffer, first: Index = 0) -> Place:
        def place(i: Expr, d: Expr) -> tuple[Expr, Sequence[Index]]:
            inside, at = self.place(i)
            return T.And(inside, first + d < T.Cast("int32", source.shape[-1])), (*at, first + d)

        return place

    def load(self, name: str, source: Buffer, width: int, first: Index = 0) -> Buffer:
        return blocks.load(name, (self.count, width), source, self.columns(source, first))


@dataclass(frozen=True)
class Entry:
    """One sequence of the batch: L queries and S keys."""

    number: Expr
    L: Expr
    S: Expr
    query: Address
    key: Address

    def queries(self, head: Expr, top: Expr, count: int) -> Rows:
        return Rows(count, lambda i: (top + i < self.L, self.query(head, top, i)))

    def keys(self, head: Expr, left: Expr, count: int) -> Rows:
        return Rows(count, lambda j: (left + j < self.S, self.key(head, left, j)))


def clamp(value: Expr, low: Index, high: Expr) -> Expr:
    return T.max(T.min(value, high), low)


def checked(value: Expr, high: Expr) -> Expr:
    """A number from a tensor, brought between 0 and `high`.

    TVM simplifies as if integers never overflowed, and may move a later subtraction inside the clamp, where -2^31 less
    anything is a huge length. So the clamp has 64 bits, and only its result has 32.
    """
    return clamp(value.astype("int64"), 0, high.astype("int64")).astype("int32")


def span(offsets: Buffer, tokens: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The first token of packed sequence b, and how many it has."""
    start, end = checked(offsets[b], tokens), checked(offsets[b + 1], tokens)
    return start, T.max(end - start, 0)


def integers(name: str, shape: Sequence[Index]) -> Buffer:
    return tensor(name, shape, "int32", dense_rows=False)


class Batch:
    """Declares Q, K, V and what their layout needs. Whatever is read from a tensor is clamped before it is an index."""

    def __init__(self, spec: AttentionFeatures) -> None:
        self.spec = spec
        batches, holders, heads, key_heads, queries, keys, depth, value_depth = sizes("B holders H Hkv L S D Dv")
        self.Q = tensor("Q", (batches, heads, queries, depth), spec.dtype)
        self.K = tensor("K", (holders, key_heads, keys, depth), spec.dtype)  # of sequences or pages
        self.V = self.K if spec.shared_values else tensor("V", (*self.K.shape[:3], value_depth), spec.dtype)
        self.rows = batches, heads, queries  # the shape of a tensor with one value a query
        self.B, self.H, self.Hkv, self.L, self.S = narrow(batches, heads, key_heads, queries, keys)
        self.group = T.truncdiv(self.H, self.Hkv)
        self.longest_L, self.longest_S = self.L, self.S
        if spec.has_packed_queries:
            self.query_offsets, self.longest_L = integers("QOffsets", sizes("offsets")), scalar("longest_L", "int32")
            self.B = narrow(*self.query_offsets.shape)[0] - 1
        if spec.layout == "varlen":
            self.key_offsets, self.longest_S = (
                integers("KOffsets", self.query_offsets.shape),
                scalar("longest_S", "int32"),
            )
        elif spec.layout != "dense":
            self.lengths = integers("Lengths", sizes("sequences"))
        if spec.layout == "paged":
            self.table = integers("Table", (*self.lengths.shape, *sizes("table_width")))

    def first_key(self, begin: Expr, step: int) -> Expr:
        """Where a scan starts that takes `step` keys at a time and needs none before `begin`.

        A server frees what has left a cache's window, so it may hold NaN, which even a weight of 0 would spread.
        Elsewhere steps start at multiples of their size, as a mask's vectors and dropout's draws need.
        """
        unit = {"cache": 1, "paged": PAGE_ROWS}.get(self.spec.layout, step)
        return begin // unit * unit

    def entry(self, b: Expr) -> Entry:
        def dense(head: Expr, first: Index, i: Expr) -> tuple[Index, ...]:
            return b, head, first + i

        key: Address
        L, query = self.packed(self.query_offsets, self.L, b) if self.spec.has_packed_queries else (self.L, dense)
        match self.spec.layout:
            case "dense":
                S, key = self.S, dense
            case "varlen":
                S, key = self.packed(self.key_offsets, self.S, b)
            case "cache":
                S, key = let("length", checked(self.lengths[b], self.S)), dense
            case _:
                capacity = self.S * narrow(self.table.shape[1])[0]
                S, key = let("length", checked(self.lengths[b], capacity)), self.paged(b)
        return Entry(b, L, S, query, key)

    def packed(self, offsets: Buffer, tokens: Expr, b: Expr) -> tuple[Expr, Address]:
        start, length = (let(name, x) for name, x in zip(("start", "length"), span(offsets, tokens, b), strict=True))
        return length, lambda head, first, i: (0, head, start + first + i)

    def paged(self, b: Expr) -> Address:
        pages, width = narrow(self.K.shape[0], self.table.shape[1])
        page_size = self.S.astype("uint32")  # unsigned division is the shorter

        def address(head: Expr, first: Index, i: Expr) -> tuple[Index, ...]:
            """`first` is a multiple of PAGE_ROWS. So many rows share a page, and so one look-up, or one box of TMA."""
            run = (first + i // PAGE_ROWS * PAGE_ROWS).astype("uint32")
            slot, row = (each.astype("int32") for each in (T.truncdiv(run, page_size), T.truncmod(run, page_size)))
            page = clamp(self.table[b, T.min(slot, width - 1)], 0, pages - 1)
            return page, head, row + i % PAGE_ROWS

        return address
