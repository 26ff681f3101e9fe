"""Independent products of one main loop advance together, and load an operand that they share only once.

One after the other, the two products of a gated GEMM would each run through K and fetch their own fragments of A:
half as many ldmatrix again as a single product of twice the width, and the registers to hold them.
"""

from tvm.tirx import Buffer, BufferStore, For, Stmt
from tvm_ffi import structural_equal

from tir_kernels.intrinsics.warp import LOCAL, SHARED
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import buffers, mark, rebuilt, reindex, rewrite_marked, sequence, statements, substitute


def fuse_products(body: Stmt) -> Stmt:
    def fuse(scan: For) -> Stmt:
        done: list[Stmt] = []
        for stmt in statements(scan.body):
            last = max((n for n, each in enumerate(done) if mark(each, marks.STEPS)), default=None)
            if mark(stmt, marks.STEPS) and last is not None and can_join(done[last], done[last + 1 :], stmt):
                done.append(joined(done.pop(last), stmt))
            else:
                done.append(stmt)
        return rebuilt(scan, sequence(done))

    return rewrite_marked(body, marks.STAGES, fuse)


def can_join(first: For, between: list[Stmt], second: For) -> bool:
    """Whether the first may run later, in the second's place."""
    shares_registers = set(buffers(first, LOCAL)) & set(buffers([*between, second], LOCAL))
    tiles_change = set(buffers(first, SHARED)) & set(buffers(between, SHARED, BufferStore))
    return int(first.extent) == int(second.extent) and not shares_registers and not tiles_change


def joined(first: For, second: For) -> For:
    fetches = [stmt for stmt in statements(first.body) if mark(stmt, marks.PREFETCH)]
    aliases: dict[Buffer, tuple[Buffer, type[list]]] = {}
    kept = []
    for stmt in statements(substitute(second.body, {second.loop_var: first.loop_var})):
        for fetch in fetches if mark(stmt, marks.PREFETCH) else ():
            pairs = zip(buffers(stmt, LOCAL), buffers(fetch, LOCAL), strict=False)
            moves = {own: (theirs, list) for own, theirs in pairs if structural_equal(own.shape, theirs.shape)}
            if structural_equal(reindex(stmt, moves), fetch):
                aliases |= moves
                break
        else:
            kept.append(stmt)
    return rebuilt(first, sequence([first.body, reindex(sequence(kept), aliases)]))
