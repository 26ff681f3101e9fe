"""Dropout of attention weights, by Philox (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.tile import Tile
from tir_kernels.definitions.blocks import Formula, f32, let, scalar, tensor

MULTIPLIER = 0xD256D193
GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio. Its first n multiples, modulo 2^32, are at least 2^32 / 3n apart.
ROUNDS = 10


def philox(counter: Sequence[Expr], words: Buffer, at: Sequence[Expr], key: int = 0) -> None:
    """Philox2x32-10: turns a counter of two words into the random words[0, *at] and words[1, *at].

    Each round goes through that buffer. TVM would write named values into one another, for a formula whose size is
    exponential in the rounds, and which takes a minute to compile.
    """
    for n, word in enumerate(counter):
        T.buffer_store(words, word.astype("uint32"), [n, *at])
    for n in range(ROUNDS):
        product = let("wide", T.Cast("uint64", words[(0, *at)]) * T.uint64(MULTIPLIER))
        high, low = T.Cast("uint32", product >> T.uint64(32)), T.Cast("uint32", product)
        T.buffer_store(words, high ^ words[(1, *at)] ^ T.uint32((key + n * GOLDEN) % 2**32), [0, *at])
        T.buffer_store(words, low, [1, *at])


class Dropout:
    """Declares the seed, the least draw that keeps a weight, and 1 / (1 - p)."""

    def __init__(self) -> None:
        self.seed = tensor("Seed", (2,), "int32")
        self.threshold, self.gain = scalar("threshold", "int64"), scalar("keep_gain")

    def stream(self, head: Expr, entry: Expr) -> list[Expr]:
        """The first counter of one head of one sequence: the random seed, moved clear of all the others' counters."""
        steps = [index.astype("uint32") * T.uint32(GOLDEN) for index in (head, entry)]
        return [let("stream", self.seed[n].astype("uint32") + step) for n, step in enumerate(steps)]

    def on(self, tile: Tile, stream: Sequence[Expr]) -> Formula:
        """Gives a function of (value, i, j): the value, or 0 if that weight is dropped. Tiles start at multiples of 16.

        A draw depends on the position alone, so the backward pass finds it again. One counter serves queries i and
        i + 8 by keys j and j + 8: no larger set stays in one thread whether queries or keys are a tile's rows. Four
        draws need only the narrow Philox, at five instructions each. Its key is fixed, so that the keys of its rounds
        are immediates and take no registers. The stream moves its counters to their own part of the 2^64 instead.
        """
        order = -1 if tile.by_key else 1
        shape = (tile.queries.count // 2, tile.cols // 2)[::order]
        draws = blocks.temporary("draws", (2, *shape), "uint32")
        with blocks.block("draws", blocks.MAP, shape) as at:
            i, j = at[::order]
            place = tile.position(0) // 2 + i, tile.left // 2 + j
            counter = [index.astype("uint32") + word for index, word in zip(place, stream, strict=True)]
            philox(counter, draws, at)

        def drop(value: Expr, i: Expr, j: Expr) -> Expr:
            """A word is two draws: as it is, and with its halves exchanged. The leading half all but decides each."""
            at = (i // 16 * 8 + i % 8, j // 16 * 8 + j % 8)[::order]
            word, half = draws[(i % 16 // 8, *at)], T.uint32(16)
            draw = tirx.Select(j % 16 // 8 == 0, word, word << half | word >> half)
            return tirx.Select(draw >= T.Cast("uint32", self.threshold), value, f32(0))

        return drop
