"""Dropout of attention weights, by Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.variant import Tile
from tir_kernels.definitions.blocks import Formula, f32, let, scalar, tensor

MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10


def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random words from a counter of four and a key of two."""
    words = [word.astype("uint32") for word in counter]
    for n in range(ROUNDS):
        keys = [word.astype("uint32") + T.uint32(n * step % 2**32) for word, step in zip(key, KEY_STEPS, strict=True)]
        wide = [let("wide", T.Cast("uint64", words[2 * i]) * T.uint64(MULTIPLIERS[i])) for i in (0, 1)]
        high, low = ([T.Cast("uint32", product >> T.uint64(shift)) for product in wide] for shift in (32, 0))
        words = [high[1] ^ words[1] ^ keys[0], low[1], high[0] ^ words[3] ^ keys[1], low[0]]
    return words


class Dropout:
    """Declares the seed, the least draw that keeps a weight, and 1 / (1 - p)."""

    def __init__(self) -> None:
        self.seed = tensor("Seed", (2,), "int32")
        self.threshold, self.gain = scalar("threshold", "int64"), scalar("keep_gain")

    def on(self, tile: Tile) -> Formula:
        """Gives a function of (value, i, j): the value, or 0 if that weight is dropped. Tiles start at multiples of 16.

        A draw depends on the position alone, so the backward pass finds it again. One counter serves queries i and
        i + 8 by keys j and j + 8, which stay together whether queries or keys are a tile's rows.
        """
        order = -1 if tile.by_key else 1
        shape = (tile.queries.count // 2, tile.cols // 2)[::order]
        draws = blocks.temporary("draws", (4, *shape), "uint32")
        with blocks.block("draws", blocks.MAP, shape) as at:
            i, j = at[::order]
            counter = tile.position(0) // 2 + i, tile.left // 2 + j, tile.head(0), tile.band.entry.number
            for n, word in enumerate(philox(counter, (self.seed[0], self.seed[1]))):
                T.buffer_store(draws, word, [n, *at])

        def drop(value: Expr, i: Expr, j: Expr) -> Expr:
            at = (i // 16 * 8 + i % 8, j // 16 * 8 + j % 8)[::order]
            draw = draws[(i % 16 // 8 * 2 + j % 16 // 8, *at)]
            return tirx.Select(draw >= T.Cast("uint32", self.threshold), value, f32(0))

        return drop
