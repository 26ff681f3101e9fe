"""A definition's `last_where`, as a binary search. It is one expression until here, as schedules want scalars to be."""

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Bind, BufferStore, Stmt

from tir_kernels.definitions.blocks import SEARCH
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering.ir import is_extern, rewrite, sequence, statements, substitute

LOW, HIGH = 0, 1


def expand_searches(body: Stmt, allocate: bool = False) -> Stmt:
    """A GPU's registers are allocated by a later pass. For the CPU, `allocate` does it here."""

    def expand(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, Bind) and is_extern(stmt.value, SEARCH)):
            return stmt
        _, test, last = stmt.value.args
        ends = tirx.decl_buffer([2], "int32", "ends", scope=LOCAL, layout=None)
        middle = (ends[LOW] + ends[HIGH] + 1) >> 1
        holds = substitute(test.body, {test.var: middle})
        halve = tirx.IfThenElse(holds, BufferStore(ends, middle, [LOW]), BufferStore(ends, middle - 1, [HIGH]))
        start = [BufferStore(ends, T.int32(0), [LOW]), BufferStore(ends, last, [HIGH])]
        search = [*start, tirx.While(ends[LOW] < ends[HIGH], halve), Bind(stmt.var, ends[LOW])]
        return sequence([tirx.AllocBuffer(ends), *search] if allocate else search)

    def within(parent: tirx.SeqStmt) -> Stmt:
        has_search = any(isinstance(stmt, Bind) and is_extern(stmt.value, SEARCH) for stmt in parent.seq)
        return sequence(map(expand, statements(parent))) if has_search else parent

    return rewrite(body, tirx.SeqStmt, within)
