"""Block sparsity: a thread block scans only the blocks that a block mask lists for the tile which it holds.

The lists are those of PyTorch's BlockMask. A *line* is a row of blocks where queries are held, and a column where keys
are. It has two lists: the partial blocks, which need the mask, and the full ones. Whatever they hold, every read stays
inside its tensor.
"""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.attention.sequences import checked, integers
from tir_kernels.definitions.blocks import let, narrow, read_nearest, scalar, sizes


def lists(name: str, dimensions: int) -> Buffer:
    return integers(name, sizes(" ".join(f"{name}_size{axis}" for axis in range(dimensions))))


class BlockLists:
    """Declares the lists, for tiles that hold `rows` positions and scan `cols` at a time. Both divide a block's size.

    With `is_sorted` there is also the order of the lines, the longest first. The lowering deals out tiles whose work
    falls steadily, as a causal mask's does, so that all multiprocessors end together. Sorted, any mask is of that kind.
    """

    def __init__(self, rows: int, cols: int, is_sorted: bool = True) -> None:
        self.rows, self.cols = rows, cols
        self.counts = lists("PartialCounts", 3), lists("FullCounts", 3)
        self.indices = lists("PartialIndices", 4), lists("FullIndices", 4)
        self.has_full = scalar("has_full", "int32")  # if not, the partial lists are passed for the full ones too
        self.tiles_per_block, self.steps_per_block = scalar("tiles_per_block", "int32"), scalar("block_steps", "int32")
        self.scanned_blocks = scalar("scanned_blocks", "int32")
        self.is_by_head = narrow(self.counts[0].shape[1])[0] > 1
        if is_sorted:
            self.order, self.tiles = lists("Order", 3), scalar("held_tiles", "int32")
            self.has_order = scalar("has_order", "int32")  # if not, the counts are passed in its place

    def start(self, b: Expr, head: Expr, rank: Expr) -> Expr:
        """The first position of the tile with that rank, 0 being one with the most work."""
        place = T.truncdiv(rank, self.tiles_per_block)
        line = tirx.Select(self.has_order != 0, read_nearest(self.order, b, head, place), place)
        return let("start", (line * self.tiles_per_block + T.truncmod(rank, self.tiles_per_block)) * self.rows)

    def line(self, b: Expr, head: Expr, position: Expr) -> "Line":
        at = b, head, let("line", T.truncdiv(position, self.tiles_per_block * self.rows))
        partial, full = (
            checked(read_nearest(counts, *at), narrow(indices.shape[3])[0])
            for counts, indices in zip(self.counts, self.indices, strict=True)
        )
        partial = let("partial", partial)
        return Line(self, at, partial, let("steps", (partial + full * self.has_full) * self.steps_per_block))


@dataclass(frozen=True)
class Line:
    """It takes the partial blocks and then the full ones, each in `steps_per_block` steps."""

    lists: BlockLists
    at: tuple[Expr, Expr, Expr]
    partial: Expr  # how many such blocks
    steps: Expr

    def step(self, n: Expr) -> tuple[Expr, Expr]:
        """The step's first position, and whether its block is full. A block that does not exist lies past the end."""
        lists, (partial_indices, full_indices) = self.lists, self.lists.indices
        entry = let("entry", T.truncdiv(n, lists.steps_per_block))
        is_full = tirx.GE(entry, self.partial)
        listed = T.if_then_else(
            is_full,
            read_nearest(full_indices, *self.at, entry - self.partial),
            read_nearest(partial_indices, *self.at, entry),
        )
        block = T.min(listed.astype("uint32"), lists.scanned_blocks.astype("uint32")).astype("int32")
        return let("listed_step", (block - entry) * lists.steps_per_block + n) * lists.cols, is_full
