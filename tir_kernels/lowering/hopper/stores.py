"""Stores by TMA. Each warp sends its 16 rows through a few panels of its own, so no warp waits for another."""

import math

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, BufferStore, For, ForKind, IfThenElse, Stmt

from tir_kernels.intrinsics.warp import SHARED, WARP
from tir_kernels.lowering import marks
from tir_kernels.lowering.copies import whole_rows
from tir_kernels.lowering.hopper.places import address
from tir_kernels.lowering.hopper.program import Code, run, unit
from tir_kernels.lowering.hopper.tensor_maps import Box, TensorMaps
from tir_kernels.lowering.ir import find, item_bytes, mark, reindex, sequence, statements, substitute, unrolled, when
from tir_kernels.lowering.launch import Launch

STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.tile.bulk_group"
ROWS = 16


def finish() -> Stmt:
    """Shared memory has to last until it has been read."""
    return run([T.ptx.cp.async_.bulk.wait_group.read(0)])


def lower_stores(body: Stmt, launch: Launch, maps: TensorMaps) -> tuple[Stmt, list[Buffer]]:
    """A store and the statement before it, which writes its tile, are both loops over panels. They become one.

    Also gives the buffers of panels.
    """
    done: list[Stmt] = []
    staging: dict[tuple[int, str], Buffer] = {}
    warp = launch.digit(WARP, launch.threads // WARP)
    nests = [stmt for stmt in statements(body) if mark(stmt, marks.OUTGOING)]
    slots = math.gcd(*(int(x) for nest in nests for x in (mark(nest, marks.OUTGOING), nest.extent)))
    for stmt in statements(body):
        if not mark(stmt, marks.OUTGOING):
            done.append(stmt)
            continue
        tile, cols = find(stmt, BufferStore)[0].value.source, int(find(stmt, For)[-1].extent)
        shape = [launch.threads // WARP, slots, ROWS, cols]
        fresh = tirx.decl_buffer(shape, tile.dtype, "outgoing", scope=SHARED, layout=None)
        panels = staging.setdefault((cols, str(tile.dtype)), fresh)
        for n, (write, send) in enumerate(zip(unrolled(done.pop()), unrolled(stmt), strict=True)):
            moves = {tile: (panels, lambda at, n=n, cols=cols: [warp, n % slots, at[0] % ROWS, at[1] % cols])}
            free = [T.ptx.cp.async_.bulk.wait_group.read(slots - 1), T.cuda.warp_sync()]
            done.append(unit([*free, reindex(write, moves), *send_panel(reindex(send, moves), launch, maps)]))
    return sequence(done), list(staging.values())


def send_panel(down: For, launch: Launch, maps: TensorMaps) -> Code:
    """TMA needs aligned rows. Others are written element by element."""
    across = down.body
    i, j, cols, store = down.loop_var, across.loop_var, int(across.extent), across.body.then_case
    box = Box(ROWS, cols, cols * item_bytes(store.buffer))
    operands = maps.operands(store.buffer[tuple(store.indices)], across.body.condition, i, j, box)
    copy = substitute(T.ptx[STORE.format(len(operands) - 1)](*operands, address(store.value)), {i: 0, j: 0})
    # The first lane, because only the thread that committed a group can wait for it.
    bulk = when([launch.digit(1, WARP) < 1], run([copy, T.ptx.cp.async_.bulk.commit_group()]))
    n = T.int32()
    element = n * WARP + launch.digit(1, WARP)
    scalar = substitute(across.body, {i: element // cols, j: element % cols})
    one_by_one = For(n, 0, ROWS * cols // WARP, ForKind.SERIAL, scalar, None, {"disable_unroll": True})
    send = IfThenElse(whole_rows(store.buffer, 16 // item_bytes(store.buffer)), bulk, one_by_one)
    # Without the last one ptxas takes the loop over tiles for divergent, and stops using uniform registers.
    return [T.ptx.fence.proxy.async_.shared__cta(), T.cuda.warp_sync(), send, T.cuda.warp_sync()]
