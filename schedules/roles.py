"""Finding a definition's blocks by what they do, and placing the buffers that they write.

A block's handle is its name, which `definitions.blocks` has made unique. No step looks at what a name says.
"""

from collections.abc import Collection

from tvm.ir import Expr, TensorLoad
from tvm.s_tir import SBlock, Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.tirx import Buffer, BufferStore, For

from tir_kernels.definitions import blocks
from tir_kernels.intrinsics.warp import LOCAL, SHARED
from tir_kernels.lowering.ir import find


class Blocks:
    """A definition's blocks, each list in the order in which they run. Take them before any step adds blocks."""

    def __init__(self, sch: Schedule) -> None:
        self.roles = {
            block.name_hint: block.annotations[blocks.ROLE]
            for block in all_blocks(sch)
            if blocks.ROLE in block.annotations
        }
        self.loads, self.products = self.with_role(blocks.LOAD), self.with_role(blocks.PRODUCT)
        self.elementwise = [name for name in self.roles if name not in (*self.loads, *self.products)]
        self.results = self.with_role(blocks.RESULT)
        self.left, self.right = (
            {product: writer(sch, operands(sch, product)[side].source) for product in self.products} for side in (0, 1)
        )
        self.in_scans = blocks_in_scans(sch)
        self.reads = {name: {load.source for load in find(block_of(sch, name), TensorLoad)} for name in self.roles}
        self.writes = {name: written(sch, name) for name in self.roles}

    def with_role(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def computed_operands(self) -> list[str]:
        """The blocks other than loads whose tile a product multiplies."""
        return [name for name in self.elementwise if name in (*self.left.values(), *self.right.values())]

    def readers(self, name: str) -> list[str]:
        """The other blocks that read what this one writes."""
        return [other for other in self.roles if other != name and self.writes[name] in self.reads[other]]

    def fed_by(self, sources: Collection[str]) -> set[str]:
        """The blocks that write what those write, or what is computed from that, in any step."""
        tiles = {self.writes[name] for name in sources}
        while more := {self.writes[name] for name in self.roles if self.reads[name] & tiles} - tiles:
            tiles |= more
        return {name for name in self.roles if self.writes[name] in tiles}

    @property
    def prologue(self) -> list[str]:
        """The elementwise blocks that work on the tiles which a scan loads, and on no product's sums."""
        names = self.fed_by([load for load in self.loads if load in self.in_scans]) - self.fed_by(self.products)
        return [name for name in self.elementwise if name in names]

    @property
    def epilogue(self) -> list[str]:
        """All from the ACCUMULATED sums on."""
        return self.elementwise[self.elementwise.index(only(self.with_role(blocks.ACCUMULATED), "finished sum")) :]


def only(found: list, what: str) -> str:
    if len(found) != 1:
        raise ValueError(f"this schedule needs a definition with one {what}, and this one has {len(found)}")
    return found[0]


def tile_block(sch: Schedule) -> SBlockRV:
    return only(list(sch.get_child_blocks(sch.get_sblock("root"))), "`tiles`, around all its other blocks")


def grid_loops(sch: Schedule) -> list[LoopRV]:
    return list(sch.get_loops(tile_block(sch)))


def all_blocks(sch: Schedule) -> list[SBlock]:
    return find(sch.get(tile_block(sch)), SBlock)[1:]


def all_scans(sch: Schedule) -> list[For]:
    """Outer ones first."""
    return [loop for loop in find(sch.get(tile_block(sch)), For) if blocks.SCAN in loop.annotations]


def blocks_in_scans(sch: Schedule) -> set[str]:
    return {block.name_hint for scan in all_scans(sch) for block in find(scan, SBlock)}


def main_loops(sch: Schedule) -> list[LoopRV]:
    """The loops of the scans that have no scan inside them."""
    innermost = (
        scan for scan in all_scans(sch) if sum(blocks.SCAN in loop.annotations for loop in find(scan, For)) == 1
    )
    return [sch.get_loops(scan.body.block.name_hint)[-1] for scan in innermost]


def block_of(sch: Schedule, name: str) -> SBlock:
    return sch.get(sch.get_sblock(name))


def role_of(sch: Schedule, name: str) -> str:
    return block_of(sch, name).annotations[blocks.ROLE]


def written(sch: Schedule, name: str) -> Buffer:
    return block_of(sch, name).writes[0].source


def writer(sch: Schedule, tile: Buffer) -> str:
    """The first block that writes the tile."""
    for block in all_blocks(sch):
        if blocks.ROLE in block.annotations and block.writes[0].source.same_as(tile):
            return block.name_hint
    raise ValueError(f"{tile.name} is read as a tile, but no block writes it: load it first")


def value_of(sch: Schedule, name: str) -> Expr:
    return find(block_of(sch, name).body, BufferStore)[-1].value


def operands(sch: Schedule, product: str | SBlockRV) -> list[TensorLoad]:
    """The elements of the left and the right operand that a product multiplies."""
    block = block_of(sch, product) if isinstance(product, str) else sch.get(product)
    left, right = block.body.value.b.a, block.body.value.b.b  # of sum + left * right
    return [find(factor, TensorLoad)[0] for factor in (left, right)]


def operand_dtypes(sch: Schedule, product: str) -> tuple[str, str]:
    """What the operands' elements stand for. The tiles of 8-bit floats are of uint8."""
    left, right = block_of(sch, product).annotations[blocks.OPERAND_DTYPES]
    return str(left), str(right)


def read_index(sch: Schedule, name: str, buffer: Buffer) -> int:
    return next(n for n, region in enumerate(block_of(sch, name).reads) if region.source.same_as(buffer))


def copied_tile(sch: Schedule, name: str) -> Buffer | None:
    """The buffer that this block only copies."""
    value = value_of(sch, name)
    return value.source if isinstance(value, TensorLoad) else None


def place_buffers(sch: Schedule, shared: Collection[str] = ()) -> None:
    """Loaded tiles, and those that the blocks in `shared` write, go to shared memory. All else is in registers."""
    placed = set()
    for block in all_blocks(sch):
        role = block.annotations.get(blocks.ROLE)
        if role not in (None, blocks.STORE, blocks.ADD) and block.writes[0].source not in placed:
            placed.add(block.writes[0].source)
            in_shared = role == blocks.LOAD or block.name_hint in shared
            sch.set_scope(block.name_hint, 0, SHARED if in_shared else LOCAL)
