"""The consumers' program. wgmma is asynchronous, so a product runs on until something needs its registers or tiles.

Every fence, wait, barrier and release follows from what the statements read and write.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, BufferStore, Evaluate, For, ForKind, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import GROUP, LOCAL, SHARED
from tir_kernels.lowering import barriers, marks
from tir_kernels.lowering.hopper.order import STEADY, look_up_late
from tir_kernels.lowering.hopper.program import Code, is_load, reads, run, unit, writes
from tir_kernels.lowering.hopper.rings import Ring, Rings
from tir_kernels.lowering.ir import (
    buffers,
    find,
    item_bytes,
    mark,
    rebuilt,
    rewrite,
    shape_of,
    statements,
    unsigned,
    when,
)
from tir_kernels.lowering.launch import Launch

# TVM's own `noop_barrier` takes its register by value, so it does not order the register's later uses.
PIN = '__forceinline__ __device__ void pin_{0}(void* x) {{ asm volatile("" : "+{0}"(*({1}*)x) :: "memory"); }}\n'
ALL, FIRST_TURN = 1, 2  # named barriers; 0 is the whole block's


def consume(body: Stmt, launch: Launch, rings: Rings, managed: list[Buffer]) -> tuple[Code, Stmt]:
    """Gives the code that runs once, and that for each tile. The `managed` buffers have their own synchronization."""
    consumer = Consumer(body, launch, rings, managed)
    tile = unit([*consumer.lower(statements(body)), *consumer.wait(0)], **{SCAN: 1, marks.RINGS: managed})
    tile = barriers.insert_barriers(tile, Buffer.same_as).body
    meet = Evaluate(T.ptx.bar.sync(unsigned(ALL), unsigned(launch.threads)))
    tile = rewrite(tile, Evaluate, lambda stmt: meet if barriers.is_instruction(stmt, barriers.barrier()) else stmt)
    if not any(mark(loop, marks.TURNS) for loop in find(body, For)):
        return [], tile
    # Ping-pong: each warpgroup waits for the one before it to pass the turn, so the last one has to start the round.
    return [when([consumer.group == consumer.groups - 1], run([consumer.pass_turn()]))], tile


def pin(touched: Collection[Buffer]) -> Code:
    """Keeps NVRTC from moving work on these registers across an asynchronous instruction."""
    code: Code = []
    for buffer in sorted((buffer for buffer in touched if buffer.scope() == LOCAL), key=lambda buffer: buffer.name):
        letter, name = ("f", "float") if buffer.dtype == "float32" else ("r", "unsigned")
        n, shape, step = T.int32(), shape_of(buffer), 4 // item_bytes(buffer)
        at = [n * step // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
        call = T.cuda.func_call(f"pin_{letter}", T.address_of(buffer[tuple(at)]), source_code=PIN.format(letter, name))
        code.append(For(n, 0, math.prod(shape) // step, ForKind.UNROLLED, Evaluate(call)))
    return code


@dataclass
class Product:
    """A group of wgmma that may still be running, and the rings whose slots are free once it has ended."""

    reads: set[Buffer]
    writes: set[Buffer]
    releases: list[Ring] = field(default_factory=list)


class Consumer:
    def __init__(self, body: Stmt, launch: Launch, rings: Rings, managed: list[Buffer]) -> None:
        self.rings, self.groups = rings, launch.threads // GROUP
        self.group = launch.digit(GROUP, self.groups)
        self.running: list[Product] = []
        self.counters = {ring.state for ring in rings.all}
        products = [loop for loop in find(body, For) if mark(loop, marks.PRODUCT)]
        self.multiplied = set(buffers(products, SHARED))
        self.passed = self.multiplied - set(managed)  # tiles that threads write for a product

    def lower(self, program: list[Stmt], turns: bool = False) -> Code:
        code: Code = []
        products = [n for n, stmt in enumerate(program) if mark(stmt, marks.PRODUCT)]
        for n, stmt in enumerate(program):
            if is_load(stmt):
                code += self.rings.filled_by(stmt).receive(self.multiplied)
            elif mark(stmt, marks.LOOK_UP):  # the producer's business
                continue
            elif mark(stmt, SCAN):
                code += [] if mark(stmt, STEADY) else self.wait(0)
                running = len(self.running)  # an iteration must end with as many products running as it began with
                body = self.lower(look_up_late(statements(stmt.body)), bool(mark(stmt, marks.TURNS)))
                code.append(rebuilt(stmt, run([*body, *self.wait(running)])))
            elif n in products:
                if turns and n == products[0]:
                    code.append(self.await_turn())
                code += [*self.wait_for(stmt), self.issue(stmt)]
                if turns and n == products[-1]:
                    code.append(self.pass_turn())
            else:
                code += [*self.wait_for(stmt), stmt]
                if self.passed.intersection(buffers(stmt, SHARED, BufferStore)):
                    code.append(T.ptx.fence.proxy.async_.shared__cta())
            for ring in self.rings.all:
                if is_last_reader(program, n, set(ring.tiles.values())):
                    code += self.release(ring)
        return code

    def await_turn(self) -> Expr:
        return T.ptx.bar.sync(unsigned(FIRST_TURN + self.group), unsigned(2 * GROUP))

    def pass_turn(self) -> Expr:
        return T.ptx.bar.arrive(unsigned(FIRST_TURN + (self.group + 1) % self.groups), unsigned(2 * GROUP))

    def issue(self, product: For) -> Stmt:
        touched = reads(product) - self.counters
        self.running.append(Product(touched, writes(product)))
        wgmma = T.ptx.wgmma
        return unit([*pin(touched), wgmma.fence.sync.aligned(), product, wgmma.commit_group.sync.aligned()])

    def release(self, ring: Ring) -> Code:
        users = [product for product in self.running if product.reads.intersection(ring.tiles.values())]
        if users:
            users[-1].releases.append(ring)
        return [] if users else [T.cuda.warp_sync(), *ring.release()]

    def wait_for(self, stmt: Stmt) -> Code:
        read, written = reads(stmt), writes(stmt)
        if mark(stmt, marks.PRODUCT):  # the hardware orders products into one accumulator
            read, written = read - written, set()
        clashes = [bool(read & product.writes or written & product.reads) for product in reversed(self.running)]
        return self.wait(clashes.index(True)) if any(clashes) else []

    def wait(self, keep: int) -> Code:
        """Waits for all but the newest `keep` products, and releases the slots that they were reading."""
        ended = self.running[: max(len(self.running) - keep, 0)]
        if not ended:
            return []
        del self.running[: len(ended)]
        busy = {buffer for product in self.running for buffer in product.writes}
        code: Code = [T.ptx.wgmma.wait_group.sync.aligned(keep)]
        code += pin({buffer for product in ended for buffer in product.reads} - busy)
        # A product reads its tiles until this wait, so `insert_barriers` has to count the wait as a read of them.
        tiles = [buffer for product in ended for buffer in product.reads & self.passed]
        releases = [part for product in ended for ring in product.releases for part in ring.release()]
        return [unit(code, **{marks.READS: tiles}), *releases]


def is_last_reader(program: list[Stmt], place: int, tiles: set[Buffer]) -> bool:
    """Whether the statement at `place` is the last to read what an earlier load in `program` put into the tiles."""
    fills = [n for n, stmt in enumerate(program) if writes(stmt) & tiles]
    start = max((n for n in fills if n <= place), default=None)
    if start is None or start == place or not is_load(program[start]):
        return False
    end = min((n for n in fills if n > place), default=len(program))
    return place == max(n for n in range(start + 1, end) if reads(program[n]) & tiles)
