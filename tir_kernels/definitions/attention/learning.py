"""The gradients of the tensors that a `score_mod` reads: each score's share, added to the element that it read.

An atomic for each score would be billions, most of them on a few addresses. Two things prevent that. Where all of a
key's scores in a tile read one element, as for a head's slope or the far end of a table of distances, a thread first
adds up its own. And each element has many sums, side by side, of which the caller adds up the last dimension.
"""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.mods import SLOPE, Mods, Scores, inputs, ranges
from tir_kernels.definitions.attention.softmax import WAYS, column
from tir_kernels.definitions.attention.tile import Tile
from tir_kernels.definitions.blocks import Formula, Index, let, narrow, sizes, tensor
from tir_kernels.specs.attention import QUERY, SCORE
from tir_kernels.specs.expression import READ


class Learnt:
    """For a kernel that holds keys, and cuts a tile's queries into `bands` for its warps."""

    def __init__(self, mods: Mods, slots: Sequence[int], bands: int) -> None:
        self.mods, self.bands = mods, bands
        self.reads: dict[int, Buffer] = {}  # by a read's place, the sums of its tensor
        sums: dict[int, Buffer] = {}
        for place in mods.score.expression.places(READ) if mods.score else ():
            assert mods.score is not None
            node = mods.score.nodes[place]
            if node.slot in slots and node.slot not in sums:
                name = f"CapturedSums{node.slot}"
                shape = sizes(" ".join(f"{name}_size{axis}" for axis in range(max(len(node.operands), 1) + 1)))
                sums[node.slot] = tensor(name, shape, "float32")
            if node.slot in slots:
                self.reads[place] = sums[node.slot]

    def add(self, tile: Tile, scores: Scores, dlogits: Formula) -> None:
        for output, (place, sums) in enumerate(self.reads.items(), SLOPE + 1):
            terms = tile.compute("terms", self.mods.times_derivative(tile, scores, output, dlogits))
            self.add_read(tile, scores, place, sums, terms.buffer)

    def add_read(self, tile: Tile, scores: Scores, place: int, sums: Buffer, terms: Buffer) -> None:
        """`terms` has a row for each key."""
        function, ways = self.mods.score, WAYS * self.bands
        assert function is not None
        depends_on, band = function.expression.inputs_of[place], tile.queries.count // self.bands
        is_fixed = depends_on.isdisjoint((SCORE, QUERY))
        is_uniform = None if is_fixed else ranges(function, tile).is_uniform(place)
        is_uniform = None if is_uniform is None else let("is_uniform", is_uniform)

        def target(at: Sequence[Expr | None], copy: Expr) -> Sequence[Index]:
            """The number of sums for each element is a power of two.

            An expanded tensor is read with its repeats left out, but has a gradient for each: hence the sums' shape.
            """
            indices = [function.bound(operand, at) for operand in function.nodes[place].operands]
            *shape, copies = sums.shape
            return *function.element(place, indices, shape), copy & (narrow(copies)[0] - 1)

        def add(values: Buffer, is_wanted: bool, where: Callable[[Expr, Expr], Sequence[Index]]) -> None:
            """Zeros are added too: a branch around each atomic would make the whole scan spill registers."""

            def place_of(j: Expr, n: Expr) -> tuple[Expr, Sequence[Index]]:
                if is_uniform is None:
                    return tirx.const(True), where(j, n)
                return T.likely(is_uniform) if is_wanted else T.Not(T.likely(is_uniform)), where(j, n)

            blocks.add_into("add_terms", values, sums, place_of)

        def own_term(j: Expr, way: Expr, n: Expr) -> Expr:
            return terms[j, way // WAYS * band + column(way % WAYS, n)]

        if is_fixed or is_uniform is not None:
            totals = blocks.add_up(blocks.temporary("totals", (tile.cols, ways)), band // WAYS, own_term)
            add(totals, True, lambda j, way: target(inputs(tile, 0, j), (tile.left + j) * ways + way))
        if not is_fixed:
            add(terms, False, lambda j, i: target(inputs(tile, i, j, scores[i, j]), tile.left + j))
