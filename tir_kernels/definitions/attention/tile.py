"""A tile of scores, and the band of keys that each query sees."""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.sequences import Entry, Rows
from tir_kernels.definitions.blocks import Formula, View, f32


@dataclass(frozen=True)
class Band:
    """Query i sees key j where low <= j - i <= high. Causality and windows are such bands."""

    entry: Entry
    low: Expr
    high: Expr
    is_open: bool = False  # known, when the kernel is built, to hide no key

    def keys(self, top: Expr, bottom: Expr) -> tuple[Expr, Expr]:
        """The half-open range of keys that some query from `top` to `bottom` sees."""
        return T.max(top + self.low, 0), T.max(T.min(bottom + self.high + 1, self.entry.S), 0)

    def queries(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        return T.max(left - self.high, 0), T.max(T.min(right - self.low + 1, self.entry.L), 0)


@dataclass(frozen=True)
class Tile:
    """The scores of some queries against `cols` keys from `left` on. Formulas take (query, key) however it is kept."""

    band: Band
    queries: Rows
    head: Formula  # of query i
    position: Formula  # of query i in its sequence, which does not fall as i grows
    left: Expr
    cols: int
    by_key: bool = False  # kept with keys as rows
    has_one_head: bool = True
    is_full: Expr | None = None  # under a block mask: whether the tile lies in a block of which the mask hides nothing

    def compute(self, name: str, formula: Formula, dtype: str = "float32", role: str = blocks.MAP) -> View:
        order = -1 if self.by_key else 1
        shape = (self.queries.count, self.cols)[::order]
        return View(blocks.compute(name, shape, lambda *at: formula(*at[::order]), dtype, role), self.by_key)

    def hide(self, scores: Formula, visible: Formula | None = None, padding_too: bool = False) -> View:
        """-inf outside the band, and where `visible` is false. A full tile wholly inside the band tests nothing more.

        Queries past the last are zeros, and add nothing to a key's gradient as long as their weights are finite. With
        `padding_too` they are hidden as well, since a user's formula may give them any score.
        """
        low, high, S = self.band.low, self.band.high, self.band.entry.S
        top, bottom = self.position(0), self.position(self.queries.count - 1)
        right = self.left + self.cols - 1
        L, hides_queries = self.band.entry.L, padding_too and self.by_key
        conditions = [] if self.band.is_open else [bottom + low <= self.left, right <= top + high]
        whole = T.likely(tirx.all(*conditions, right < S, *[bottom < L] * hides_queries))
        if visible is not None:
            scores = self.masked(scores, visible)

        def logit(i: Expr, j: Expr) -> Expr:
            """Each row of the tile sees a range of columns. Unsigned, one comparison tests both of its ends."""
            if self.by_key:
                key = self.left - top + j
                column, begin, end = i, key - high, tirx.Select(j < S - self.left, key - low + 1, 0)
                end = T.min(end, L - top) if hides_queries else end
            else:
                query = self.position(i) - self.left
                column, begin, end = j, query + low, T.min(query + high + 1, S - self.left)
            begin = T.max(begin, 0)
            seen = T.uint32(column - begin) < T.uint32(T.max(end, begin) - begin)
            if self.band.is_open:
                seen = tirx.all(j < S - self.left, *[i < L - top] * hides_queries)
            return tirx.Select(T.Or(whole, seen), scores(i, j), f32("-inf"))

        return self.compute("logits", logit)

    def masked(self, scores: Formula, visible: Formula) -> Formula:
        """A block of its own: few masked tiles need the band, whose tests would take the mask's registers."""

        def score(i: Expr, j: Expr) -> Expr:
            is_seen = T.if_then_else(T.likely(self.is_full), True, visible(i, j))
            return tirx.Select(is_seen, scores(i, j), f32("-inf"))

        masked = self.compute("masked", score)
        return lambda i, j: masked[i, j]


class Change:
    """A change to the scores. Its constructor declares the arguments that it needs."""

    def on(self, tile: Tile) -> Formula:
        """Loads what the tile needs, and gives the new score as a function of (score, i, j)."""
        raise NotImplementedError

    def slope(self, changed: Expr) -> Expr | None:
        """The new score's derivative by the old one, if that is not 1."""
        return None
