"""Branches around work that is seldom needed."""

from itertools import groupby, product

from tvm import tirx
from tvm.ir import Call, Expr
from tvm.script import tirx as T
from tvm.tirx import BufferStore, For, IfThenElse, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, is_call, mark, rebuilt, rewrite, sequence, shape_of, statements
from tir_kernels.lowering.launch import Launch

NEUTRAL = {tirx.Mul: 1.0, tirx.Sub: 0.0}


def add_shortcuts(body: Stmt, launch: Launch) -> Stmt:
    done: list[Stmt] = []
    for seldom, group in groupby(statements(body), lambda stmt: bool(mark(stmt, marks.SELDOM))):
        if seldom:
            done.append(skip_if_neutral(list(group)))
        else:
            done += [rebuilt(s, add_shortcuts(s.body, launch)) if mark(s, SCAN) else unswitch(s) for s in group]
    return sequence(done)


def skip_if_neutral(nests: list[Stmt]) -> Stmt:
    """Each nest is x * a[row] or x - a[row]. Where every `a` of the warp is 1, or 0, they only rename registers."""
    tests: dict[tirx.Buffer, list[Expr]] = {}
    for store in find(nests, BufferStore):
        by_row = store.value.b.source
        tests[by_row] = [by_row[at] != NEUTRAL[type(store.value)] for at in product(*map(range, shape_of(by_row)))]
    needed = T.cuda.any_sync(T.uint32(0xFFFFFFFF), tirx.any(*(test for some in tests.values() for test in some)))
    renamed = rewrite(sequence(nests), BufferStore, lambda s: BufferStore(s.buffer, s.value.a, s.indices))
    return IfThenElse(needed != 0, sequence(nests), renamed)


def unswitch(nest: Stmt) -> Stmt:
    """Test a `likely` condition once, ahead of two copies of the loops that depend on it."""
    hints = [call for call in find(nest, Call) if is_call(call, "likely")] if isinstance(nest, For) else []

    def given(value: bool) -> Stmt:
        return rewrite(nest, Call, lambda call: T.bool(value) if is_call(call, "likely") else call)

    return IfThenElse(hints[0].args[0], given(True), given(False)) if hints else nest
