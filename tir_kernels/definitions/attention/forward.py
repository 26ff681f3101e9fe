"""softmax(scale * Q K^T) V, as a scan over blocks of keys that keeps each row's maximum and sum (online softmax)."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.dropout import Dropout
from tir_kernels.definitions.attention.rescale import Rescale, store_lse, store_statistics
from tir_kernels.definitions.attention.sequences import Batch, Rows
from tir_kernels.definitions.attention.sinks import Sinks
from tir_kernels.definitions.attention.softmax import HEADROOM, WAYS, Softmax, row_sums
from tir_kernels.definitions.attention.variant import Tile, Variant
from tir_kernels.definitions.attention.wide import chunked_product
from tir_kernels.definitions.blocks import (
    Formula,
    Index,
    View,
    compute,
    count,
    f32,
    let,
    narrow,
    product,
    scan,
    sizes,
    tensor,
    transposed,
)
from tir_kernels.specs import Attention, AttentionConfig


def attention(spec: Attention, config: AttentionConfig) -> PrimFunc:
    with blocks.kernel("attention") as builder:
        x = Arguments(spec, config)
        heads, rows = (x.batch.Hkv, x.batch.longest_L * x.batch.group) if config.split else x.dense_extents
        extents = *narrow(*x.parts), x.batch.B, heads, count(rows, config.rows)
        with blocks.tiles(*extents, uneven=None if config.split else x.variant.triangular) as (*part, b, h, t):
            work = Work(x, part, b, h, t)
            peak, sums = work.initial_state()
            shrunk = (scan_wide if config.chunk else scan_keys)(work, peak, sums)
            total = compute("total", shrunk.shape, lambda i: shrunk[i] * 2.0**x.headroom)
            store_statistics(x.Stats, work.row_place, peak, total)
            if not config.split:
                store_lse(x.Lse, work.row_place, lambda i: x.sinks.natural(work.head(i), peak[i]), total)
    return builder.get()


def scan_keys(work: "Work", peak: Buffer, sums: Buffer) -> Buffer:
    x, spec, config = work.x, work.x.spec, work.x.config
    q = work.queries.load("q", x.batch.Q, spec.head_dim)
    acc = blocks.zeros("acc", (config.rows, spec.value_dim))
    with scan("keys", work.steps, peak, sums, acc) as (n, (new_peak, new_sums, new_acc)):
        keys, tile = work.step(n)
        k, to_logits = keys.load("k", x.batch.K, spec.head_dim), x.variant.on(tile)
        logits, _ = to_logits(product("dots", q, k))
        v = keys.load("v", x.batch.V, spec.value_dim)
        softmax = Softmax(
            logits, x.variant.gain, peak, new_peak, sums, headroom=x.headroom, exact=spec.dtype == "float32"
        )
        rescale = Rescale("step", config.rows, lambda i: softmax.decay[i], None, last=False)
        rescaled = blocks.lazy_rescale("rescaled", acc, lambda value, i, d: rescale(i, None, value))
        p = x.operand(tile, softmax.weights(new_sums))
        product(new_acc, p, transposed(v), lambda i, d: rescaled[i, d], config.staged)

    total = row_sums("row_sums", sums)
    finish = Rescale("final", config.rows, None, lambda i: total[i], last=True)
    blocks.store_rounded("out", acc.shape, x.Out, work.place(x.Out), lambda i, d: x.kept(finish(i, acc[i, d], None)))
    return total


def scan_wide(work: "Work", peak: Buffer, sums: Buffer) -> Buffer:
    """The output is too wide to hold, so between blocks of keys it lies in a float32 buffer: the epilogue's source."""
    x, spec, config, chunk = work.x, work.x.spec, work.x.config, work.x.config.chunk
    running = x.Running
    assert running is not None
    steps = let("rounds", T.max(work.steps, 1))  # with no key, one step hides them all and writes the zeros
    q = (work.queries, x.batch.Q) if config.stream_q else work.queries.load("q", x.batch.Q, spec.head_dim)
    with scan("keys", steps, peak, sums) as (n, (new_peak, new_sums)):
        keys, tile = work.step(n)
        to_logits = x.variant.on(tile)
        dots = chunked_product("dots", q, (keys, x.batch.K), chunk, config.staged)
        softmax = Softmax(to_logits(dots)[0], x.variant.gain, peak, new_peak, sums, headroom=x.headroom, exact=True)
        p = x.operand(tile, softmax.weights(new_sums))
        so_far, last = row_sums("so_far", new_sums), n == steps - 1
        rescale = Rescale("step", config.rows, lambda i: softmax.decay[i], lambda i: so_far[i], last)
        with scan("values", count(narrow(x.Out.shape[-1])[0], chunk)) as (c, _):
            acc = product("acc", p, transposed(keys.load("v", x.batch.V, chunk, c * chunk)))
            place = work.place(x.Out, c * chunk)

            def result(i: Expr, d: Expr) -> Expr:
                return rescale(i, x.kept(acc[i, d]), running[tuple(place(i, d)[1])], first=n == 0)

            store_when(T.Not(last), "keep", acc.shape, running, place, result)
            store_when(last, "out", acc.shape, x.Out, place, result)
    return row_sums("row_sums", sums)


def store_when(
    when: Expr, name: str, shape: Sequence[int], target: Buffer, place: blocks.Place, value: Formula
) -> None:
    def narrowed(*at: Expr) -> tuple[Expr, Sequence[Index]]:
        return T.And(when, place(*at)[0]), place(*at)[1]

    blocks.store(name, shape, target, narrowed, lambda *at: value(*at).astype(target.dtype))


class Arguments:
    """With `config.split` the outputs have a leading axis of parts, in float32, for `merge` to join."""

    def __init__(self, spec: Attention, config: AttentionConfig) -> None:
        self.spec, self.config = spec, config
        batch = self.batch = Batch(spec)
        self.variant = Variant(spec, batch)
        self.dropout = Dropout() if spec.dropout else None
        self.sinks, self.headroom = Sinks(spec.sinks, batch.rows[1], self.variant.unit), HEADROOM[spec.dtype]
        self.parts, self.dense_extents = sizes("P") * config.split, (batch.H, batch.longest_L)
        shape = (*self.parts, *batch.rows, *sizes("out_width"))
        self.Out = tensor("Out", shape, "float32" if config.split else spec.dtype)
        self.Stats = tensor("Stats", (*shape[:-2], *sizes("stats_rows"), 2), "float32")
        self.Lse = None if config.split else tensor("Lse", batch.rows, "float32", dense_rows=False)
        self.Running = tensor("Running", shape, "float32") if config.chunk else None

    def operand(self, tile: Tile, weights: Buffer) -> View:
        """The weights that dropout leaves, in the values' dtype."""
        drop = self.dropout.on(tile) if self.dropout else None
        kept = tile.compute("kept", lambda i, j: drop(weights[i, j], i, j)) if drop else weights
        return tile.compute("p", lambda i, j: kept[i, j], self.spec.dtype)

    def kept(self, value: Expr) -> Expr:
        return value * self.dropout.gain if self.dropout else value


@dataclass
class Work:
    """One tile of queries, and the blocks of keys that fall to it."""

    x: Arguments
    part: Sequence[Expr]
    b: Expr
    h: Expr
    t: Expr

    def __post_init__(self) -> None:
        batch, config = self.x.batch, self.x.config
        entry = batch.entry(self.b)
        self.band, group, top = self.x.variant.band(entry), let("group", batch.group), let("top", self.t * config.rows)
        self.head: Formula
        self.position: Formula
        if config.split:  # the rows run through one key head's query heads, position by position
            self.head = lambda i: self.h * group + T.truncmod(top + i, group)
            self.position, self.key_head = lambda i: T.truncdiv(top + i, group), self.h
        else:
            self.head, self.position = lambda i: self.h, lambda i: top + i
            self.key_head = let("key_head", T.truncdiv(self.h, group))
        self.queries = Rows(
            config.rows, lambda i: (self.position(i) < entry.L, entry.query(self.head(i), self.position(i)))
        )
        begin, end = self.band.keys(self.position(0), T.min(self.position(config.rows - 1), entry.L - 1))
        first = let("first", batch.first_key(begin, config.cols))
        steps = let("steps", tirx.Select(self.position(0) < entry.L, count(T.max(end - first, 0), config.cols), 0))
        if config.split:
            share, (part,) = let("share", count(steps, *narrow(*self.x.parts))), self.part
            first, steps = (
                let("start", first + part * share * config.cols),
                let("mine", T.min(share, steps - part * share)),
            )
        self.first, self.steps = first, steps

    def initial_state(self) -> tuple[Buffer, Buffer]:
        """A sink is a logit that was seen before any key, by the first part alone."""
        x, rows = self.x, self.x.config.rows

        def weight(i: Expr, way: Expr) -> Expr:
            counts = T.And(way == 0, sum(self.part, T.int32(0)) == 0)
            return tirx.Select(counts, x.sinks.weight(self.head(i)) * 2.0**-x.headroom, f32(0))

        peak = compute("peak", (rows,), lambda i: x.sinks.peak(self.head(i)))
        return peak, compute("sums", (rows, WAYS), weight)

    def step(self, n: Expr) -> tuple[Rows, Tile]:
        cols = self.x.config.cols
        left = self.first + n * cols
        tile = Tile(self.band, self.queries, self.head, self.position, left, cols)
        return self.band.entry.keys(self.key_head, left, cols), tile

    def row_place(self, i: Expr) -> tuple[Expr, Sequence[Index]]:
        inside, at = self.queries.place(i)
        return inside, (*self.part, *at)

    def place(self, target: Buffer, first: Index = 0) -> blocks.Place:
        return self.queries.columns(target, first, self.part)
