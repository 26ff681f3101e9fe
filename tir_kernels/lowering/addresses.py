"""Addresses in global memory. Positions fit 32 bits; their products with strides need not."""

from tvm import tirx
from tvm.ir import Expr, TensorLoad
from tvm.script import tirx as T
from tvm.tirx import Buffer, BufferStore, Evaluate, For, ForKind, Stmt

from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import (
    buffers,
    find,
    item_bytes,
    like,
    mentions,
    partition,
    reindex,
    rewrite,
    rewrite_marked,
    sequence,
)
from tir_kernels.lowering.launch import Launch


def offset(buffer: Buffer, indices: list[Expr]) -> Expr:
    products = (index.astype("int64") * stride for index, stride in zip(indices, buffer.strides, strict=True))
    return sum(products, T.int64(0))


class Addresses:
    """Puts addresses and guards into the form that leaves nvcc the least to do inside a loop."""

    def __init__(self, body: Stmt, launch: Launch) -> None:
        self.simplify, self.digits = launch.analyzer(body).simplify, launch.extents()
        loops = find(body, For)
        self.loops = {loop.loop_var for loop in loops}
        self.unrolled = {loop.loop_var for loop in loops if loop.kind != ForKind.SERIAL}

    def pointer(self, load: TensorLoad) -> Expr:
        """One pointer a thread, plus a distance that all threads share: the threads themselves multiply nothing."""
        buffer = load.source

        def varies(term: Expr) -> bool:
            return isinstance(term, tirx.IntImm) or mentions(term, self.loops)

        moving, fixed = zip(*(partition(self.simplify(index), varies) for index in load.indices), strict=True)
        origin = tirx.ptr_byte_offset(buffer.data, offset(buffer, list(fixed)) * item_bytes(buffer), buffer.dtype)
        return tirx.ptr_byte_offset(origin, offset(buffer, list(moving)) * item_bytes(buffer), buffer.dtype)

    def test(self, condition: Expr) -> Expr:
        """a < b as (a constant, once unrolled) < (one bound for all of a thread's rows)."""
        if not isinstance(condition, tirx.LT):
            return condition

        def is_constant(term: Expr) -> bool:
            return all(var in self.unrolled for var in find(term, tirx.Var))

        constant, rest = partition(condition.a, is_constant)
        return constant < condition.b - rest


def lower_atomics(body: Stmt, launch: Launch) -> Stmt:
    addresses = Addresses(body, launch)

    def add(store: BufferStore) -> Stmt:
        return Evaluate(T.ptx["red.global.add.f32"](addresses.pointer(store.value.a), store.value.b))

    return rewrite_marked(body, marks.ATOMIC, lambda nest: rewrite(nest, BufferStore, add))


def flatten_tensors(body: Stmt, launch: Launch) -> Stmt:
    """For the scalar accesses that remain."""
    tensors = [buffer for buffer in buffers(body, "global") if buffer.strides]
    views = {buffer: like(buffer, [T.int64(2**62)]) for buffer in tensors}
    body = reindex(body, {b: (view, lambda at, b=b: [offset(b, at)]) for b, view in views.items()})
    return sequence([*(tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items()), body])
