"""A user's `score_mod` and `mask_mod` on a tile of scores."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.attention.tile import Change, Tile
from tir_kernels.definitions.blocks import EAGER, Formula, View, f32, let
from tir_kernels.definitions.expressions import Captured, Function
from tir_kernels.definitions.ranges import Range, Ranges
from tir_kernels.specs.attention import BATCH, HEAD, KEY, QUERY, SCORE, AttentionFeatures
from tir_kernels.specs.expression import CONSTANT, READ, SMALL, parse

Scores: TypeAlias = Buffer | View
VALUE, SLOPE = 0, 1  # the first outputs of a score_mod in the backward pass
# No size passes SMALL, and a tile overhangs by less than a block.
POSITIONS = dict.fromkeys((BATCH, HEAD, QUERY, KEY), (0, SMALL + 2**16))


def function_of(text: str | None, captured: Captured, rough: bool = False) -> Function | None:
    return Function(parse(text), captured, rough=rough, input_bounds=POSITIONS) if text else None


def mask_alone(mask_mod: str | None) -> Function:
    """For a kernel that has no other formula. None hides nothing."""
    return Function(parse(mask_mod or "bool constant[1]; return 0"), Captured(), input_bounds=POSITIONS)


def inputs(tile: Tile, i: Expr | int, j: Expr | int, score: Expr | None = None) -> Sequence[Expr | None]:
    return score, tile.band.entry.number, tile.head(i), tile.position(i), tile.left + j


def ranges(function: Function, tile: Tile, slots: Iterable[int] = (QUERY, KEY)) -> Ranges:
    """Over a tile of one head, along those of its axes."""
    first, last = inputs(tile, 0, 0), inputs(tile, tile.queries.count - 1, tile.cols - 1)
    ends = {slot: Range(first[slot], last[slot]) for slot in (SCORE, *slots)}
    return Ranges(function, first, ends)


def fixed_reads(function: Function, tile: Tile) -> dict[int, Expr]:
    """What is the same for the whole tile, such as a head's slope. Read here, it arrives while the product runs."""
    fixed = {BATCH, HEAD} if tile.has_one_head else {BATCH}
    places = [place for place in function.expression.places(READ) if function.expression.inputs_of[place] <= fixed]
    return {place: function.bound(place, inputs(tile, 0, 0)) for place in places}


class Mods(Change):
    """Declares the tensors and numbers that the two captured."""

    def __init__(self, spec: AttentionFeatures) -> None:
        captured = Captured()
        self.score = function_of(spec.score_mod, captured, rough=spec.dtype != "float32")
        self.mask = function_of(spec.mask_mod, captured)

    def visible(self, tile: Tile) -> Formula | None:
        if (mask := self.mask) is None:
            return None
        return lambda i, j: mask(*inputs(tile, i, j))

    def on(self, tile: Tile) -> Formula:
        """A table of clamped distances, say, has one entry for all of most tiles. Those read it once."""
        function = self.score
        assert function is not None
        known = fixed_reads(function, tile)
        others = [place for place in function.expression.places(READ) if place not in known and tile.has_one_head]
        over_tile = ranges(function, tile)
        tests = {place: test for place in others if (test := over_tile.is_uniform(place)) is not None}
        corner = {place: function.bound(place, inputs(tile, 0, 0), known) for place in tests}
        is_uniform = let("is_uniform", tirx.all(*tests.values())) if tests else None

        def apply(score: Expr, i: Expr, j: Expr) -> Expr:
            at = inputs(tile, i, j, score)
            if is_uniform is None:
                return function(*at, known=known)
            return T.if_then_else(T.likely(is_uniform), function(*at, known=known | corner), function(*at, known=known))

        return apply

    def times_derivative(self, tile: Tile, scores: Scores, output: int, factor: Formula) -> Formula:
        """Where the factor is 0 the score is hidden, and the derivative there may be infinite or NaN."""
        function = self.score
        assert function is not None
        if self.is_one(output):
            return factor

        def product(i: Expr, j: Expr) -> Expr:
            derivative = function(*inputs(tile, i, j, scores[i, j]), output=output)
            return tirx.Select(factor(i, j) == 0.0, f32(0), factor(i, j) * derivative)

        return product

    def is_one(self, output: int) -> bool:
        if self.score is None:
            return True
        node = self.score.nodes[self.score.expression.outputs[output]]
        return node.operation == CONSTANT and node.constant == 1

    def sloped(self, tile: Tile, scores: Scores, weights: View) -> View:
        """The weights times the new scores' derivative by the old ones."""
        if self.is_one(SLOPE):
            return weights
        return tile.compute(
            "sloped", self.times_derivative(tile, scores, SLOPE, lambda i, j: weights[i, j]), role=EAGER
        )
