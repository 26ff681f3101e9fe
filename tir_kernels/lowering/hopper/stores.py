"""Stores by TMA. Each warp sends its 16 rows through a few panels of its own, so no warp waits for another."""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, For, ForKind, IfThenElse, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import SHARED, WARP
from tir_kernels.lowering import marks
from tir_kernels.lowering.copies import whole_rows
from tir_kernels.lowering.hopper.places import address
from tir_kernels.lowering.hopper.program import Code, run, unit
from tir_kernels.lowering.hopper.tensor_maps import Box, TensorMaps
from tir_kernels.lowering.ir import (
    buffers,
    find,
    item_bytes,
    mark,
    rebuilt,
    reindex,
    sequence,
    statements,
    substitute,
    unrolled,
    when,
)
from tir_kernels.lowering.launch import Launch

STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.tile.bulk_group"
ADD = "cp.reduce.async.bulk.tensor.{}d.global.shared::cta.add.tile.bulk_group"
ROWS = 16


def finish() -> Stmt:
    """Shared memory has to last until it has been read."""
    return run([T.ptx.cp.async_.bulk.wait_group.read(0)])


def sent_tile(nest: For) -> tuple[Buffer, tuple[int, str]]:
    """The tile that a nest sends, and the columns and dtype of its panels."""
    (tile,) = buffers(nest, SHARED)
    return tile, (int(find(nest, For)[-1].extent), str(tile.dtype))


def lower_stores(body: Stmt, launch: Launch, maps: TensorMaps) -> tuple[Stmt, list[Buffer]]:
    """A store and the statement before it, which writes its tile, are both loops over panels. They become one.

    Also gives the buffers of panels. Nests with panels of one shape share a buffer, and take its slots in turn. So
    the last send from a slot is at least as many sends ago as there are slots, whatever was sent from other buffers.
    """
    warp, slots = launch.digit(WARP, launch.threads // WARP), {}
    for nest in (loop for loop in find(body, For) if mark(loop, marks.OUTGOING)):
        _, panel = sent_tile(nest)
        most = min(int(mark(nest, marks.OUTGOING)), int(nest.extent))
        slots[panel] = math.gcd(slots.get(panel, 0), most, int(nest.extent))
    staging = {
        (cols, dtype): tirx.decl_buffer(
            [launch.threads // WARP, count, ROWS, cols], dtype, "outgoing", scope=SHARED, layout=None
        )
        for (cols, dtype), count in slots.items()
    }

    def by_panels(writing: For, sending: For) -> Iterator[Stmt]:
        tile, panel = sent_tile(sending)
        (cols, _), count = panel, slots[panel]
        for n, (write, send) in enumerate(zip(unrolled(writing), unrolled(sending), strict=True)):
            moves = {tile: (staging[panel], lambda at, n=n: [warp, n % count, at[0] % ROWS, at[1] % cols])}
            free = [T.ptx.cp.async_.bulk.wait_group.read(count - 1), T.cuda.warp_sync()]
            yield unit([*free, reindex(write, moves), *send_panel(reindex(send, moves), launch, maps)])

    def lower(root: Stmt) -> Stmt:
        done: list[Stmt] = []
        for stmt in statements(root):
            if mark(stmt, marks.OUTGOING):
                done += by_panels(done.pop(), stmt)
            else:
                done.append(rebuilt(stmt, lower(stmt.body)) if mark(stmt, SCAN) else stmt)
        return sequence(done)

    return lower(body), list(staging.values())


def send_panel(down: For, launch: Launch, maps: TensorMaps) -> Code:
    """TMA needs aligned rows. Others are written element by element. The operators align all that is added to."""
    across = down.body
    i, j, cols, store = down.loop_var, across.loop_var, int(across.extent), across.body.then_case
    box = Box(ROWS, cols, cols * item_bytes(store.buffer))
    operands = maps.operands(store.buffer[tuple(store.indices)], across.body.condition, i, j, box)
    adds = isinstance(store.value, tirx.Add)
    name, element = (ADD, store.value.b) if adds else (STORE, store.value)
    copy = substitute(T.ptx[name.format(len(operands) - 1)](*operands, address(element)), {i: 0, j: 0})
    # The first lane, because only the thread that committed a group can wait for it.
    bulk = when([launch.digit(1, WARP) < 1], run([copy, T.ptx.cp.async_.bulk.commit_group()]))
    n = T.int32()
    number = n * WARP + launch.digit(1, WARP)
    scalar = substitute(across.body, {i: number // cols, j: number % cols})
    one_by_one = For(n, 0, ROWS * cols // WARP, ForKind.SERIAL, scalar, None, {"disable_unroll": True})
    send = bulk if adds else IfThenElse(whole_rows(store.buffer, 16 // item_bytes(store.buffer)), bulk, one_by_one)
    # Without the last one ptxas takes the loop over tiles for divergent, and stops using uniform registers.
    return [T.ptx.fence.proxy.async_.shared__cta(), T.cuda.warp_sync(), send, T.cuda.warp_sync()]
