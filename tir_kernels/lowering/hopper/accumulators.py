"""Merges the copies of each accumulator into one buffer.

A definition gives a sum a new buffer at each step, and copies it back. But wgmma writes its registers asynchronously,
and nothing may touch them while it runs, not even such a copy.
"""

from typing import Any

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad
from tvm.tirx import Buffer, BufferStore, For, Stmt
from tvm_ffi import structural_equal

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.intrinsics.wgmma import ACCUMULATES
from tir_kernels.lowering import marks
from tir_kernels.lowering.hopper.program import accumulator, reads, writes
from tir_kernels.lowering.ir import find, is_extern, leaves, mark, rebuilt, reindex, rewrite, sequence, statements


def copied(stmt: Stmt) -> tuple[Buffer, Buffer] | None:
    """The target and the source, if the statement only copies registers."""
    stores = find(stmt, BufferStore)
    if len(stores) != 1 or not isinstance(load := stores[0].value, TensorLoad):
        return None
    in_registers = stores[0].buffer.scope() == load.source.scope() == LOCAL
    return (
        (stores[0].buffer, load.source) if in_registers and structural_equal(stores[0].indices, load.indices) else None
    )


def clears(stmt: Stmt) -> bool:
    return all(isinstance(store.value, tirx.FloatImm) and store.value.value == 0 for store in find(stmt, BufferStore))


def keep_in_place(body: Stmt) -> Stmt:
    program = leaves(body)
    copies = [pair for pair in map(copied, program) if pair]
    moves: dict[Buffer, Any] = {}
    for kept in (accumulator(stmt) for stmt in program if mark(stmt, marks.PRODUCT)):
        names = {kept}
        for _ in copies:
            names.update(*(pair for pair in copies if names & set(pair)))
        check_lifetimes(program, names)
        moves |= dict.fromkeys(names, (kept, list))
    return tidy(reindex(body, moves))


def check_lifetimes(program: list[Stmt], names: set[Buffer]) -> None:
    """Refuses to merge buffers of which an old value is still needed after a new one has been written."""
    current = set(names)  # those whose value the one buffer holds
    for stmt in program:
        if stale := (reads(stmt) & names) - current - writes(stmt):
            raise ValueError(f"{stale.pop().name} is read after a product has taken its registers")
        if written := writes(stmt) & names:
            current = current | written if copied(stmt) else written


def tidy(body: Stmt) -> Stmt:
    """Drops copies of a buffer to itself, and the zeroing before a product: its first wgmma can overwrite instead."""
    done: list[Stmt] = []
    for stmt in statements(body):
        if mark(stmt, SCAN):
            done.append(rebuilt(stmt, tidy(stmt.body)))
        elif mark(stmt, marks.PRODUCT):
            if fresh := bool(done) and writes(done[-1]) == writes(stmt) and clears(done[-1]):
                done.pop()
            done.append(with_start(stmt, fresh))
        elif not (pair := copied(stmt)) or not pair[0].same_as(pair[1]):
            done.append(stmt)
    return sequence(done)


def with_start(product: For, fresh: bool) -> For:
    def settle(call: Call) -> Expr:
        return (product.loop_var > 0 if fresh else tirx.const(True)) if is_extern(call, ACCUMULATES) else call

    return rewrite(product, Call, settle)
