"""Addresses in global memory. Positions fit 32 bits; their products with strides need not."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, Buffer, BufferStore, Evaluate, For, ForKind, IfThenElse, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering import marks
from tir_kernels.lowering.invariants import invariant, opaque
from tir_kernels.lowering.ir import (
    Access,
    Moves,
    buffer_of,
    buffers,
    find,
    is_call,
    item_bytes,
    like,
    mark,
    mentions,
    partition,
    reindex,
    rewrite,
    rewrite_marked,
    sequence,
    when,
)
from tir_kernels.lowering.launch import Launch

# address + distance * stride. Were this plain C++, NVRTC would hoist every row's address out of the loop and spend two
# registers on each. The operators see to it that the stride fits 32 bits.
ROWS_DOWN = """__forceinline__ __device__ uint64_t rows_down(uint64_t address, int distance, int stride) {
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(stride), "r"(distance), "l"(address));
  return address;
}
"""
# How many of a read's indices must be run-time values that its scan never changes, for `Addresses.element` to bind
# their share ahead. With fewer, as for a table of pages, the registers cost more than the instructions that they save.
FEWEST_INDICES_TO_HOIST = 3


def offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    products = (index.astype("int64") * stride for index, stride in zip(indices, buffer.strides, strict=True))
    return sum(products, T.int64(0))


class Addresses:
    """Puts addresses and guards into the form that leaves NVRTC the least to do inside a loop."""

    def __init__(self, body: Stmt, launch: Launch) -> None:
        self.simplify, self.digits = launch.analyzer(body).simplify, launch.extents()
        loops = find(body, For)
        self.loops = {loop.loop_var for loop in loops}
        self.loops |= {let.var for loop in loops if mark(loop, SCAN) for let in find(loop, Bind)}
        self.loops |= {let.var for let in find(body, tirx.Let)}  # they exist only inside their expressions
        self.read_in_scans = set(buffers([loop for loop in loops if mark(loop, SCAN)], "global", TensorLoad))
        self.unrolled = {loop.loop_var for loop in loops if loop.kind != ForKind.SERIAL}

    def is_constant(self, term: Expr) -> bool:
        """Whether the term is a constant once NVRTC has unrolled the loops."""
        return all(var in self.unrolled for var in find(term, tirx.Var))

    def is_distance(self, term: Expr) -> bool:
        """Whether the term tells a thread's rows apart: a constant, a multiple of one, or a row that was looked up."""
        if isinstance(term, tirx.Mul) and self.is_constant(term.a):
            return not self.moves(term.b)
        return self.is_constant(term) or (isinstance(term, TensorLoad) and term.source.scope() == LOCAL)

    def moves(self, term: Expr) -> bool:
        """Whether it may change from step to step. What a register holds may, whatever its index."""
        return mentions(term, self.loops) or bool(buffers(term, LOCAL))

    def pointer(self, load: TensorLoad) -> Expr:
        """The load's address, as a thread's base pointer plus a constant number of rows and columns.

        The base moves once a step. Each row's address then takes one instruction, and needs no register of its own.
        """
        buffer, item = load.source, item_bytes(load.source)
        *outer, row, col = map(self.simplify, load.indices)
        (down, row), (across, col) = partition(row, self.is_distance), partition(col, self.is_constant)
        if not isinstance(buffer.strides[-1], tirx.IntImm):  # its rows are not dense, so no column is a constant offset
            across, col = T.int32(0), col + across
        moving, fixed = zip(*(partition(index, self.moves) for index in (*outer, row, col)), strict=True)
        origin = invariant(T.reinterpret("uint64", buffer.data) + (offset(buffer, fixed) * item).astype("uint64"))
        address, stride = origin + (offset(buffer, moving) * item).astype("uint64"), buffer.strides[-2].astype("int32")
        address = T.cuda.func_call(
            "rows_down", address, down * item, stride, source_code=ROWS_DOWN, return_type="uint64"
        )
        return tirx.ptr_byte_offset(T.reinterpret("handle", address), across * item, buffer.dtype)

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """An element's offset. The share of the indices that a scan never changes is bound ahead of that scan.

        NVRTC would rather clamp and multiply them again at every step, to save the two registers. No index is taken
        apart, since its terms may each pass 32 bits where their sum does not. One that reads a tensor stays where it
        is, since that read may be safe only under its guard.
        """
        if buffer not in self.read_in_scans:
            return offset(buffer, indices)
        moving, fixed = list(indices), [T.int32(0)] * len(indices)
        for axis, index in enumerate(indices):
            if not (self.moves(index) or find(index, TensorLoad)):
                moving[axis], fixed[axis] = T.int32(0), index
        if sum(not isinstance(index, tirx.IntImm) for index in fixed) < FEWEST_INDICES_TO_HOIST:
            return offset(buffer, indices)
        return invariant(offset(buffer, fixed)) + offset(buffer, moving)

    def test(self, condition: Expr) -> Expr:
        """Rewrites a < b with only a constant on the left, so that all of a thread's rows share the right side."""
        if not isinstance(condition, tirx.LT):
            return condition
        constant, rest = partition(self.simplify(condition.a), self.is_constant)
        if self.moves(condition.b):
            return constant < condition.b - rest
        moving, fixed = partition(rest, self.moves)
        return (
            constant
            < (invariant(condition.b - fixed) if mentions(fixed, self.digits) else condition.b - fixed) - moving
        )


def lower_atomics(body: Stmt, launch: Launch) -> Stmt:
    addresses = Addresses(body, launch)

    def add(store: BufferStore) -> Stmt:
        return Evaluate(T.ptx["red.global.add.f32"](addresses.pointer(store.value.a), store.value.b))

    return rewrite_marked(body, marks.ATOMIC, lambda nest: rewrite(nest, BufferStore, add))


def flatten_tensors(body: Stmt, launch: Launch) -> Stmt:
    """For the scalar accesses that remain.

    Under a guard, NVRTC would work out each one's whole offset. So the share that neighbours have in common is bound
    ahead of the guard.
    """
    addresses, tensors = Addresses(body, launch), [buffer for buffer in buffers(body, "global") if buffer.strides]
    views = {buffer: like(buffer, [T.int64(2**62)]) for buffer in tensors}

    def share(access: Access) -> tuple[Var, Expr, Moves]:
        buffer, common = buffer_of(access), Var("common", "int64")
        parts = (partition(addresses.simplify(index), addresses.is_constant) for index in access.indices)
        constants, rest = zip(*parts, strict=True)
        return (
            common,
            opaque(addresses.element(buffer, rest)),
            {buffer: (views[buffer], lambda at: [common + offset(buffer, constants)])},
        )

    def guarded_load(call: Call) -> Expr:
        if not (is_call(call, "if_then_else") and getattr(call.args[1], "source", None) in views):
            return call
        common, value, moves = share(call.args[1])
        return tirx.Let(common, value, T.if_then_else(call.args[0], reindex(call.args[1], moves), call.args[2]))

    def guarded_store(guard: IfThenElse) -> Stmt:
        if guard.else_case or getattr(store := guard.then_case, "buffer", None) not in views:
            return guard
        common, value, moves = share(store)
        view, index = moves[store.buffer]
        return sequence([Bind(common, value), when([guard.condition], BufferStore(view, store.value, index([])))])

    body = rewrite(rewrite(body, Call, guarded_load), IfThenElse, guarded_store)
    body = reindex(body, {b: (view, lambda at, b=b: [addresses.element(b, at)]) for b, view in views.items()})
    return sequence([*(tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items()), body])
