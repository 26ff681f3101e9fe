"""A costly `mask_mod`, worked out once into a bit for each score of the partial blocks.

Inside attention a formula runs again for every head, on warps that have no registers left to overlap its loads, and it
can take longer than the step's products. Here it runs once, and attention only tests bits.

The tensor MaskBits is [batch, head, group, held position, way]. A *held* position is a query, or in a kernel that holds
keys a key, and a *group* is a run of the other side's positions. Its bits are dealt to WAYS words as mma deals a row's
columns to four threads, so that each thread reads one word a row.
"""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.mods import mask_alone
from tir_kernels.definitions.attention.softmax import column
from tir_kernels.definitions.attention.sparsity import BlockLists
from tir_kernels.definitions.attention.tile import Tile
from tir_kernels.definitions.blocks import Formula, count, let, read_nearest, scalar, sizes, tensor
from tir_kernels.specs import PackMask, RowsConfig
from tir_kernels.specs.attention import WAYS, AttentionFeatures


def declare() -> Buffer:
    """Its batch and head have size 1 if the formula does not depend on them."""
    return tensor("MaskBits", (*sizes("bits_B bits_H bits_groups bits_held"), WAYS), "int32")


def pack_mask(spec: PackMask, config: RowsConfig) -> PrimFunc:
    """A thread makes one word at a time. `config.parts` thread blocks take turns at the partial blocks of a line.

    Where the lists differ by head and the formula does not, several thread blocks write the same words.
    """
    rows, shape = config.cols // WAYS, (1, config.cols)
    with blocks.kernel("pack_mask") as builder:
        Bits, lists = declare(), BlockLists(rows, spec.group, is_sorted=False)
        B, H, mask = scalar("B", "int32"), scalar("H", "int32"), mask_alone(spec.mask_mod)
        batches, heads, groups, held = blocks.narrow(*Bits.shape[:4])
        with blocks.tiles(B, H, count(held, rows), config.parts) as (b, h, t, part):
            line = lists.line(b, h, t * rows)
            steps = let("own_steps", count(T.max(line.partial * lists.steps_per_block - part, 0), config.parts))
            with blocks.scan("groups", steps) as (n, _):
                first, _ = line.step(n * config.parts + part)
                group = T.truncdiv(first, spec.group)

                def bit(_: Expr, j: Expr, place: Expr) -> Expr:
                    query, key = (t * rows + j // WAYS, first + column(j % WAYS, place))[:: -1 if spec.by_key else 1]
                    return mask(None, b, h, query, key).astype("uint32") << place.astype("uint32")

                def where(_: Expr, j: Expr) -> tuple[Expr, tuple[Expr, ...]]:
                    position = t * rows + j // WAYS
                    at = T.min(b, batches - 1), T.min(h, heads - 1), group, position, j % WAYS
                    return T.And(group < groups, position < held), at

                words = blocks.temporary("words", shape, "uint32")
                blocks.add_up(words, spec.group // WAYS, bit, lambda *at: T.uint32(0))
                blocks.store("word", shape, Bits, where, lambda *at: words[at].astype("int32"))
    return builder.get()


class MaskBits:
    """Declares the bits, for attention's kernels."""

    def __init__(self, spec: AttentionFeatures) -> None:
        self.bits, self.spec = declare(), spec

    def visible(self, tile: Tile) -> Formula:
        """A step starts at a multiple of its size, which divides a group's. Any bit will do past a sequence's end."""
        size = self.spec.query_unit if tile.by_key else self.spec.key_unit
        first = tile.position(0) if tile.by_key else tile.left
        group, skipped = T.truncdiv(first, size), T.truncmod(first, size) // WAYS

        def word(i: Expr, j: Expr) -> Expr:
            held, scanned = (tile.left + j, i) if tile.by_key else (tile.position(i), j)
            head = tile.head(0 if tile.has_one_head else i)
            found = read_nearest(self.bits, tile.band.entry.number, head, group, held, scanned // 2 % WAYS)
            return T.if_then_else(T.likely(tile.is_full), 0, found)

        # Read here, they arrive while the product runs. A thread's scores of a row all have one word, in one register.
        words = tile.compute("words", word, "int32", blocks.EAGER)

        def is_set(i: Expr, j: Expr) -> Expr:
            scanned = i if tile.by_key else j
            place = scanned // (2 * WAYS) * 2 + scanned % 2  # the inverse of `column`
            return tirx.NE(words[i, j] >> skipped >> place & 1, 0)

        return is_set
