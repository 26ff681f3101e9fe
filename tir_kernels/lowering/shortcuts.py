"""Branches around work that is seldom needed."""

from itertools import groupby, product

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad
from tvm.script import tirx as T
from tvm.tirx import Buffer, BufferStore, For, IfThenElse, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import (
    buffers,
    find,
    is_call,
    leaves,
    mark,
    rebuilt,
    rewrite,
    sequence,
    shape_of,
    statements,
)


def add_shortcuts(body: Stmt) -> Stmt:
    alarms = [nest for nest in leaves(body) if mark(nest, marks.ALARM)]
    skipped = unneeded(leaves(body))

    def visit(root: Stmt) -> Stmt:
        done: list[Stmt] = []
        for seldom, group in groupby(statements(root), lambda stmt: bool(mark(stmt, marks.SELDOM)) or stmt in skipped):
            nests = list(group)
            if seldom:
                calm = [as_usual(nest) for nest in nests if nest not in skipped]
                done.append(IfThenElse(is_raised(*results(alarms[0])), sequence(nests), sequence(calm)))
            else:
                done += [rebuilt(stmt, visit(stmt.body)) if mark(stmt, SCAN) else unswitch(stmt) for stmt in nests]
        return sequence(done)

    return visit(body)


def results(nest: Stmt) -> list[Buffer]:
    return buffers(nest, LOCAL, BufferStore)


def is_raised(alarm: Buffer) -> Expr:
    """In any thread of the warp, since the nests may shuffle."""
    own = tirx.any(*(alarm[at] != 0 for at in product(*map(range, shape_of(alarm)))))
    return T.cuda.any_sync(T.uint32(0xFFFFFFFF), own) != 0


def as_usual(nest: Stmt) -> Stmt:
    def copy(store: BufferStore) -> Stmt:
        return BufferStore(store.buffer, find(store.value, TensorLoad)[0], store.indices)

    return rewrite(nest, BufferStore, copy) if mark(nest, marks.SELDOM) else nest


def only_sets_registers(nest: Stmt) -> bool:
    plain = isinstance(nest, For) and not nest.annotations and not find(nest, tirx.Evaluate)
    return plain and all(store.buffer.scope() == LOCAL for store in find(nest, BufferStore))


def unneeded(program: list[Stmt]) -> list[Stmt]:
    """The nests after an alarm whose results matter only if it is raised."""
    start = next((n + 1 for n, stmt in enumerate(program) if mark(stmt, marks.ALARM)), len(program))
    nests = list(filter(only_sets_registers, program[start:]))
    needed = [stmt for stmt in program if stmt not in nests]
    while needed:
        read = set(buffers(list(map(as_usual, needed)), LOCAL, TensorLoad))
        needed = [nest for nest in nests if read.intersection(results(nest))]
        nests = [nest for nest in nests if nest not in needed]
    return nests


def unswitch(nest: Stmt) -> Stmt:
    """Test a `likely` condition once, ahead of two copies of the loops that depend on it."""
    hints = [call for call in find(nest, Call) if is_call(call, "likely")] if isinstance(nest, For) else []

    def given(value: bool) -> Stmt:
        return rewrite(nest, Call, lambda call: T.bool(value) if is_call(call, "likely") else call)

    return IfThenElse(hints[0].args[0], given(True), given(False)) if hints else nest
