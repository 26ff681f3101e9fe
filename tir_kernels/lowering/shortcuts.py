"""Branches around work that most steps of attention do not need.

The online softmax rescales its sums only once a row's maximum has grown by much, which is rare after the first steps.
So the nests marked RESCALE, and those that only feed them, go under a branch on the nest marked RESCALE_TEST. Likewise
only the tiles at the edge of a causal or windowed band need its mask, so a `likely` condition is tested once a nest.
"""

from functools import reduce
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
    tests = [nest for nest in leaves(body) if mark(nest, marks.RESCALE_TEST)]
    skipped = needed_only_to_rescale(leaves(body))

    def only_rescales(stmt: Stmt) -> bool:
        return bool(mark(stmt, marks.RESCALE)) or stmt in skipped

    def visit(root: Stmt) -> Stmt:
        done: list[Stmt] = []
        for rescales, group in groupby(statements(root), only_rescales):
            nests = list(group)
            if rescales:
                copies = [without_rescaling(nest) for nest in nests if nest not in skipped]
                done.append(IfThenElse(has_passed(*results(tests[0])), sequence(nests), sequence(copies)))
            else:
                done += [rebuilt(stmt, visit(stmt.body)) if mark(stmt, SCAN) else unswitch(stmt) for stmt in nests]
        return sequence(done)

    return visit(body)


def results(nest: Stmt) -> list[Buffer]:
    return buffers(nest, LOCAL, BufferStore)


def has_passed(test: Buffer) -> Expr:
    """Whether the test holds in any thread of the warp. The nests shuffle, so all its threads must branch alike."""
    own = tirx.any(*(test[at] != 0 for at in product(*map(range, shape_of(test)))))
    return T.cuda.any_sync(T.uint32(0xFFFFFFFF), own) != 0


def without_rescaling(nest: Stmt) -> Stmt:
    """What a nest does when the test fails: one that is marked RESCALE only copies its old value."""

    def copy(store: BufferStore) -> Stmt:
        return BufferStore(store.buffer, find(store.value, TensorLoad)[0], store.indices)

    return rewrite(nest, BufferStore, copy) if mark(nest, marks.RESCALE) else nest


def only_sets_registers(nest: Stmt) -> bool:
    plain = isinstance(nest, For) and not nest.annotations and not find(nest, tirx.Evaluate)
    return plain and all(store.buffer.scope() == LOCAL for store in find(nest, BufferStore))


def needed_only_to_rescale(program: list[Stmt]) -> list[Stmt]:
    """The nests after the test whose results matter only if it passes."""
    start = next((n + 1 for n, stmt in enumerate(program) if mark(stmt, marks.RESCALE_TEST)), len(program))
    nests = list(filter(only_sets_registers, program[start:]))
    needed = [stmt for stmt in program if stmt not in nests]
    while needed:
        read = set(buffers(list(map(without_rescaling, needed)), LOCAL, TensorLoad))
        needed = [nest for nest in nests if read.intersection(results(nest))]
        nests = [nest for nest in nests if nest not in needed]
    return nests


def unswitch(nest: Stmt) -> Stmt:
    """Test a `likely` condition once, ahead of two copies of the loops that depend on it."""
    hints = [call for call in find(nest, Call) if is_call(call, "likely")] if isinstance(nest, For) else []

    def given(value: bool) -> Stmt:
        return rewrite(nest, Call, lambda call: T.bool(value) if is_call(call, "likely") else call)

    return IfThenElse(hints[0].args[0], given(True), by_columns(given(False))) if hints else nest


def by_columns(nest: Stmt) -> Stmt:
    """A user's formula on each element, with the loop over a thread's rows moved inside those over its columns.

    What the formula reads or works out for a column is then used by all its rows at once. Row by row, ptxas keeps that
    for every column until the last row, and spills.
    """
    loops: list[For] = []
    store = nest
    while isinstance(store, For):
        loops, store = [*loops, store], store.body
    is_formula = isinstance(store, BufferStore) and only_sets_registers(nest) and find(store, tirx.Let)
    if not is_formula or store.buffer in buffers(store, LOCAL, TensorLoad):
        return nest
    return reduce(lambda body, loop: rebuilt(loop, body), [loops[0], *reversed(loops[1:])], store)
