"""What tells one kind of attention from another: a band of keys, and changes to the scores. No schedule looks at it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention import formulas
from tir_kernels.definitions.attention.rescale import LOG2_E
from tir_kernels.definitions.attention.sequences import Batch, Entry, Rows
from tir_kernels.definitions.blocks import Formula, View, f32, let, scalar, sizes, tensor
from tir_kernels.definitions.operations import ROUGH_TANH
from tir_kernels.specs.attention import AttentionFeatures


@dataclass(frozen=True)
class Band:
    """Query i sees key j where low <= j - i <= high. Causality and windows are such bands."""

    entry: Entry
    low: Expr
    high: Expr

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

    def compute(self, name: str, formula: Formula, dtype: str = "float32") -> View:
        order = -1 if self.by_key else 1
        shape = (self.queries.count, self.cols)[::order]
        return View(blocks.compute(name, shape, lambda *at: formula(*at[::order]), dtype), self.by_key)

    def hide(self, scores: Formula) -> View:
        """-inf outside the band. A tile that lies wholly inside tests nothing more."""
        low, high, S = self.band.low, self.band.high, self.band.entry.S
        top, bottom = self.position(0), self.position(self.queries.count - 1)
        right = self.left + self.cols - 1
        whole = T.likely(tirx.all(bottom + low <= self.left, right <= top + high, right < S))

        def logit(i: Expr, j: Expr) -> Expr:
            """Each row of the tile sees a range of columns. Unsigned, one comparison tests both of its ends."""
            if self.by_key:
                key = self.left - top + j
                column, begin, end = i, key - high, tirx.Select(j < S - self.left, key - low + 1, 0)
            else:
                query = self.position(i) - self.left
                column, begin, end = j, query + low, T.min(query + high + 1, S - self.left)
            begin = T.max(begin, 0)
            seen = T.uint32(column - begin) < T.uint32(T.max(end, begin) - begin)
            return tirx.Select(T.Or(whole, seen), scores(i, j), f32("-inf"))

        return self.compute("logits", logit)


class Change:
    """A change to the scores. Its constructor declares the arguments that it needs."""

    def on(self, tile: Tile) -> Formula:
        """Loads what the tile needs, and gives the new score as a function of (score, i, j)."""
        raise NotImplementedError

    def slope(self, changed: Expr) -> Expr | None:
        """The new score's derivative by the old one, if that is not 1."""
        return None


class SoftCap(Change):
    def __init__(self, dtype: str) -> None:
        self.cap, self.tanh = scalar("cap"), "tanhf" if dtype == "float32" else ROUGH_TANH

    def on(self, tile: Tile) -> Formula:
        return lambda score, i, j: self.cap * tirx.call_pure_extern("float32", self.tanh, score * (1.0 / self.cap))

    def slope(self, changed: Expr) -> Expr:
        tanh = changed * (1.0 / self.cap)
        return 1.0 - tanh * tanh


class Bias(Change):
    """A user's formula of the query's place on the diagonal, the key's position, and some values of the head."""

    def __init__(self, name: str, batch: Batch, bottom_right: Expr) -> None:
        self.formula, self.bottom_right = formulas.look_up(name), bottom_right
        self.count = len(self.formula.variables) - 2
        if self.count:
            self.values = tensor("HeadValues", (batch.rows[1], self.count), "float32", dense_rows=False)

    def on(self, tile: Tile) -> Formula:
        diagonal = (tile.band.entry.S - tile.band.entry.L) * self.bottom_right

        def apply(score: Expr, i: Expr, j: Expr) -> Expr:
            values = (self.values[tile.head(i), n] for n in range(self.count))
            return score + self.formula(tile.position(i) + diagonal, tile.left + j, *values)

        return apply


class Mask(Change):
    """Boolean (passed as bytes) or additive. Its rows may be padded beyond the last key."""

    def __init__(self, spec: AttentionFeatures, batch: Batch) -> None:
        self.by_row, self.is_additive = spec.mask_by_row, spec.mask != "bool"
        dtype = str(spec.mask) if self.is_additive else "uint8"
        self.mask = tensor("Mask", (*batch.rows, *sizes("mask_width")), dtype, dense_rows=not self.by_row)

    def on(self, tile: Tile) -> Formula:
        values = None if self.by_row else tile.queries.load("mask", self.mask, tile.cols, tile.left)

        def apply(score: Expr, i: Expr, j: Expr) -> Expr:
            inside, row = tile.queries.place(i)
            value = blocks.read(self.mask, inside, (*row, 0)) if values is None else values[i, j]
            if self.is_additive:
                return score + value.astype("float32")
            return tirx.Select(value != T.uint8(0), score, f32("-inf"))

        return apply


class Variant:
    """Declares the scale, the band and the changes that a spec asks for. The scale must be positive."""

    def __init__(self, spec: AttentionFeatures, batch: Batch) -> None:
        self.scale = scalar("scale")
        self.before, self.after, self.bottom_right = (scalar(name, "int32") for name in ("before", "after", "corner"))
        self.changes: list[Change] = [SoftCap(spec.dtype)] if spec.softcap else []
        self.changes += [Bias(spec.formula, batch, self.bottom_right)] if spec.formula else []
        self.changes += [Mask(spec, batch)] if spec.mask else []
        self.scaled = spec.scales_scores
        self.unit = f32(1) if self.scaled else self.scale
        self.gain = self.unit * LOG2_E
        self.triangular = self.after < batch.longest_S  # as under a causal mask: later queries see more keys

    def band(self, entry: Entry) -> Band:
        diagonal = (entry.S - entry.L) * self.bottom_right
        return Band(entry, let("low", diagonal - self.before), let("high", diagonal + self.after))

    def on(self, tile: Tile) -> Callable[[Buffer | View], tuple[View, Formula]]:
        """Loads what the tile needs. The function that it gives turns q . k into logits, and gives their slope."""
        changes = [change.on(tile) for change in self.changes]

        def logits(dots: Buffer | View) -> tuple[View, Formula]:
            scores: list[Buffer | View] = [dots]
            if self.scaled:
                scores = [tile.compute("scores", lambda i, j: dots[i, j] * self.scale)]
            for n, formula in enumerate(changes):
                scores.append(tile.compute(f"changed{n}", lambda i, j, f=formula: f(scores[-1][i, j], i, j)))
            return tile.hide(lambda i, j: scores[-1][i, j]), lambda i, j: self.slope([s[i, j] for s in scores[1:]])

        return logits

    def slope(self, changed: Sequence[Expr]) -> Expr:
        result = f32(1)
        for change, value in zip(self.changes, changed, strict=True):
            if (slope := change.slope(value)) is not None:
                result *= slope
        return result
