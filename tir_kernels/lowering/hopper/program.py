"""What the passes ask of a statement in a tile's program."""

from collections.abc import Iterable
from typing import Any

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm.tirx import Buffer, BufferStore, For, ForKind, Stmt

from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, mark, sequence

Code = list[Stmt | Expr]


def run(code: Iterable[Stmt | Expr]) -> Stmt:
    return sequence(part if isinstance(part, Stmt) else tirx.Evaluate(part) for part in code)


def unit(code: Iterable[Stmt | Expr], **annotations: Any) -> For:
    """Several statements as one, which can be marked."""
    return For(Var("once", "int32"), 0, 1, ForKind.UNROLLED, run(code), None, annotations)


def accumulator(product: Stmt) -> Buffer:
    return find(product, TensorLoad)[0].source


def reads(stmt: Stmt) -> set[Buffer]:
    return {load.source for load in find(stmt, TensorLoad)}


def writes(stmt: Stmt) -> set[Buffer]:
    products = (loop for loop in find(stmt, For) if mark(loop, marks.PRODUCT))
    return {store.buffer for store in find(stmt, BufferStore)} | set(map(accumulator, products))


def is_load(stmt: Stmt) -> bool:
    return bool(mark(stmt, marks.RING))
