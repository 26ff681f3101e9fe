"""Finding a definition's blocks by what they do, and placing the buffers that they write."""

from collections.abc import Collection

from tvm.ir import TensorLoad
from tvm.s_tir import SBlock, Schedule
from tvm.tirx import Buffer, BufferStore

from tir_kernels.definitions.blocks import ADD, LOAD, ROLE, STORE
from tir_kernels.intrinsics.warp import LOCAL, SHARED
from tir_kernels.lowering.ir import find


def all_blocks(sch: Schedule) -> list[SBlock]:
    return find(sch.get(sch.get_sblock("tile")), SBlock)[1:]


def named(sch: Schedule, *roles: str) -> list[str]:
    """In the order in which they run."""
    return [block.name_hint for block in all_blocks(sch) if block.annotations.get(ROLE) in roles]


def block_of(sch: Schedule, name: str) -> SBlock:
    return sch.get(sch.get_sblock(name))


def written(sch: Schedule, name: str) -> Buffer:
    return block_of(sch, name).writes[0].source


def value_of(sch: Schedule, name: str) -> object:
    return find(block_of(sch, name).body, BufferStore)[-1].value


def read_index(sch: Schedule, name: str, buffer: Buffer) -> int:
    return next(n for n, region in enumerate(block_of(sch, name).reads) if region.source.same_as(buffer))


def copied_tile(sch: Schedule, name: str) -> Buffer | None:
    """The buffer that this block only copies."""
    value = value_of(sch, name)
    return value.source if isinstance(value, TensorLoad) else None


def place_buffers(sch: Schedule, shared: Collection[str] = ()) -> None:
    """Loaded tiles, and those that the named blocks write, go to shared memory. All else is in registers."""
    placed, in_shared = set(), {*named(sch, LOAD), *shared}
    for block in all_blocks(sch):
        if block.annotations.get(ROLE, STORE) not in (STORE, ADD) and block.writes[0].source not in placed:
            placed.add(block.writes[0].source)
            sch.set_scope(block.name_hint, 0, SHARED if block.name_hint in in_shared else LOCAL)
