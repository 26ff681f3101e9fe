"""For the CPU: the named values of a kernel that binds some inside a scan or a formula, as variables in memory.

TVM's own pipeline writes each named value into all its uses and simplifies the result, again and again. On a formula
with a few selects that takes minutes. A value in memory is opaque to it, and LLVM puts it back into a register.
"""

from tvm import tirx
from tvm.ir import Call, Expr, Var
from tvm.tirx import Bind, BufferStore, For, Let, PrimFunc, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering.instructions import is_unsimplified
from tir_kernels.lowering.ir import find, mark, rewrite, sequence, substitute


def in_memory(func: PrimFunc) -> PrimFunc:
    """A formula reads only inside its tensors, so it may be worked out ahead of the condition that it stood under."""
    in_scans = any(mark(loop, SCAN) and find(loop, Bind) for loop in find(func.body, For))
    if not in_scans and not any(map(is_unsimplified, find(func.body, Call))):
        return func
    named = dict.fromkeys(let.var for let in find(func.body, (Let, Bind)))
    cells = {var: tirx.decl_buffer([1], str(var.ty.dtype), var.name, scope=LOCAL, layout=None) for var in named}

    def written(var: Var, value: Expr) -> list[Stmt]:
        return [tirx.AllocBuffer(cells[var]), BufferStore(cells[var], value, [0])]

    def lower(stmt: Bind | BufferStore) -> Stmt:
        values: dict[Var, Expr] = {}
        for let in find(stmt, Let):
            values[let.var] = rewrite(let.value, Let, lambda inner: inner.body)
        done: dict[Var, list[Stmt]] = {}

        def write(var: Var) -> None:
            """After the variables that its value uses."""
            if var in values and var not in done:
                for used in find(values[var], Var):
                    write(used)
                done[var] = written(var, values[var])

        for var in values:
            write(var)
        stmt = rewrite(stmt, Let, lambda let: let.body)
        last = written(stmt.var, stmt.value) if isinstance(stmt, Bind) else [stmt]
        return sequence([*(part for parts in done.values() for part in parts), *last])

    body = rewrite(func.body, Call, lambda call: call.args[1] if is_unsimplified(call) else call)
    body = rewrite(body, (Bind, BufferStore), lower)
    return func.with_body(substitute(body, {var: cell[0] for var, cell in cells.items()}))
