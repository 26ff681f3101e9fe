"""Where a batch entry's queries and keys are: in dense tensors, packed end to end, or in a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Index, Place, let, narrow, scalar, sizes, tensor
from tir_kernels.specs.attention import PAGE_ROWS, AttentionFeatures

Address = Callable[[Expr, Expr], tuple[Index, ...]]  # (head, position) -> a row of a [batch, head, row] tensor


@dataclass(frozen=True)
class Rows:
    """Some rows of a tensor: `place(i)` says whether row i exists and where it is."""

    count: int
    place: Place

    def columns(self, source: Buffer, first: Index = 0, lead: Sequence[Expr] = ()) -> Place:
        def place(i: Expr, d: Expr) -> tuple[Expr, Sequence[Index]]:
            inside, at = self.place(i)
            return T.And(inside, first + d < T.Cast("int32", source.shape[-1])), (*lead, *at, first + d)

        return place

    def load(self, name: str, source: Buffer, width: int, first: Index = 0) -> Buffer:
        return blocks.load(name, (self.count, width), source, self.columns(source, first))


@dataclass(frozen=True)
class Entry:
    """One entry of the batch: L queries and S keys."""

    number: Expr
    L: Expr
    S: Expr
    query: Address
    key: Address

    def queries(self, head: Expr, top: Expr, count: int) -> Rows:
        return Rows(count, lambda i: (top + i < self.L, self.query(head, top + i)))

    def keys(self, head: Expr, left: Expr, count: int) -> Rows:
        return Rows(count, lambda j: (left + j < self.S, self.key(head, left + j)))


def clamp(value: Expr, low: Index, high: Expr) -> Expr:
    return T.max(T.min(value, high), low)


def checked(name: str, value: Expr, high: Expr) -> Expr:
    """A number from a tensor, brought between 0 and `high`.

    TVM simplifies as if integers never overflowed, and may move a later subtraction inside the clamp, where -2^31 less
    anything is a huge length. So the clamp has 64 bits, and only its result has 32.
    """
    return let(name, clamp(value.astype("int64"), 0, high.astype("int64")).astype("int32"))


class Batch:
    """Declares Q, K, V and what their layout needs. Whatever is read from a tensor is clamped before it is an index."""

    def __init__(self, spec: AttentionFeatures) -> None:
        self.layout = spec.layout
        batches, pages, heads, key_heads, queries, keys, depth, value_depth = sizes("B pages H Hkv L S D Dv")
        self.Q = tensor("Q", (batches, heads, queries, depth), spec.dtype)
        self.K = tensor("K", (pages if spec.layout == "paged" else batches, key_heads, keys, depth), spec.dtype)
        self.V = tensor("V", (*self.K.shape[:3], value_depth), spec.dtype)
        self.rows = batches, heads, queries  # the shape of a tensor with one value a query
        self.B, self.H, self.Hkv, self.L, self.S = narrow(batches, heads, key_heads, queries, keys)
        self.group = T.truncdiv(self.H, self.Hkv)
        self.longest_L, self.longest_S = self.L, self.S
        if spec.layout == "varlen":
            shape = sizes("offsets")
            self.offsets = [tensor(name, shape, "int32", dense_rows=False) for name in ("QOffsets", "KOffsets")]
            self.B = narrow(*shape)[0] - 1
            self.longest_L, self.longest_S = scalar("longest_L", "int32"), scalar("longest_S", "int32")
        elif spec.layout != "dense":
            self.lengths = tensor("Lengths", (batches,), "int32", dense_rows=False)
        if spec.layout == "paged":
            self.table = tensor("Table", (batches, *sizes("table_width")), "int32", dense_rows=False)

    def first_key(self, begin: Expr, step: int) -> Expr:
        """Where a scan starts that takes `step` keys at a time and needs none before `begin`.

        A server frees what has left a cache's window, so it may hold NaN, which even a weight of 0 would spread.
        Elsewhere steps start at multiples of their size, as a mask's vectors and dropout's draws need.
        """
        unit = {"cache": 1, "paged": PAGE_ROWS}.get(self.layout, step)
        return begin // unit * unit

    def entry(self, b: Expr) -> Entry:
        if self.layout == "varlen":
            (L, query), (S, key) = (self.packed(*side, b) for side in zip(self.offsets, (self.L, self.S), strict=True))
            return Entry(b, L, S, query, key)

        def dense(head: Expr, position: Expr) -> tuple[Index, ...]:
            return b, head, position

        if self.layout == "dense":
            return Entry(b, self.L, self.S, dense, dense)
        paged = self.layout == "paged"
        capacity = self.S * narrow(self.table.shape[1])[0] if paged else self.S
        length = checked("length", self.lengths[b], capacity)
        return Entry(b, self.L, length, dense, self.paged(b) if paged else dense)

    def packed(self, offsets: Buffer, tokens: Expr, b: Expr) -> tuple[Expr, Address]:
        start, end = checked("start", offsets[b], tokens), checked("end", offsets[b + 1], tokens)
        length = let("length", T.max(end - start, 0))
        return length, lambda head, position: (0, head, start + position)

    def paged(self, b: Expr) -> Address:
        pages, width = narrow(self.K.shape[0], self.table.shape[1])

        def address(head: Expr, position: Expr) -> tuple[Index, ...]:
            run = position // PAGE_ROWS * PAGE_ROWS  # its rows share a page, and so one look-up
            slot = T.truncdiv(run, self.S)
            page = clamp(self.table[b, T.min(slot, width - 1)], 0, pages - 1)
            return page, head, tirx.truncmod(run, self.S) + position % PAGE_ROWS

        return address
