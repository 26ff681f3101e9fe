"""What a kernel can tell of an expression over a whole tile, from the first and last of the tile's positions alone.

`clamp(j - i, -128, 128)` has one value in every tile far from the diagonal, and `j <= i` is true in all of a tile below
it. A few scalar instructions then save those of each element. This is interval arithmetic, done at run time.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.blocks import let
from tir_kernels.definitions.expressions import Function, convert
from tir_kernels.specs.expression import EXTREMES, INPUT, INTEGERS

RISES, FALLS = 1, -1
# How a result moves as each of its operands grows.
ON_INTEGERS = {
    **dict.fromkeys((*EXTREMES, "add"), (RISES, RISES)),
    **dict.fromkeys(("sub", "gt", "ge"), (RISES, FALLS)),
    **dict.fromkeys(("lt", "le"), (FALLS, RISES)),
    "neg": (FALLS,),
    "cast": (RISES,),
}
ON_BOOLEANS = {"bitwise_and": (RISES, RISES), "bitwise_or": (RISES, RISES), "bitwise_not": (FALLS,)}


class Range(NamedTuple):
    low: Expr
    high: Expr


class Ranges:
    """Of a function's nodes, where the inputs of some slots lie in `varying` ranges and the others are `inputs`."""

    def __init__(self, function: Function, inputs: Sequence[Expr | None], varying: Mapping[int, Range]) -> None:
        self.function, self.inputs, self.varying = function, inputs, varying
        self.found: dict[int, Range | None] = {}

    def is_fixed(self, place: int) -> bool:
        return self.function.expression.inputs_of[place].isdisjoint(self.varying)

    def of(self, place: int) -> Range | None:
        """None if nothing is known of a number. A boolean always has a range."""
        if place not in self.found:
            ends = self.find(place)
            if ends is None and self.function.nodes[place].dtype == "bool":
                ends = Range(tirx.const(False), tirx.const(True))
            self.found[place] = ends and Range(let("least", ends.low), let("most", ends.high))
        return self.found[place]

    def find(self, place: int) -> Range | None:
        function, node = self.function, self.function.nodes[place]
        if node.dtype not in INTEGERS:
            return None
        if self.is_fixed(place):
            return Range(*[function.bound(place, self.inputs)] * 2)
        if node.operation == INPUT:
            return Range(*(convert(end, function.kept_as(place)) for end in self.varying[node.slot]))
        operands = [ends for ends in map(self.of, node.operands) if ends is not None]
        if len(operands) < len(node.operands) or (place in function.may_wrap and node.dtype != "bool"):
            return None
        on_booleans = function.nodes[node.operands[0]].dtype == "bool"
        slopes = (ON_BOOLEANS if on_booleans else ON_INTEGERS).get(node.operation)
        if node.operation == "floor_divide" and function.expression.number_that_divides(node):
            slopes = RISES, RISES  # the divisor is positive, and both its ends are one
        if node.operation == "abs" and not on_booleans:
            low, high = (convert(end, function.kept_as(place)) for end in operands[0])
            return Range(T.max(T.max(low, 0 - high), 0), T.max(0 - low, high))
        if slopes is None or (node.operation == "cast" and node.dtype == "bool"):
            return None
        lows, highs = zip(*(ends[::slope] for ends, slope in zip(operands, slopes, strict=True)), strict=True)
        return Range(function.apply(place, lows), function.apply(place, highs))

    def is_uniform(self, place: int) -> Expr | None:
        """Whether a node has one value all over the tile. None if that could never be shown."""
        node = self.function.nodes[place]
        if self.is_fixed(place):
            return tirx.const(True)
        if node.operation in (*EXTREMES, "floor_divide") and (ends := self.of(place)) is not None:
            return tirx.EQ(*ends)
        parts = [self.is_uniform(operand) for operand in node.operands]
        return None if node.operation == INPUT or any(part is None for part in parts) else tirx.all(*parts)
