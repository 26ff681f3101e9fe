"""A copy whose rows or pages are looked up in a tensor keeps their numbers in registers.

Left inside the copy, each look-up would be repeated at every step, and each cp.async would wait for its own: the
compiler neither merges loads nor moves them across that instruction.
"""

from tvm import tirx
from tvm.tirx import BufferStore, For, ForKind, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import (
    accesses,
    find,
    mark,
    mentions,
    rebuilt,
    rewrite,
    rewrite_marked,
    sequence,
    statements,
)


def looked_up_axes(nest: For) -> list[int]:
    (store,) = find(nest, BufferStore)
    element = accesses(store.value, "global")[0]
    return [axis for axis, index in enumerate(element.indices) if accesses(index, "global")]


def split_off(nest: For, axis: int = -2) -> tuple[For, For]:
    """The nest that looks up a thread's indices along one axis, and the copy that takes them from there."""
    (store,) = find(nest, BufferStore)
    inside, element, zero = store.value.args
    indices = list(element.indices)
    loops = [loop for loop in find(nest, For) if mentions(indices[axis], {loop.loop_var})]
    rows = tirx.decl_buffer([1, *(loop.extent for loop in loops)], "int32", "rows", scope=LOCAL, layout=None)
    at = [0, *(loop.loop_var for loop in loops)]
    look_up: Stmt = BufferStore(rows, indices[axis], at)
    for loop in reversed(loops):
        look_up = For(loop.loop_var, 0, loop.extent, ForKind.UNROLLED, look_up)
    look_up = For(tirx.Var("once", "int32"), 0, 1, ForKind.UNROLLED, look_up, None, {marks.LOOK_UP: 1})
    indices[axis] = rows[tuple(at)]
    value = tirx.if_then_else(inside, element.source[tuple(indices)], zero)
    return look_up, rewrite(nest, BufferStore, lambda _: BufferStore(store.buffer, value, store.indices))


def look_up_first(body: Stmt) -> Stmt:
    """Those that change from step to step go just ahead of their copy, once a pipeline has put that in its place."""

    def split(nest: For) -> Stmt:
        look_ups = []
        for axis in looked_up_axes(nest) if mark(nest, marks.COPY) == marks.ASYNC else ():
            look_up, nest = split_off(nest, axis)
            look_ups.append(look_up)
        return sequence([*look_ups, nest])

    return rewrite_marked(body, marks.COPY, split)


def hoist_look_ups(body: Stmt) -> Stmt:
    """Ahead of the scan, if all its steps take the same rows. Else ahead of a producer's wait for a slot."""

    def hoist(scan: For) -> Stmt:
        ahead, early, steps = [], [], []
        for stmt in statements(scan.body):
            if mark(stmt, marks.GATHER):
                look_up, copy = split_off(stmt)
                if not mentions(look_up, {scan.loop_var}):
                    ahead.append(look_up)
                    stmt = copy
                elif mark(stmt, marks.RING):
                    early.append(look_up)
                    stmt = copy
            steps.append(stmt)
        return sequence([*ahead, rebuilt(scan, sequence([*early, *steps]))]) if ahead or early else scan

    return rewrite_marked(body, SCAN, hoist)
