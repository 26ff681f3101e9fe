"""Local buffers: from their mathematical shape to one thread's registers."""

from functools import partial

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm.sym import Analyzer
from tvm.tirx import Buffer, BufferStore, Stmt

from tir_kernels.intrinsics.warp import LOCAL
from tir_kernels.lowering.ir import accesses, buffer_of, buffers, like, reindex, rewrite, sequence, shape_of, terms
from tir_kernels.lowering.launch import Launch


def simplify_indices(body: Stmt, launch: Launch) -> Stmt:
    analyzer = launch.analyzer(body)

    def simplify(node: TensorLoad | BufferStore) -> Expr | Stmt:
        indices = [analyzer.simplify(index) for index in node.indices]
        if isinstance(node, TensorLoad):
            return tirx.BufferLoad(node.source, indices)
        return BufferStore(node.buffer, node.value, indices)

    return rewrite(body, (TensorLoad, BufferStore), simplify)


def distribute(body: Stmt, launch: Launch) -> Stmt:
    """Shrink each local buffer to one thread's share, proving that no thread touches an element of another."""
    analyzer, extents = launch.analyzer(body), launch.extents()
    first_stores = {store.buffer: store.indices for store in reversed(accesses(body, LOCAL, BufferStore))}
    moves = {}
    for buffer, indices in first_stores.items():
        shape, owners = shape_of(buffer), []
        for axis, index in enumerate(indices):
            for var, weight in terms(index.base if isinstance(index, tirx.Ramp) else index):
                if isinstance(var, Var) and var in extents:
                    owners.append((weight, axis, extents[var], var))
                    shape[axis] //= extents[var]
        owners.sort(key=lambda owner: -owner[0])
        moves[buffer] = like(buffer, shape), partial(own_index, buffer, owners, analyzer)
    return reindex(body, moves)


def own_index(
    buffer: Buffer, owners: list[tuple[int, int, int, Var]], analyzer: Analyzer, indices: list[Expr]
) -> list[Expr]:
    for weight, axis, count, digit in owners:
        index = indices[axis]
        if not analyzer.can_prove_equal(index // weight % count, digit):
            raise ValueError(
                f"the schedule has a thread touch {buffer.name}{indices}, which another thread holds. A tile in "
                "registers can be read only at the indices of the element being computed, or at its row"
            )
        indices[axis] = analyzer.simplify(index // (weight * count) * weight + index % weight)
    return indices


def allocate_registers(body: Stmt, launch: Launch) -> Stmt:
    """Flat arrays. Once NVRTC has unrolled the loops all their indices are constants, and they become registers."""

    def flat(buffer: Buffer, indices: list[Expr]) -> list[Expr]:
        offset = tirx.const(0, "int32")
        for index, size in zip(indices, shape_of(buffer), strict=True):
            offset = offset * size + index
        return [offset]

    def size(buffer: Buffer) -> Expr:
        return flat(buffer, [extent - 1 for extent in buffer.shape])[0] + 1

    moves = {buffer: (like(buffer, [size(buffer)]), partial(flat, buffer)) for buffer in buffers(body, LOCAL)}
    body = reindex(body, moves)
    used = dict.fromkeys(map(buffer_of, accesses(body, LOCAL)))
    return sequence([*map(tirx.AllocBuffer, used), body])
