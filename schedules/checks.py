"""What has to hold once a GPU schedule has ended. The lowering relies on it, and would build a wrong kernel."""

from tvm import s_tir, tirx
from tvm.s_tir import SBlock, Schedule
from tvm.tirx import For, Stmt

from tir_kernels.definitions.blocks import ADD, ROLE, STORE
from tir_kernels.intrinsics.warp import THREADS
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, mark, statements
from tir_kernels.schedules.roles import all_blocks, grid_loops, tile_block

TAKEN = THREADS, marks.RING, marks.OUTGOING  # a block's elements are dealt to threads, or TMA moves them


def check_complete(sch: Schedule) -> None:
    if not all(mark(sch.get(loop), marks.GRID) for loop in grid_loops(sch)):
        raise ValueError("the schedule does not deal the tiles out to thread blocks: call `launch`")
    for block in all_blocks(sch):
        if block.annotations.get(ROLE, STORE) not in (STORE, ADD) and block.writes[0].source.scope() == "global":
            raise ValueError(f"the schedule gives the tile of {block.name_hint} no memory: call `place_buffers`")
    used = {key for loop in find(sch.get(tile_block(sch)), For) for key in loop.annotations}
    if used & {marks.OUTGOING, marks.PRODUCT} and marks.RING not in used:
        raise ValueError("wgmma and stores by TMA need a kernel that loads at least one tile by TMA")
    if untaken := blocks_not_taken(sch.get(tile_block(sch)).body):
        listed = ", ".join(f"{block.name_hint} (a {block.annotations.get(ROLE, 'copy')})" for block in untaken)
        raise ValueError(f"no step of the schedule took these blocks, so no thread would run them in order: {listed}")


def blocks_not_taken(root: Stmt) -> list[SBlock]:
    found: list[SBlock] = []
    for stmt in statements(root):
        if isinstance(stmt, For) and not any(mark(stmt, key) for key in TAKEN):
            found += blocks_not_taken(stmt.body)
        elif isinstance(stmt, s_tir.SBlockRealize):
            inner_loops = find(stmt.block.body, For)
            if not inner_loops and find(stmt.block.body, tirx.BufferStore):
                found.append(stmt.block)
            else:  # a scan's step, or an intrinsic, which deals out its own elements
                found += blocks_not_taken(stmt.block.body)
    return found
