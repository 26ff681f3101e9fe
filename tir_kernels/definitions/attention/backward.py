"""Attention's gradients. Each kernel finds the weights again, tile by tile, so memory stays linear in the lengths.

dV = P^T dOut        dP = dOut V^T        dS = P * (dP - delta)        dQ = scale dS K        dK = scale dS^T Q
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.dropout import Dropout
from tir_kernels.definitions.attention.learning import Learnt
from tir_kernels.definitions.attention.sequences import Batch, Entry, Rows
from tir_kernels.definitions.attention.sparsity import BlockLists, Line
from tir_kernels.definitions.attention.statistics import summed_gradient, summed_place
from tir_kernels.definitions.attention.tile import Band, Tile
from tir_kernels.definitions.attention.variant import Variant
from tir_kernels.definitions.attention.wide import chunked_product
from tir_kernels.definitions.blocks import Index, View, count, let, narrow, product, scan, sizes, tensor, transposed
from tir_kernels.specs import AttentionBackward, BackwardConfig
from tir_kernels.specs.attention import DELTA, PEAK, ROW_FACTS, SUM, loaded_width


def attention_backward(spec: AttentionBackward, config: BackwardConfig) -> PrimFunc:
    with blocks.kernel("attention_backward") as builder:
        {"q": by_queries, "mask": by_scores}.get(spec.gradients, by_keys)(Arguments(spec, config))
    return builder.get()


def by_keys(x: "Arguments") -> None:
    """Holds a block of keys and scans the queries that see it: dK, dV, and each step's share of dQ.

    It scans every query head of its key head, or with `config.split` just one. Blocks that run together then read the
    same few heads of Q, dOut and dQ's sums, which stay in L2, and there are enough blocks even for one key head.
    """
    batch, config, wanted = x.batch, x.config, x.spec.gradients
    outputs = {name: x.sums(name) if config.split else x.gradient(name) for name in "kv" if name in wanted}
    QSums = x.sums("q") if "q" in wanted else None
    heads = batch.H if config.split else batch.Hkv
    extents = *x.chunks(*outputs.values()), batch.B, heads, x.held_tiles(batch.longest_S)
    with blocks.tiles(*extents, uneven=x.variant.triangular) as (*chunk, b, own, t):
        entry = batch.entry(b)
        left = (
            x.lists.start(b, own if config.split else own * batch.group, t) if x.lists else let("left", t * config.rows)
        )
        group = let("group", batch.group)
        if x.spec.has_packed_queries or x.lists:  # the grid is sized for the longest sequence, or for whole blocks
            blocks.skip_unless(left < entry.S)
        key_head = let("key_head", T.truncdiv(own, group) if config.split else own)
        first_head, heads = (own, T.int32(1)) if config.split else (own * group, group)
        band = x.variant.band(entry)
        in_band = None if x.lists else Run(*band.queries(left, left + config.rows - 1), config.cols, left < entry.S)
        keys = Side(x, "kv", entry.keys(key_head, left, config.rows), chunk)
        sums = {name: blocks.zeros(f"d{name}", (config.rows, x.width(name))) for name in outputs}
        with scan("heads", let("heads", heads)) as (h, _):
            stream = x.stream(first_head + h, entry)
            line = in_band or x.line(b, first_head + h, left)
            with scan("queries", line.steps, *sums.values()) as (n, successors):
                top, is_full = line.step(n)
                tile = replace(x.tile(band, first_head + h, top, left, by_key=True), is_full=is_full)
                queries, new = Side(x, "qo", tile.queries, chunk), dict(zip(sums, successors, strict=True))
                p, ds = weights_and_gradients(x, tile, queries, keys, x.load_facts(tile.queries), stream)
                for name, a, operand in (("v", p, "o"), ("k", ds, "q")):
                    if name in wanted:
                        accumulate(x, new[name], sums[name], a.buffer, queries.columns(operand))
                if QSums is not None:
                    # Two warpgroups share dQ's columns, and a padded tile's whole lines divide evenly between them.
                    k = keys.columns("k")
                    queries.add(QSums, product("dq", transposed(ds.buffer), transposed(k)))
        for name, target in outputs.items():
            if config.split:
                keys.add(target, sums[name])
            else:
                keys.store(target, sums[name], x.dropout_gain if name == "v" else x.variant.scale)


def by_queries(x: "Arguments") -> None:
    """Holds a block of queries and scans the keys: dQ with no atomics."""
    batch, config = x.batch, x.config
    dQ = x.gradient("q")
    extents = *x.chunks(dQ), batch.B, batch.H, x.held_tiles(batch.longest_L)
    with blocks.tiles(*extents, uneven=x.variant.triangular) as (*chunk, b, h, t):
        entry = batch.entry(b)
        top = x.lists.start(b, h, x.lists.tiles - 1 - t) if x.lists else let("top", t * config.rows)
        g = let("key_head", T.truncdiv(h, batch.group))
        if x.spec.has_packed_queries or x.lists:
            blocks.skip_unless(top < entry.L)
        band, stream = x.variant.band(entry), x.stream(h, entry)
        line = x.line(b, h, top) if x.lists else Run(*band.keys(top, top + config.rows - 1), config.cols, top < entry.L)
        queries = Side(x, "qo", entry.queries(h, top, config.rows), chunk)
        facts, dq = x.load_facts(queries.rows), blocks.zeros("dq", (config.rows, x.width("q")))
        with scan("keys", line.steps, dq) as (n, (new_dq,)):
            left, is_full = line.step(n)
            tile = replace(x.tile(band, h, top, left), is_full=is_full)
            keys = Side(x, "kv", entry.keys(g, tile.left, config.cols), chunk)
            _, ds = weights_and_gradients(x, tile, queries, keys, facts, stream)
            accumulate(x, new_dq, dq, ds.buffer, keys.columns("k"))
        queries.store(dQ, dq, x.variant.scale)


def by_scores(x: "Arguments") -> None:
    """Holds a tile of the mask's gradient and sums dS over all that the mask is broadcast across.

    Where it is broadcast over queries or keys, dMask has one tile's worth of them, which the caller sums.
    """
    batch, config = x.batch, x.config
    dMask = tensor("dMask", sizes("mask_B mask_H mask_L mask_S"), "float32")
    B, H, L, S = narrow(*dMask.shape)
    held = B, H, count(L, config.rows), count(S, config.cols)
    whole = batch.B, batch.H, count(batch.L, config.rows), count(batch.S, config.cols)
    with blocks.tiles(*held) as own:
        repeats = [let("repeats", T.truncdiv(all_, some)) for all_, some in zip(whole, held, strict=True)]
        band, total = x.variant.band(batch.entry(own[0])), blocks.zeros("total", (config.rows, config.cols))
        with ExitStack() as scans:
            (b, _), (h, _) = (
                scans.enter_context(scan(name, n)) for name, n in zip(("batches", "heads"), repeats, strict=False)
            )
            stream = x.stream(own[1] + h, batch.entry(own[0] + b))
            m, _ = scans.enter_context(scan("queries", repeats[2]))
            n, (new_total,) = scans.enter_context(scan("keys", repeats[3], total))
            band = replace(band, entry=batch.entry(own[0] + b))
            tile = x.tile(band, own[1] + h, (own[2] + m) * config.rows, (own[3] + n) * config.cols)
            key_rows = band.entry.keys(T.truncdiv(own[1] + h, batch.group), tile.left, config.cols)
            sides = Side(x, "qo", tile.queries), Side(x, "kv", key_rows)
            _, dlogits = weights_and_gradients(x, tile, *sides, x.load_facts(tile.queries), stream)
            blocks.assign(new_total, lambda i, j: total[i, j] + dlogits[i, j])
        top = own[2] * config.rows
        place = Rows(config.rows, lambda i: (top + i < L, (*own[:2], top + i))).columns(dMask, own[3] * config.cols)
        blocks.store_rounded("out", total.shape, dMask, place, lambda i, j: total[i, j])


def weights_and_gradients(
    x: "Arguments", tile: Tile, queries: "Side", keys: "Side", facts: Buffer, stream: Sequence[Expr]
) -> tuple[View, View]:
    """P, and dS (for the mask's gradient: the gradient of the logits). One that is not wanted stands as the other."""
    wanted, dtype = x.spec.gradients, x.spec.dtype
    to_logits = x.variant.on(tile)
    logits, scores, slope = to_logits(queries.times("dots", "q", keys, "k", tile.by_key))

    def weight(i: Expr, j: Expr) -> Expr:
        exponent = (logits[i, j] - facts[i, PEAK]) * x.variant.gain
        return T.exp2(exponent) * facts[i, SUM] if dtype == "float32" else T.exp2(exponent - facts[i, SUM])

    weights = tile.compute("weights", weight)
    drop = x.dropout.on(tile, stream) if x.dropout else lambda value, i, j: value

    def cast(name: str, formula: blocks.Formula) -> View:
        exact = tile.compute(f"exact_{name}", formula)
        return tile.compute(name, lambda i, j: exact[i, j], dtype)

    # The formula's slope joins the weights at once, so that what it is made of need not outlive them in registers.
    sloped = x.variant.mods.sloped(tile, scores, weights) if wanted != "v" else weights
    results = [cast("p", lambda i, j: drop(weights[i, j], i, j))] if "v" in wanted else []
    if wanted != "v":
        dp = queries.times("dp", "o", keys, "v", tile.by_key)

        def dweight(i: Expr, j: Expr) -> Expr:
            return drop(dp[i, j] * x.dropout_gain, i, j) - facts[i, DELTA]

        x.learnt.add(tile, scores, lambda i, j: weights[i, j] * dweight(i, j))
        if wanted == "mask":
            results += [tile.compute("dlogits", lambda i, j: weights[i, j] * dweight(i, j))]
        else:
            results += [cast("ds", lambda i, j: sloped[i, j] * dweight(i, j) * slope(i, j))]
    return results[0], results[-1]


def accumulate(x: "Arguments", new: Buffer, old: Buffer, weights: Buffer, values: Buffer) -> None:
    product(new, weights, transposed(values, int(new.shape[-1])), lambda i, d: old[i, d], x.config.staged)


class Run:
    """The steps that cover a range of positions. Under a block mask a `Line` takes its place."""

    def __init__(self, begin: Expr, end: Expr, size: int, wanted: Expr) -> None:
        self.size, self.first = size, let("first", begin // size)
        self.steps = let("steps", tirx.Select(wanted, count(end, size) - self.first, 0))

    def step(self, n: Expr) -> tuple[Expr, None]:
        return (self.first + n) * self.size, None


class Arguments:
    def __init__(self, spec: AttentionBackward, config: BackwardConfig) -> None:
        self.spec, self.config = spec, config
        batch = self.batch = Batch(spec)
        self.variant = Variant(spec, batch)
        self.dropout = Dropout() if spec.dropout else None
        self.dropout_gain = self.dropout.gain if self.dropout else blocks.f32(1)
        dOut = tensor("dOut", (*batch.rows, batch.V.shape[-1]), spec.dtype)
        self.Facts = tensor("Facts", (*batch.rows, ROW_FACTS), "float32")
        self.inputs = {"q": batch.Q, "k": batch.K, "v": batch.V, "o": dOut}
        self.lists = BlockLists(config.rows, config.cols) if spec.is_sparse else None
        self.learnt = Learnt(self.variant.mods, spec.learnt_slots if "k" in spec.gradients else (), config.warp_cols)

    def held_tiles(self, length: Expr) -> Expr:
        return self.lists.tiles if self.lists else count(length, self.config.rows)

    def line(self, b: Expr, head: Expr, position: Expr) -> Line:
        assert self.lists is not None
        return self.lists.line(b, head, position)

    def gradient(self, name: str) -> Buffer:
        """Declares an input's gradient, whose rows lack the padding that the input's may have."""
        return tensor(f"d{name.upper()}", (*self.inputs[name].shape[:3], *sizes(f"d{name}_width")), self.spec.dtype)

    def sums(self, name: str) -> Buffer:
        """Declares the float32 sums of an input's gradient, to which many thread blocks add."""
        return summed_gradient(f"{name.upper()}Sums", self.inputs[name].shape)

    def stream(self, head: Expr, entry: Entry) -> Sequence[Expr]:
        return self.dropout.stream(head, entry.number) if self.dropout else ()

    def width(self, name: str) -> int:
        """How many columns of this input, and of its gradient, a tile has."""
        return self.config.width(self.spec.head_dim if name in "qk" else self.spec.value_dim)

    def chunks(self, *outputs: Buffer) -> list[Expr]:
        """A wide gradient is made some columns at a time, each by a scan of its own."""
        widths = narrow(*(output.shape[-1] for output in outputs))
        return [count(T.max(widths[0], widths[-1]), self.width("q"))] if self.config.chunk else []

    def tile(self, band: Band, head: Expr, top: Expr, left: Expr, by_key: bool = False) -> Tile:
        queries, keys = (self.config.rows, self.config.cols)[:: -1 if by_key else 1]
        return Tile(band, band.entry.queries(head, top, queries), lambda i: head, lambda i: top + i, left, keys, by_key)

    def load_facts(self, queries: Rows) -> Buffer:
        return queries.load("facts", self.Facts, ROW_FACTS)


class Side:
    """Some queries with their dOut ("qo"), or some keys with their values ("kv")."""

    def __init__(self, x: Arguments, names: str, rows: Rows, chunk: Sequence[Expr] = ()) -> None:
        self.x, self.rows = x, rows
        self.first: Index = sum(number * x.width("q") for number in chunk)
        unused = "v" if x.spec.gradients == "v" else ""
        self.tiles = {} if x.config.chunk else {name: self.load(name) for name in names if name != unused}

    def load(self, name: str) -> Buffer:
        return self.rows.load(
            name, self.x.inputs[name], loaded_width(self.x.width(name), self.x.config.padded), self.first
        )

    def columns(self, name: str) -> Buffer:
        """The columns of an input that this tile's share of a gradient needs."""
        return self.load(name) if self.x.config.chunk else self.tiles[name]

    def times(self, result: str, mine: str, other: "Side", theirs: str, flipped: bool) -> View:
        """[my rows, the other's rows] of inner products, kept the other way round if `flipped`."""
        config, pair = self.x.config, [(self, mine), (other, theirs)][:: -1 if flipped else 1]
        if config.chunk:
            a, b = ((side.rows, self.x.inputs[name]) for side, name in pair)
            return View(chunked_product(result, a, b, config.chunk, config.staged), flipped)
        left, right = (View(side.tiles[name], width=self.x.width(name)) for side, name in pair)
        return View(product(result, left, right), flipped)

    def add(self, target: Buffer, tile: Buffer) -> None:
        """The sums have all the columns of the head's bucket, so only a tile that may have more needs their edge."""
        may_overhang = self.x.config.chunk or self.x.config.padded
        place = summed_place(self.rows, self.first, target if may_overhang else None)
        blocks.add_into(f"add_{tile.name}", tile, target, place)

    def store(self, target: Buffer, sums: Buffer, factor: Expr) -> None:
        place = self.rows.columns(target, self.first)
        blocks.store_rounded(f"out_{sums.name}", sums.shape, target, place, lambda i, d: sums[i, d] * factor)
