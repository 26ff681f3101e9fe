"""softmax(scale * Q K^T) V, as a scan over blocks of keys that keeps each row's maximum and sum (online softmax)."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.dropout import Dropout
from tir_kernels.definitions.attention.rescale import Rescale, store_lse, store_statistics
from tir_kernels.definitions.attention.sequences import Batch, Entry, Rows
from tir_kernels.definitions.attention.sinks import Sinks
from tir_kernels.definitions.attention.softmax import HEADROOM, SLACK, Softmax, row_sums
from tir_kernels.definitions.attention.sparsity import BlockLists
from tir_kernels.definitions.attention.split import even_slot, looked_up
from tir_kernels.definitions.attention.tile import Tile
from tir_kernels.definitions.attention.variant import Variant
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
from tir_kernels.specs.attention import WAYS, loaded_width


def attention(spec: Attention, config: AttentionConfig) -> PrimFunc:
    with blocks.kernel("attention") as builder:
        x = Arguments(spec, config)
        batch = x.batch
        if config.split:
            teams = T.truncdiv(batch.H, x.sharing) if x.lists else batch.Hkv
            grid = blocks.tiles(*narrow(x.Out.shape[0]), teams, count(batch.longest_L * x.sharing, config.rows))
        else:
            tiles = x.lists.tiles if x.lists else count(batch.longest_L, config.rows)
            grid = blocks.tiles(batch.B, batch.H, tiles, uneven=x.variant.triangular)
        with grid as at:
            work = (DecodeWork if config.split else PrefillWork)(x, *at)
            peak, sums = work.initial_state()
            shrunk = (scan_wide if config.chunk else scan_keys)(work, peak, sums)
            total = compute("total", shrunk.shape, lambda i: shrunk[i] * 2.0**x.headroom)
            store_statistics(x.Stats, work.results.place, peak, total)
            if x.Lse is not None:
                store_lse(x.Lse, work.results.place, lambda i: x.sinks.natural(work.head(i), peak[i]), total)
    return builder.get()


def scan_keys(work: "Work", peak: Buffer, sums: Buffer) -> Buffer:
    x, spec, config = work.x, work.x.spec, work.x.config
    head_width, value_width = (loaded_width(dim, config.padded) for dim in (spec.head_dim, spec.value_dim))
    q = work.queries.load("q", x.batch.Q, head_width)
    acc = blocks.zeros("acc", (config.rows, spec.value_dim))
    with scan("keys", work.steps, peak, sums, acc) as (n, (new_peak, new_sums, new_acc)):
        keys, tile = work.step(n)
        k, to_logits = keys.load("k", x.batch.K, head_width), x.variant.on(tile)
        logits = to_logits(product("dots", View(q, width=spec.head_dim), View(k, width=spec.head_dim))).values
        v = k if config.shares_tile(spec) else keys.load("v", x.batch.V, value_width)
        softmax = x.softmax(logits, peak, new_peak, sums, exact=spec.dtype == "float32")
        rescale = Rescale("step", config.rows, lambda i: softmax.decay[i], None, last=False)
        rescaled = blocks.lazy_rescale("rescaled", acc, lambda value, i, d: rescale(i, None, value))
        p = work.operand(tile, softmax.weights(new_sums))
        product(new_acc, p, transposed(v, spec.value_dim), lambda i, d: rescaled[i, d], config.staged)

    total = row_sums("row_sums", sums)
    finish = Rescale("final", config.rows, None, lambda i: total[i], last=True)
    blocks.store_rounded(
        "out", acc.shape, x.Out, work.results.columns(x.Out), lambda i, d: x.kept(finish(i, acc[i, d], None))
    )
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
        softmax = x.softmax(to_logits(dots).values, peak, new_peak, sums, exact=True)
        p = work.operand(tile, softmax.weights(new_sums))
        so_far, last = row_sums("so_far", new_sums), n == steps - 1
        rescale = Rescale("step", config.rows, lambda i: softmax.decay[i], lambda i: so_far[i], last)
        with scan("values", count(narrow(x.Out.shape[-1])[0], chunk)) as (c, _):
            acc = product("acc", p, transposed(keys.load("v", x.batch.V, chunk, c * chunk)))
            place = work.results.columns(x.Out, c * chunk)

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
    """With `config.split` the results are float32 parts, one in each slot, and `merge` adds the sinks."""

    def __init__(self, spec: Attention, config: AttentionConfig) -> None:
        self.spec, self.config, self.headroom = spec, config, HEADROOM[spec.dtype]
        batch = self.batch = Batch(spec)
        self.variant = Variant(spec, batch)
        self.dropout = Dropout() if spec.dropout else None
        self.sinks = Sinks(spec.sinks and not config.split, batch.rows[1], self.variant.unit)
        entries, queries, width, stats_rows = sizes("entries out_rows out_width stats_rows")
        self.Out = tensor("Out", (entries, batch.rows[1], queries, width), "float32" if config.split else spec.dtype)
        self.Stats = tensor("Stats", (entries, batch.rows[1], stats_rows, 2), "float32")
        self.Lse = None if config.split else tensor("Lse", self.Out.shape[:3], "float32", dense_rows=False)
        self.Running = tensor("Running", self.Out.shape, "float32") if config.chunk else None
        self.slots = looked_up("Slots") if config.split and spec.layout != "dense" else None
        # Of a batch that mixes prefill and decoding: sequences with fewer queries are left to the decoding kernel.
        self.fewest_L = blocks.scalar("fewest_L", "int32") if spec.packed_queries and not config.split else 0
        self.lists = BlockLists(config.rows, config.cols, is_sorted=not config.split) if spec.is_sparse else None
        # In decoding: the query heads that share a tile. Those with a block mask each cannot.
        self.sharing = tirx.Select(self.lists.is_by_head, 1, batch.group) if self.lists else batch.group

    def softmax(self, logits: View, peak: Buffer, new_peak: Buffer, sums: Buffer, *, exact: bool) -> Softmax:
        gain, slack = self.variant.gain, 0.0 if self.spec.true_peaks else SLACK
        return Softmax(logits, gain, peak, new_peak, sums, headroom=self.headroom, exact=exact, slack=slack)

    def kept(self, value: Expr) -> Expr:
        return value * self.dropout.gain if self.dropout else value


class Work:
    """One tile of queries, and the blocks of keys that fall to it."""

    head: Formula  # of row i
    position: Formula  # of row i, in its sequence
    key_head: Expr
    results: Rows

    def __init__(self, x: Arguments, entry: Entry) -> None:
        config, position = x.config, self.position
        self.x, self.band = x, x.variant.band(entry)
        self.queries = Rows(config.rows, lambda i: (position(i) < entry.L, entry.query(self.head(i), 0, position(i))))
        self.line = x.lists.line(entry.number, self.head(0), position(0)) if x.lists else None
        if self.line:  # then `first` is where this thread block starts in the line, counted in keys
            self.first, self.steps = T.int32(0), self.line.steps
        else:
            begin, end = self.band.keys(position(0), T.min(position(config.rows - 1), entry.L - 1))
            self.first = let("first", x.batch.first_key(begin, config.cols))
            steps = count(T.max(end - self.first, 0), config.cols)
            self.steps = let("steps", tirx.Select(position(0) < entry.L, steps, 0))
        self.stream = x.dropout.stream(self.head(0), entry.number) if x.dropout else ()

    def initial_state(self) -> tuple[Buffer, Buffer]:
        """Each row's largest logit and its sums of weights, before any key."""
        x, rows = self.x, self.x.config.rows

        def weight(i: Expr, way: Expr) -> Expr:
            return tirx.Select(way == 0, x.sinks.weight(self.head(i)) * 2.0**-x.headroom, f32(0))

        peak = compute("peak", (rows,), lambda i: x.sinks.peak(self.head(i)))
        return peak, compute("sums", (rows, WAYS), weight)

    def step(self, n: Expr) -> tuple[Rows, Tile]:
        cols = self.x.config.cols
        left, is_full = self.line.step(T.truncdiv(self.first, cols) + n) if self.line else (self.first + n * cols, None)
        tile = Tile(self.band, self.queries, self.head, self.position, left, cols, is_full=is_full)
        tile = replace(tile, has_one_head=not self.x.config.split)
        return self.band.entry.keys(self.key_head, left, cols), tile

    def operand(self, tile: Tile, weights: Buffer) -> View:
        """The weights that dropout leaves, in the values' dtype."""
        drop = self.x.dropout.on(tile, self.stream) if self.x.dropout else None
        kept = tile.compute("kept", lambda i, j: drop(weights[i, j], i, j)) if drop else weights
        return tile.compute("p", lambda i, j: kept[i, j], self.x.spec.dtype)


class PrefillWork(Work):
    """Consecutive queries of one head, with all their keys."""

    def __init__(self, x: Arguments, b: Expr, h: Expr, t: Expr) -> None:
        entry = x.batch.entry(b)
        top = x.lists.start(b, h, x.lists.tiles - 1 - t) if x.lists else let("top", t * x.config.rows)
        if x.spec.packed_queries:
            entry = replace(entry, L=let("own_L", tirx.Select(x.fewest_L <= entry.L, entry.L, 0)))
        if x.spec.has_packed_queries or x.lists:  # the grid is sized for the longest sequence, or for whole blocks
            blocks.skip_unless(top < entry.L)
        self.head, self.position = lambda i: h, lambda i: top + i
        self.key_head = let("key_head", T.truncdiv(h, x.batch.group))
        super().__init__(x, entry)
        self.results = self.queries


class DecodeWork(Work):
    """The query heads of one key head, position by position, with one slot's part of their keys."""

    def __init__(self, x: Arguments, slot: Expr, team: Expr, t: Expr) -> None:
        even = even_slot(slot, narrow(x.Out.shape[0])[0], x.batch.B)
        b, part, parts = x.slots.row(slot, even) if x.slots else (let("entry", value) for value in even)
        if x.slots:
            blocks.skip_unless(parts > 0)
        entry, group, top = x.batch.entry(b), let("group", x.sharing), let("top", t * x.config.rows)
        self.head = lambda i: team * group + T.truncmod(top + i, group)
        self.position = lambda i: T.truncdiv(top + i, group)
        self.key_head = let("key_head", T.truncdiv(team * group, x.batch.group)) if x.lists else team
        super().__init__(x, entry)
        share = let("share", count(self.steps, T.max(parts, 1)))
        self.first = let("start", self.first + part * share * x.config.cols)
        self.steps = let("mine", T.min(share, self.steps - part * share))
        # A packed sequence that is longer than it was promised to be has no room for the rest.
        rows = let("rows", T.min(entry.L, narrow(x.Out.shape[2])[0]))
        self.results = Rows(x.config.rows, lambda i: (self.position(i) < rows, (slot, self.head(i), self.position(i))))
