"""Loads by TMA, through rings of tiles. Each slot has two mbarriers: one says that it is full, the other empty."""

import math
from itertools import groupby, product

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, Buffer, BufferStore, For, ForKind, Stmt
from tvm_ffi import structural_equal

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import GROUP, LOCAL, SHARED, WARP
from tir_kernels.lowering import marks
from tir_kernels.lowering.barriers import commit, wait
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
        self.gathered = writes(sequence(nest for nest in statements(load.body) if mark(nest, marks.GATHER)))
        self.gathers = bool(self.gathered)
        self.sharers = max(grid.sharers(nest) for nest in statements(load.body))
        # One thread would take longer to find and start a tile's many small boxes than the consumers take to use it.
        self.issuers = 1 if grid.gathers else math.gcd(GROUP // WARP, *map(self.runs, statements(load.body)))

    def box_of(self, nest: For) -> Box:
        """Rows that are not evenly spaced in their tensor, as in a paged cache, take a box for each run that is."""
        (*_, down, across), (store,) = find(nest, For), find(nest, BufferStore)
        rows, cols = int(down.extent) // self.grid.sharers(nest), int(across.extent)
        if not (panel := panel_of(store.buffer)):
            return Box(rows, cols, 0) if cols <= LONGEST_BOX else Box(1, math.gcd(cols, LONGEST_BOX), 0)
        box = Box(rows, panel, panel * item_bytes(store.buffer), to_tf32=bool(mark(nest, marks.TF32)))
        return self.maps.longest_run(store.value.args[1], down.loop_var, across.loop_var, box, SHORTEST_RUN)

    def runs(self, nest: For) -> int:
        box, rows = self.box_of(nest), int(find(nest, For)[-2].extent) // self.grid.sharers(nest)
        return rows // box.rows if box.swizzle else 1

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

    def receive(self, multiplied: set[Buffer]) -> Code:
        """A consumer's `take`. cp.async writes through the generic proxy, and wgmma reads through the async one."""
        needs_fence = any(self.tiles[tile] in multiplied for tile in self.gathered)
        return [*self.take(FULL), *([T.ptx.fence.proxy.async_.shared__cta()] if needs_fence else [])]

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
        """Each issuer starts its share of the boxes. Bytes may arrive before the first has announced them all.

        TMA cannot gather. So each of the producer's threads copies its share of such tiles, and arrives once it lands.
        """
        gathers = [rebuilt(nest, **{marks.RING: 0}) for nest in statements(load.body) if mark(nest, marks.GATHER)]
        boxed = [nest for nest in statements(load.body) if not mark(nest, marks.GATHER)]
        full = self.barrier(FULL, self.slot)
        expected = T.uint32(sum(size_bytes(tile) for tile in self.tiles if tile not in self.gathered))
        announce = T.ptx.mbarrier.arrive.expect_tx.shared.b64(full, expected)
        if self.issuers > 1:
            announce = when([self.grid.issuer == 0], run([announce]))
        look_ups, copies = read_ahead(sequence(map(self.boxes, boxed)))
        if not gathers:
            return [*look_ups, *self.take(EMPTY), announce, copies]
        arrival = T.ptx["cp.async.mbarrier.arrive.noinc.shared.b64"](full)
        return [*look_ups, *self.take(EMPTY), self.grid.by_issuers([announce, copies]), *gathers, arrival]

    def boxes(self, nest: For) -> Stmt:
        """A box for each panel and run. Blocks that want the same tile each fetch some of its rows for all."""
        (*lead, down, across), (store,), sharers = find(nest, For), find(nest, BufferStore), self.grid.sharers(nest)
        (inside, source, _), box = store.value.args, self.box_of(nest)
        rows, cols, i, j = int(down.extent) // sharers, int(across.extent), down.loop_var, across.loop_var
        arguments = [self.barrier(FULL, self.slot), *([T.uint16(2**sharers - 1)] if sharers > 1 else [])]
        within, along = self.maps.index_below(box.rows), self.maps.index_below(box.cols)
        share, code = rows // self.issuers, []
        top = self.grid.rank * rows if sharers > 1 else 0
        if self.issuers > 1:
            top += self.grid.issuer * share
        for first, column in product(range(0, share, box.rows), range(0, cols, box.cols)):
            at = {i: top + first + within, j: column + along}
            operands = self.maps.operands(substitute(source, at), substitute(inside, at), within, along, box)
            name = LOAD.format(len(operands) - 1) + (".multicast::cluster" if sharers > 1 else "")
            copy = T.ptx[name](address(substitute(store.buffer[tuple(store.indices)], at)), *operands, *arguments)
            code.append(substitute(copy, {within: 0, along: 0}))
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
            for kind, count in ((FULL, 1 + GROUP * ring.gathers), (EMPTY, self.warps * ring.sharers))
        ]

    def reset(self) -> Code:
        return [BufferStore(ring.state, T.uint32(0), [count]) for ring in self.all for count in (TAKEN, RETURNED)]

    def by_its_fillers(self, ring: Ring, code: Code) -> Code:
        """A warp with no share of a ring must not wait for its slots either: nothing would wait for that warp."""
        if self.grid.gathers and not ring.gathers:
            return [self.grid.by_issuers(code)]
        return [when([self.grid.issuer < ring.issuers], run(code))] if ring.issuers < self.issuers else code

    def produce(self, body: Stmt) -> Stmt:
        """The producer's program: the loads, with the scans around them and the values that they need."""
        code: Code = []
        for stmt in statements(body):
            if is_load(stmt):
                ring = self.filled_by(stmt)
                code += self.by_its_fillers(ring, ring.fill(stmt))
            elif mark(stmt, SCAN):
                code.append(rebuilt(stmt, self.produce(stmt.body)))
            elif isinstance(stmt, Bind) or mark(stmt, marks.LOOK_UP):
                code.append(stmt)
        return run(code)

    def drain(self) -> Code:
        """A block must outlive the last arrivals of its cluster's other blocks, and a thread its cp.async."""
        shared = [ring for ring in self.all if ring.sharers > 1]
        code = [part for ring in shared for part in self.by_its_fillers(ring, ring.take(EMPTY) * ring.slots)]
        return [*code, commit(), wait(0)] if any(ring.gathers for ring in self.all) else code
