"""A definition's `last_where` and `part_of`, as loops. Until here each is one expression, as schedules want scalars."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Bind, Buffer, BufferStore, Stmt

from tir_kernels.definitions.blocks import SEARCH, WALK
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering.ir import is_extern, rewrite, sequence, statements, substitute

LOW, HIGH = 0, 1
PART, FIRST = 0, 1  # of a walk's cursor: a part, and the number of its first item


def pair(name: str) -> Buffer:
    return tirx.decl_buffer([2], "int32", name, scope=LOCAL, layout=None)


def binary_search(bind: Bind, ends: Buffer) -> list[Stmt]:
    _, test, last = bind.value.args
    middle = (ends[LOW] + ends[HIGH] + 1) >> 1
    holds = substitute(test.body, {test.var: middle})
    halve = tirx.IfThenElse(holds, BufferStore(ends, middle, [LOW]), BufferStore(ends, middle - 1, [HIGH]))
    start = [BufferStore(ends, T.int32(0), [LOW]), BufferStore(ends, last, [HIGH])]
    return [*start, tirx.While(ends[LOW] < ends[HIGH], halve), Bind(bind.var, ends[LOW])]


def walk(bind: Bind, cursor: Buffer) -> list[Stmt]:
    """From the part that the thread's last tile found. A persistent thread block's next tile is a few parts away."""
    _, sizes, last, number = bind.value.args
    part, first = cursor[PART], cursor[FIRST]
    size = substitute(sizes.body, {sizes.var: part})
    back = [BufferStore(cursor, part - 1, [PART]), BufferStore(cursor, first - size, [FIRST])]
    forward = [BufferStore(cursor, first + size, [FIRST]), BufferStore(cursor, part + 1, [PART])]

    def word(value: Expr) -> Expr:
        return value.astype("uint32").astype("uint64")

    return [
        tirx.While(number < first, sequence(back)),
        tirx.While(T.And(part < last, number - first >= size), sequence(forward)),
        Bind(bind.var, word(part) << T.uint64(32) | word(number - first)),
    ]


def expand_searches(body: Stmt, allocate: bool = False) -> Stmt:
    """A GPU's registers are allocated by a later pass. For the CPU, which has no walks, `allocate` does it here."""
    cursors: list[Buffer] = []

    def is_search(stmt: Stmt) -> bool:
        return isinstance(stmt, Bind) and (is_extern(stmt.value, SEARCH) or is_extern(stmt.value, WALK))

    def expand(stmt: Stmt) -> Stmt:
        if not is_search(stmt):
            return stmt
        if is_extern(stmt.value, WALK):
            cursors.append(pair("cursor"))
            return sequence(walk(stmt, cursors[-1]))
        ends = pair("ends")
        return sequence([*[tirx.AllocBuffer(ends)] * allocate, *binary_search(stmt, ends)])

    def within(parent: tirx.SeqStmt) -> Stmt:
        return sequence(map(expand, statements(parent))) if any(map(is_search, parent.seq)) else parent

    body = rewrite(body, tirx.SeqStmt, within)
    return sequence([*(BufferStore(cursor, T.int32(0), [at]) for cursor in cursors for at in (PART, FIRST)), body])
