"""What tells one kind of attention from another: a band of keys, and changes to the scores. No schedule looks at it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention import formulas
from tir_kernels.definitions.attention.mask_bits import MaskBits
from tir_kernels.definitions.attention.mods import Mods
from tir_kernels.definitions.attention.rescale import LOG2_E
from tir_kernels.definitions.attention.sequences import Batch, Entry
from tir_kernels.definitions.attention.tile import Band, Change, Tile
from tir_kernels.definitions.blocks import Formula, View, f32, let, scalar, sizes, tensor
from tir_kernels.definitions.operations import ROUGH_TANH
from tir_kernels.specs.attention import AttentionFeatures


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

    def elements(self, tile: Tile) -> Formula:
        values = None if self.by_row else tile.queries.load("mask", self.mask, tile.cols, tile.left)

        def element(i: Expr, j: Expr) -> Expr:
            inside, row = tile.queries.place(i)
            value = blocks.read(self.mask, inside, (*row, 0)) if values is None else values[i, j]
            return value.astype("float32") if self.is_additive else tirx.NE(value, T.uint8(0))

        return element

    def on(self, tile: Tile) -> Formula:
        element = self.elements(tile)
        if self.is_additive:
            return lambda score, i, j: score + element(i, j)
        return lambda score, i, j: tirx.Select(element(i, j), score, f32("-inf"))


class Logits(NamedTuple):
    values: View
    scores: Buffer | View  # before any change
    slope: Formula  # the logits' derivative by the scores, leaving out that of a `score_mod`


class Variant:
    """Declares the scale, the band and the changes that a spec asks for. The scale must be positive."""

    def __init__(self, spec: AttentionFeatures, batch: Batch) -> None:
        self.scale = scalar("scale")
        self.before, self.after, self.bottom_right = (scalar(name, "int32") for name in ("before", "after", "corner"))
        self.changes: list[Change] = [SoftCap(spec.dtype)] if spec.softcap else []
        self.changes += [Bias(spec.formula, batch, self.bottom_right)] if spec.formula else []
        self.mods = Mods(spec)
        self.changes += [self.mods] if spec.score_mod else []
        # Under a block mask, a boolean mask is applied only in the blocks that are not full, as a `mask_mod` is.
        self.partial_mask = Mask(spec, batch) if spec.mask == "bool" and spec.is_sparse else None
        self.changes += [Mask(spec, batch)] if spec.mask and not self.partial_mask else []
        self.mask_bits = MaskBits(spec) if spec.mask_bits else None
        self.scaled = spec.scales_scores
        self.unit = f32(1) if self.scaled else self.scale
        self.gain = self.unit * LOG2_E
        # As under a causal mask: later queries see more keys. A block mask's rows are sorted to look so.
        self.triangular = tirx.const(True) if spec.is_sparse else self.after < batch.longest_S

    def band(self, entry: Entry) -> Band:
        diagonal = (entry.S - entry.L) * self.bottom_right
        # `flex_attention` has no causality or window but its `mask_mod`.
        is_open = self.mods.mask is not None or self.mask_bits is not None
        return Band(entry, let("low", diagonal - self.before), let("high", diagonal + self.after), is_open)

    def on(self, tile: Tile) -> Callable[[Buffer | View], Logits]:
        """Loads what the tile needs. The function that it gives turns q . k into logits."""
        changes = [change.on(tile) for change in self.changes]
        visible = self.partial_mask.elements(tile) if self.partial_mask else (self.mask_bits or self.mods).visible(tile)

        def logits(dots: Buffer | View) -> Logits:
            scores: list[Buffer | View] = [dots]
            if self.scaled:
                scores = [tile.compute("scores", lambda i, j: dots[i, j] * self.scale)]
            for n, formula in enumerate(changes):
                scores.append(tile.compute(f"changed{n}", lambda i, j, f=formula: f(scores[-1][i, j], i, j)))
            hidden = tile.hide(lambda i, j: scores[-1][i, j], visible, padding_too=self.mods.score is not None)
            return Logits(hidden, scores[0], lambda i, j: self.slope([s[i, j] for s in scores[1:]]))

        return logits

    def slope(self, changed: Sequence[Expr]) -> Expr:
        result = f32(1)
        for change, value in zip(self.changes, changed, strict=True):
            if (slope := change.slope(value)) is not None:
                result *= slope
        return result
