"""Finding and rewriting things in TensorIR."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.tirx import Buffer, BufferStore, For, ForKind, IfThenElse, Stmt
from tvm_ffi import structural_map, structural_walk

from tir_kernels.definitions.blocks import SCAN

Access: TypeAlias = TensorLoad | BufferStore
Indexer = Callable[[list[Expr]], list[Expr]]
Moves = Mapping[Buffer, tuple[Buffer, Indexer]]


def find(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    structural_walk(root, (kind, found.append), order="pre")
    return found


def rewrite(root: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Innermost first."""
    return structural_map(root, (kind, change))


def substitute(root: Any, values: Mapping[Var, Expr | int]) -> Any:
    return rewrite(root, Var, lambda var: tirx.convert(values[var]) if var in values else var)


def statements(stmt: Stmt) -> list[Stmt]:
    return [part for each in stmt.seq for part in statements(each)] if isinstance(stmt, tirx.SeqStmt) else [stmt]


def sequence(parts: Iterable[Stmt]) -> Stmt:
    flat = [stmt for part in parts for stmt in statements(part)]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)


def rebuilt(loop: For, body: Stmt | None = None, kind: ForKind | None = None, **marks: Any) -> For:
    body, kind = loop.body if body is None else body, loop.kind if kind is None else kind
    return For(loop.loop_var, loop.min, loop.extent, kind, body, None, {**loop.annotations, **marks})


def unrolled(loop: For) -> list[Stmt]:
    return [substitute(loop.body, {loop.loop_var: n}) for n in range(int(loop.extent))]


def mark(stmt: Stmt, key: str) -> Any:
    return stmt.annotations.get(key) if isinstance(stmt, For) else None


def leaves(body: Stmt) -> list[Stmt]:
    """The statements, with each scan's in its place."""
    return [leaf for stmt in statements(body) for leaf in (leaves(stmt.body) if mark(stmt, SCAN) else [stmt])]


def rewrite_marked(root: Stmt, key: str, change: Callable[[For], Stmt]) -> Stmt:
    return rewrite(root, For, lambda loop: change(loop) if mark(loop, key) else loop)


def lets_for(users: Sequence[Stmt], program: Sequence[Stmt]) -> list[Stmt]:
    """The program's bindings that those statements need, and those that these need in turn."""
    needed: list[Stmt] = []
    for stmt in reversed(program):
        if isinstance(stmt, tirx.Bind) and mentions([*users, *(later.value for later in needed)], {stmt.var}):
            needed.insert(0, stmt)
    return needed


def rebound(lets: Sequence[Stmt], values: Mapping[Var, Expr | int]) -> tuple[list[Stmt], dict[Var, Expr | int]]:
    """Bindings of a scan's step as of another step: new ones, and `values` with their variables added."""
    fresh: list[Stmt] = []
    values = dict(values)
    for let in lets:
        fresh.append(tirx.Bind(Var(let.var.name, str(let.var.ty.dtype)), substitute(let.value, values)))
        values[let.var] = fresh[-1].var
    return fresh, values


def when(conditions: Sequence[Expr], body: Stmt) -> Stmt:
    return IfThenElse(tirx.all(*conditions), body, None) if conditions else body


def unsigned(value: Expr | int) -> Expr:
    return tirx.convert(value).astype("uint32")


def conjuncts(condition: Expr) -> list[Expr]:
    return conjuncts(condition.a) + conjuncts(condition.b) if isinstance(condition, tirx.And) else [condition]


def is_call(expr: Any, name: str) -> bool:
    return isinstance(expr, Call) and expr.op.name.endswith(f".{name}")


def is_extern(expr: Any, name: str) -> bool:
    return is_call(expr, "call_pure_extern") and expr.args[0].value == name


def buffer_of(access: Access) -> Buffer:
    return access.source if isinstance(access, TensorLoad) else access.buffer


def accesses(root: Any, scope: str, kind: Any = (TensorLoad, BufferStore)) -> list[Any]:
    return [access for access in find(root, kind) if buffer_of(access).scope() == scope]


def buffers(root: Any, scope: str, kind: Any = (TensorLoad, BufferStore)) -> list[Buffer]:
    return list(dict.fromkeys(map(buffer_of, accesses(root, scope, kind))))


def shape_of(buffer: Buffer) -> list[int]:
    return [int(size) for size in buffer.shape]


def item_bytes(buffer: Buffer) -> int:
    return buffer.dtype.bits // 8


def size_bytes(buffer: Buffer) -> int:
    return math.prod(shape_of(buffer)) * item_bytes(buffer)


def like(buffer: Buffer, shape: Sequence[Expr | int], scope: str = "", panel: int = 0) -> Buffer:
    """A buffer has no annotations, so the width that a PANEL mark gave it is kept in its unused `offset_factor`."""
    offsets = {"offset_factor": panel or buffer.offset_factor, "elem_offset": 0}
    return tirx.decl_buffer(
        list(shape), buffer.dtype, buffer.name, scope=scope or buffer.scope(), layout=None, **offsets
    )


def reindex(root: Any, moves: Moves) -> Any:
    """Send every access of a buffer to another. A vector moves with its first element."""

    def move(node: Access) -> Expr | Stmt:
        if buffer_of(node) not in moves:
            return node
        (new, indexer), (*outer, last) = moves[buffer_of(node)], node.indices
        indices = indexer([*outer, last.base if isinstance(last, tirx.Ramp) else last])
        if isinstance(last, tirx.Ramp):
            indices[-1] = tirx.Ramp(indices[-1], last.stride, last.lanes)
        return tirx.BufferLoad(new, indices) if isinstance(node, TensorLoad) else BufferStore(new, node.value, indices)

    return rewrite(root, (TensorLoad, BufferStore), move)


def terms(index: Expr, factor: int = 1) -> list[tuple[Expr, int]]:
    """An index as a sum of (expression, constant factor)."""
    if isinstance(index, tirx.Add | tirx.Sub):
        return terms(index.a, factor) + terms(index.b, factor if isinstance(index, tirx.Add) else -factor)
    if isinstance(index, tirx.Mul) and isinstance(index.b, tirx.IntImm):
        return terms(index.a, factor * int(index.b))
    return [(index, factor)]


def total(parts: Iterable[tuple[Expr, int]]) -> Expr:
    return sum((expr * factor for expr, factor in parts), tirx.const(0, "int32"))


def partition(index: Expr, wanted: Callable[[Expr], bool]) -> tuple[Expr, Expr]:
    """The sum of the terms that are wanted, and of the rest."""
    parts = [(wanted(expr), (expr, factor)) for expr, factor in terms(index)]
    return total(term for kept, term in parts if kept), total(term for kept, term in parts if not kept)


def mentions(root: Any, variables: Any) -> bool:
    return any(var in variables for var in find(root, Var))
