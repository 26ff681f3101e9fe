"""Moves to and from global memory: whole vectors, cp.async, and copies by way of registers.

A vector's bounds are tested at its first element only. That is safe because the operators make rows whole, aligned
vectors, and a nest marked FALLBACK tests for that at run time. TVM's own vectorizer is of no use here: it gives up on a
guard that mentions the index.
"""

from tvm import tirx
from tvm.ir import Expr, TensorLoad
from tvm.script import tirx as T
from tvm.tirx import Buffer, BufferStore, Evaluate, For, ForKind, IfThenElse, Stmt

from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering import marks
from tir_kernels.lowering.addresses import Addresses
from tir_kernels.lowering.ir import (
    accesses,
    buffers,
    conjuncts,
    find,
    is_call,
    item_bytes,
    like,
    mark,
    rebuilt,
    rewrite,
    rewrite_marked,
    sequence,
    substitute,
    when,
)
from tir_kernels.lowering.launch import Launch


def split_register_copies(body: Stmt, launch: Launch) -> Stmt:
    """Splits each copy through registers into a fetch from global memory and a deposit into shared memory.

    The pipeline puts a step's arithmetic between the two, to hide the fetch's latency. So any cast or other transform
    belongs to the deposit: in the fetch it would wait for the data at once.
    """

    def split(nest: For) -> Stmt:
        if mark(nest, marks.COPY) != marks.THROUGH_REGISTERS:
            return nest
        loops, (store,), (load,) = find(nest, For), find(nest, BufferStore), accesses(nest, "global")
        staging, at = like(load.source, [loop.extent for loop in loops], LOCAL), [loop.loop_var for loop in loops]
        inside, value, zero = store.value.args
        fetch = BufferStore(staging, tirx.if_then_else(inside, load, tirx.const(0, staging.dtype)), at)
        value = rewrite(value, TensorLoad, lambda _: staging[tuple(at)])
        if not isinstance(value, TensorLoad | tirx.Cast):  # any other transform may not take zero to zero
            value = tirx.Select(inside, value, zero)
        deposit = BufferStore(store.buffer, value, store.indices)

        def half(statement: Stmt, name: str) -> Stmt:
            return rebuilt(rewrite(nest, BufferStore, lambda _: statement), **{marks.COPY: name})

        return sequence([half(fetch, marks.FETCH), half(deposit, marks.DEPOSIT)])

    return rewrite_marked(body, marks.COPY, split)


def add_fallbacks(body: Stmt, launch: Launch) -> Stmt:
    def scalar(loop: For) -> For:
        return rebuilt(loop, kind=ForKind.SERIAL, disable_unroll=True)

    def branch(nest: For) -> Stmt:
        (target,), width = buffers(nest, "global", BufferStore), int(find(nest, For)[-1].extent)
        return IfThenElse(whole_rows(target, width), nest, rewrite(nest, For, scalar))

    return rewrite_marked(body, marks.FALLBACK, branch)


def whole_rows(buffer: Buffer, width: int) -> Expr:
    """Whether the rows of `buffer` are made of aligned vectors, each wholly inside or outside its edge."""
    odd = buffer.shape[-1]
    for size, stride in zip(buffer.shape[:-1], buffer.strides[:-1], strict=True):
        odd |= tirx.Select(size > 1, stride, T.int64(0))
    start = T.reinterpret("uint64", buffer.data) & T.uint64(width * item_bytes(buffer) - 1)
    return tirx.all(odd & T.int64(width - 1) == 0, start == T.uint64(0))


def lower_vectors(body: Stmt, launch: Launch) -> Stmt:
    addresses = Addresses(body, launch)

    def asynchronous(nest: For) -> Stmt:
        if mark(nest, marks.COPY) != marks.ASYNC:
            return nest
        fill = not mark(nest, marks.UNFILLED)
        return rewrite(nest, For, lambda loop: Vector(loop, addresses).copy_async(fill) if is_vector(loop) else loop)

    body = rewrite_marked(body, marks.COPY, asynchronous)
    return rewrite(body, For, lambda loop: Vector(loop, addresses).move() if is_vector(loop) else loop)


def is_vector(loop: For) -> bool:
    return loop.kind == ForKind.VECTORIZED


class Vector:
    """A vectorized loop around one store."""

    def __init__(self, loop: For, addresses: Addresses) -> None:
        self.loop, self.addresses, self.lanes = loop, addresses, int(loop.extent)
        self.conditions: list[Expr] = []
        self.store = loop.body
        while isinstance(self.store, IfThenElse):
            self.conditions += self.tests(self.store.condition)
            self.store = self.store.then_case

    def first(self, node: Expr) -> Expr:
        return substitute(node, {self.loop.loop_var: 0})

    def tests(self, condition: Expr) -> list[Expr]:
        return [self.addresses.test(test) for test in conjuncts(self.first(condition))]

    def whole(self, buffer: Buffer, indices: list[Expr]) -> list[Expr]:
        *outer, last = (self.addresses.simplify(self.first(index)) for index in indices)
        return [*outer, self.ramp(last)]

    def ramp(self, first: Expr) -> Expr:
        return tirx.Ramp(first, 1, self.lanes) if self.lanes > 1 else first

    def view(self, access: TensorLoad) -> tuple[Stmt, Buffer]:
        """A buffer that starts at the vector: the code generator moves vectors only if it sees their alignment."""
        view = like(access.source, [self.lanes])
        return tirx.DeclBuffer(view, data=self.addresses.pointer(self.first(access))), view

    def copy_async(self, fill: bool) -> Stmt:
        """The guard becomes the instruction's zero-fill: under a branch, NVRTC works the address out anew each time."""
        inside, source, _ = self.store.value.args
        size = self.lanes * item_bytes(source.source)
        indices = [self.addresses.simplify(self.first(index)) for index in self.store.indices]
        target, pointer = T.address_of(self.store.buffer[tuple(indices)]), self.addresses.pointer(self.first(source))
        instruction = T.ptx[f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B"]
        tests = self.tests(inside)
        conditions = [*self.conditions, *([] if fill else [tests.pop(0)])]
        predicate = {"pred": tirx.all(*conditions)} if conditions else {}
        return Evaluate(instruction(target, pointer, size, T.ptx.pred(tirx.Not(tirx.all(*tests))), **predicate))

    def move(self) -> Stmt:
        store, zero = self.store, T.int32(0)
        if store.buffer.scope() == "global":
            declaration, view = self.view(store.buffer[tuple(store.indices)])
            return when(self.conditions, sequence([declaration, BufferStore(view, self.value(), [self.ramp(zero)])]))
        at = self.whole(store.buffer, store.indices)
        if is_call(store.value, "if_then_else"):
            inside, source, fill = store.value.args
            declaration, view = self.view(source)
            clear = BufferStore(store.buffer, tirx.Broadcast(fill, self.lanes) if self.lanes > 1 else fill, at)
            fetch = BufferStore(store.buffer, tirx.BufferLoad(view, [self.ramp(zero)]), at)
            return sequence([clear, declaration, when([*self.conditions, *self.tests(inside)], fetch)])
        if isinstance(store.value, TensorLoad | tirx.Cast) and (plain := self.value()) is not None:
            return when(self.conditions, BufferStore(store.buffer, plain, at))
        # Arithmetic is done element by element, and only its results move as a vector.
        results = like(store.buffer, [self.lanes], LOCAL)
        work = rebuilt(self.loop, BufferStore(results, store.value, [self.loop.loop_var]), ForKind.UNROLLED)
        moved = BufferStore(store.buffer, tirx.BufferLoad(results, [self.ramp(zero)]), at)
        return when(self.conditions, sequence([work, moved]))

    def value(self) -> Expr | None:
        """The stored value as a vector, if it is a plain load or a pair that one instruction rounds."""
        value = self.store.value
        load = value.value if isinstance(value, tirx.Cast) and self.lanes == 2 else value
        if not isinstance(load, TensorLoad):
            return None
        vector = tirx.BufferLoad(load.source, self.whole(load.source, load.indices))
        return vector if load is value else tirx.Cast(f"{self.store.buffer.dtype}x2", vector)
