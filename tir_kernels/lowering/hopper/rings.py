"""Loads by TMA, through rings of tiles. Each slot has two mbarriers: one says that it is full, the other empty."""

import math
from itertools import groupby

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, Buffer, BufferStore, For, ForKind, Stmt
from tvm_ffi import structural_equal

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import GROUP, LOCAL, SHARED, WARP
from tir_kernels.lowering import marks
from tir_kernels.lowering.hopper.persistent import Grid
from tir_kernels.lowering.hopper.places import address
from tir_kernels.lowering.hopper.program import Code, is_load, run, unit, writes
from tir_kernels.lowering.hopper.tensor_maps import Box, TensorMaps
from tir_kernels.lowering.ir import (
    buffers,
    find,
    is_call,
    item_bytes,
    like,
    mark,
    rebuilt,
    reindex,
    rewrite,
    sequence,
    shape_of,
    size_bytes,
    statements,
    substitute,
    unsigned,
    when,
)
from tir_kernels.lowering.launch import Launch
from tir_kernels.lowering.shared import panel_of
from tir_kernels.specs.kernel import LINE

LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
LONGEST_BOX = 256
SHORTEST_RUN = 16  # rows
FULL, EMPTY = 0, 1
TAKEN, RETURNED, SLOT = 0, 1, 2  # what a thread knows of a ring


def group_loads(body: Stmt) -> Stmt:
    """Neighbouring loads into rings of one length become one statement, and share their barriers."""
    done: list[Stmt] = []
    for slots, group in groupby(statements(body), lambda stmt: int(mark(stmt, marks.RING) or 0)):
        if slots:
            done.append(unit(group, **{marks.RING: slots}))
        else:
            done += [rebuilt(stmt, group_loads(stmt.body)) if mark(stmt, SCAN) else stmt for stmt in group]
    return sequence(done)


class Ring:
    def __init__(self, load: For, barriers: Buffer, first: int, launch: Launch, grid: Grid, maps: TensorMaps) -> None:
        self.slots, self.barriers, self.first = int(mark(load, marks.RING)), barriers, first
        self.launch, self.grid, self.maps = launch, grid, maps
        self.tiles = {tile: self.ring_of(tile) for tile in buffers(load, SHARED, BufferStore)}
        self.state = tirx.decl_buffer([3], "uint32", "ring", scope=LOCAL, layout=None)
        self.slot = self.state[SLOT].astype("int32")
        self.sharers = max(grid.sharers(nest) for nest in statements(load.body))
        # One thread would take longer to find and start a tile's many small boxes than the consumers take to use it.
        self.issuers = math.gcd(GROUP // WARP, *map(self.runs, statements(load.body)))

    def runs(self, nest: For) -> int:
        """Rows that are unevenly spaced in their tensor, as a paged cache's are, take a box for each even run."""
        (*_, down, across), (store,) = find(nest, For), find(nest, BufferStore)
        if not panel_of(store.buffer) or self.maps.is_box(store.value.args[1], down.loop_var, across.loop_var):
            return 1
        return int(down.extent) // self.grid.sharers(nest) // SHORTEST_RUN

    def ring_of(self, tile: Buffer) -> Buffer:
        """TMA writes only from the start of a line."""
        *lead, rows, cols = shape_of(tile)
        step = LINE // math.gcd(LINE, cols * item_bytes(tile))
        return like(tile, [self.slots, *lead, rows + -rows % step, cols])

    def barrier(self, kind: int, slot: Expr | int) -> Expr:
        return address(self.barriers[self.first + slot, kind])

    def take(self, kind: int) -> Code:
        """Step to the next slot and wait for it. A new barrier counts as having ended the odd phase."""
        taken, slots = self.state[TAKEN], unsigned(self.slots)
        phase = (T.truncdiv(taken, slots) + unsigned(kind)) & T.uint32(1)
        return [
            BufferStore(self.state, tirx.truncmod(taken, slots), [SLOT]),
            T.cuda.mbarrier_wait(self.barrier(kind, self.slot), phase.astype("int32")),
            BufferStore(self.state, taken + T.uint32(1), [TAKEN]),
        ]

    def release(self) -> Code:
        """Each warp tells the producer of every block that fills the slot."""
        returned, lane = self.state[RETURNED], self.launch.digit(1, WARP)
        empty = self.barrier(EMPTY, tirx.truncmod(returned, unsigned(self.slots)).astype("int32"))
        if self.sharers == 1:
            arrive: Code = [T.ptx.mbarrier.arrive.shared.b64(empty, pred=lane < 1)]
        else:
            remote = tirx.decl_buffer([1], "uint32", "remote", scope=LOCAL, layout=None)[0]
            arrive = [
                T.ptx.mapa.shared__cluster.u32(remote, empty, unsigned(lane % self.sharers)),
                T.ptx.mbarrier.arrive.shared__cluster.b64(remote, pred=lane < self.sharers),
            ]
        return [*arrive, BufferStore(self.state, returned + T.uint32(1), [RETURNED])]

    def fill(self, load: For) -> Code:
        """Each issuer starts its share of the boxes. Bytes may arrive before the first has announced them all."""
        expected = T.uint32(sum(map(size_bytes, self.tiles)))
        announce = T.ptx.mbarrier.arrive.expect_tx.shared.b64(self.barrier(FULL, self.slot), expected)
        if self.issuers > 1:
            announce = when([self.grid.issuer == 0], run([announce]))
        look_ups, copies = read_ahead(sequence(self.boxes(nest) for nest in statements(load.body)))
        return [*look_ups, *self.take(EMPTY), announce, copies]

    def boxes(self, nest: For) -> Stmt:
        """A box for each panel and run. Blocks that want the same tile each fetch some of its rows for all."""
        (*lead, down, across), (store,), sharers = find(nest, For), find(nest, BufferStore), self.grid.sharers(nest)
        (inside, source, _), panel = store.value.args, panel_of(store.buffer)
        rows, cols, i, j = int(down.extent) // sharers, int(across.extent), down.loop_var, across.loop_var
        if panel:
            box = Box(rows // self.runs(nest), panel, panel * item_bytes(store.buffer))
        else:
            box = Box(rows, cols, 0) if cols <= LONGEST_BOX else Box(1, math.gcd(cols, LONGEST_BOX), 0)
        arguments = [self.barrier(FULL, self.slot), *([T.uint16(2**sharers - 1)] if sharers > 1 else [])]
        within, share, code = self.maps.row_of(box), rows // self.issuers, []
        top = self.grid.rank * rows if sharers > 1 else 0
        if self.issuers > 1:
            top += self.grid.issuer * share
        for first in range(0, share, box.rows):
            row = {i: top + first + within}
            operands = self.maps.operands(substitute(source, row), substitute(inside, row), within, j, box)
            name = LOAD.format(len(operands) - 1) + (".multicast::cluster" if sharers > 1 else "")
            copy = T.ptx[name](address(substitute(store.buffer[tuple(store.indices)], row)), *operands, *arguments)
            code += [substitute(copy, {within: 0, j: column}) for column in range(0, cols, box.cols)]
        boxes = run(code)
        for loop in reversed(lead):
            boxes = For(loop.loop_var, 0, loop.extent, ForKind.UNROLLED, boxes)
        return boxes


def read_ahead(copies: Stmt) -> tuple[list[Stmt], Stmt]:
    """Takes the look-ups in tensors out of some copies' coordinates.

    No load may move across a copy or a wait. Left where they are they would run one after the other, and only once the
    slot is free. Ahead of the wait, they are all under way together.
    """
    if any(is_call(call, "if_then_else") for call in find(copies, Call)) or find(copies, For):
        return [], copies  # the look-ups depend on a guard or a loop
    binds: list[Bind] = []

    def bound(load: TensorLoad) -> Expr:
        if load.source.scope() != "global":
            return load
        if not (known := [bind for bind in binds if structural_equal(bind.value, load)]):
            binds.append(Bind(Var("looked_up", str(load.source.dtype)), load))
        return (known or binds)[-1].var

    copies = rewrite(copies, TensorLoad, bound)
    return list(binds), copies


class Rings:
    def __init__(self, body: Stmt, launch: Launch, grid: Grid, maps: TensorMaps) -> None:
        loads = [loop for loop in find(body, For) if is_load(loop) and is_load(statements(loop.body)[0])]
        loads = list({frozenset(writes(load)): load for load in loads}.values())  # a peeled step repeats its loads
        slots = [int(mark(load, marks.RING)) for load in loads]
        self.barriers = tirx.decl_buffer([sum(slots), 2], "uint64", "barriers", scope=SHARED, layout=None)
        self.all = [Ring(load, self.barriers, sum(slots[:n]), launch, grid, maps) for n, load in enumerate(loads)]
        self.buffers = [self.barriers, *(buffer for ring in self.all for buffer in ring.tiles.values())]
        self.warps, self.grid = launch.threads // WARP, grid
        self.issuers = max(ring.issuers for ring in self.all)

    def on_slots(self, body: Stmt) -> Stmt:
        """Every use of a loaded tile goes to the slot that was taken last."""
        pairs = [(ring, tile) for ring in self.all for tile in ring.tiles]
        return reindex(body, {tile: (ring.tiles[tile], lambda at, r=ring: [r.slot, *at]) for ring, tile in pairs})

    def filled_by(self, load: Stmt) -> Ring:
        return next(ring for ring in self.all if writes(load) & set(ring.tiles.values()))

    def initialize(self) -> Code:
        return [
            T.ptx.mbarrier.init.shared.b64(ring.barrier(kind, slot), T.uint32(count))
            for ring in self.all
            for slot in range(ring.slots)
            for kind, count in ((FULL, 1), (EMPTY, self.warps * ring.sharers))
        ]

    def reset(self) -> Code:
        return [BufferStore(ring.state, T.uint32(0), [count]) for ring in self.all for count in (TAKEN, RETURNED)]

    def produce(self, body: Stmt) -> Stmt:
        """The producer's program: the loads, with the scans around them and the values that they need."""
        code: Code = []
        for stmt in statements(body):
            if is_load(stmt):
                ring = self.filled_by(stmt)
                filling = ring.fill(stmt)
                # A warp with no share of a ring must not wait for its slots either: nothing would wait for that warp.
                is_shared = ring.issuers == self.issuers
                code += filling if is_shared else [when([self.grid.issuer < ring.issuers], run(filling))]
            elif mark(stmt, SCAN):
                code.append(rebuilt(stmt, self.produce(stmt.body)))
            elif isinstance(stmt, Bind):
                code.append(stmt)
        return run(code)

    def drain(self) -> Code:
        """A block must outlive the last arrivals of its cluster's other blocks."""
        return [part for ring in self.all if ring.sharers > 1 for part in ring.take(EMPTY) * ring.slots]
