"""Waits and barriers for the shared tiles that no pipeline orders. They follow from what each statement touches."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm.ir import TensorLoad
from tvm.script import tirx as T
from tvm.tirx import Buffer, BufferStore, Evaluate, For, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import SHARED
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import buffers, find, is_call, mark, rebuilt, sequence, statements


def barrier() -> Stmt:
    return Evaluate(T.cuda.cta_sync())


def commit() -> Stmt:
    return Evaluate(T.ptx["cp.async.commit_group"]())


def wait(pending: int) -> Stmt:
    return Evaluate(T.ptx["cp.async.wait_group"](pending))


def is_instruction(stmt: Stmt, example: Stmt) -> bool:
    return isinstance(stmt, Evaluate) and is_call(stmt.value, example.value.op.name.rpartition(".")[2])


@dataclass(frozen=True)
class Pending:
    """Tiles read and written since the last barrier, and those that a cp.async may still be filling."""

    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()
    in_flight: frozenset[Buffer] = frozenset()

    def __or__(self, other: "Pending") -> "Pending":
        return Pending(self.read | other.read, self.written | other.written, self.in_flight | other.in_flight)


def insert_barriers(body: Stmt, overlap: Callable[[Buffer, Buffer], bool]) -> Stmt:
    rings = {ring for loop in find(body, For) for ring in mark(loop, marks.RINGS) or ()}

    def clash(some: frozenset[Buffer], others: frozenset[Buffer]) -> bool:
        return any(overlap(a, b) for a in some for b in others)

    def visit(root: Stmt, state: Pending) -> tuple[Stmt, Pending]:
        done = []
        for stmt in statements(root):
            if mark(stmt, SCAN):
                # The body is visited twice. The second visit starts from what the first left pending, and so finds
                # the hazards between one iteration and the next.
                inner, after = visit(stmt.body, state)
                inner, after = visit(inner, state | after)
                stmt, state = rebuilt(stmt, inner), state | after
            elif is_instruction(stmt, barrier()):
                state = Pending(in_flight=state.in_flight)
            elif is_instruction(stmt, wait(0)):  # a pipeline's wait covers every copy older than its own
                state = replace(state, written=state.written | state.in_flight, in_flight=frozenset())
            else:
                read, written = (frozenset(buffers(stmt, SHARED, access)) for access in (TensorLoad, BufferStore))
                read |= frozenset(mark(stmt, marks.READS) or ())
                if clash(read | written, state.in_flight):
                    done += [commit(), wait(0)]
                    state = Pending(state.read, state.written | state.in_flight)
                if clash(read | written, state.written) or clash(written, state.read):
                    done.append(barrier())
                    state = Pending(in_flight=state.in_flight)
                copied = written - rings if mark(stmt, marks.COPY) == marks.ASYNC else frozenset()
                state |= Pending(read - rings, written - rings - copied, copied)
            done.append(stmt)
        return sequence(done), state

    return visit(body, Pending())[0]
