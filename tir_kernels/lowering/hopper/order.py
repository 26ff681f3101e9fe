"""The order in which a scan's statements start, so that products run beside the work on other registers."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import For, ForKind, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.lowering import marks
from tir_kernels.lowering.hopper.program import is_load, reads, writes
from tir_kernels.lowering.ir import (
    buffers,
    lets_for,
    mark,
    rebound,
    rebuilt,
    rewrite_marked,
    sequence,
    statements,
    substitute,
)

PEELED = "tk.peeled"  # this scan runs once or not at all
STEADY = "tk.steady"  # this scan's first iteration has been peeled


def reorder_scans(body: Stmt) -> Stmt:
    def lower(scan: For) -> Stmt:
        scan = rebuilt(scan, disable_unroll=True)
        return peel(scan) if mark(scan, marks.OVERLAP) else rebuilt(scan, ordered(statements(scan.body)))

    return rewrite_marked(body, SCAN, lower)


def conflict(a: Stmt, b: Stmt) -> bool:
    return not isinstance(a, For) or bool(writes(a) & (reads(b) | writes(b)) or reads(a) & writes(b))


def ordered(program: list[Stmt]) -> Stmt:
    """The numbered statements by their numbers, each behind whatever it has to follow. Then the rest."""
    needs = [[m for m in range(n) if conflict(program[m], stmt)] for n, stmt in enumerate(program)]
    started: dict[int, Stmt] = {}

    def start(n: int) -> None:
        if n not in started:
            for earlier in needs[n]:
                start(earlier)
            started[n] = program[n]

    for n in sorted(range(len(program)), key=lambda n: int(mark(program[n], marks.ORDER) or len(program))):
        start(n)
    return sequence(started.values())


def look_up_late(step: list[Stmt]) -> list[Stmt]:
    """A consumer's step, with its look-ups in tensors moved behind its first product, as far as that allows.

    Only the producer needs a block mask's entry before that product. A look-up is a long chain of instructions that
    each wait for the one before, and the tensor cores would idle through it. Behind the second product is too late:
    by the time that one has been issued the first has ended, and the look-up holds up the work on its result.
    """
    cut = next((n + 1 for n, stmt in enumerate(step) if mark(stmt, marks.PRODUCT)), 0)
    head, tail = step[:cut], step[cut:]
    lets = [stmt for stmt in head if isinstance(stmt, tirx.Bind)]
    if not buffers(lets, "global"):
        return step
    needed = lets_for([stmt for stmt in head if not (isinstance(stmt, tirx.Bind) or is_load(stmt))], head)
    late = [let for let in lets if not any(map(let.same_as, needed))]
    return [*(stmt for stmt in head if not any(map(stmt.same_as, late))), *late, *tail]


def peel(scan: For) -> Stmt:
    """Makes the statements marked LAG run one step late: in attention, step n's P V beside step n + 1's softmax.

    So the rest of the first step goes before the loop, and the last step's lagging statements after it.
    """
    program, step = statements(scan.body), scan.loop_var
    wanted = {buffer for stmt in program if mark(stmt, marks.LAG) for buffer in reads(stmt)}
    lags = [bool(mark(stmt, marks.LAG) or (is_load(stmt) and writes(stmt) <= wanted)) for stmt in program]
    late, early = (
        [stmt for stmt, lag in zip(program, lags, strict=True) if lag == is_late] for is_late in (True, False)
    )
    for n, stmt in enumerate(program):
        if lags[n] and any(conflict(stmt, other) and not lag for other, lag in zip(program[n:], lags[n:], strict=True)):
            raise ValueError(f"{writes(stmt).pop().name} cannot lag: its own step needs it")

    def at(stmts: list[Stmt], index: Expr | int) -> list[Stmt]:
        """Each copy binds for itself what it needs, such as where a step's tiles are."""
        work = [stmt for stmt in stmts if not isinstance(stmt, tirx.Bind)]
        lets, values = rebound(lets_for(work, program), {step: index})
        return [*lets, *(substitute(stmt, values) for stmt in work)]

    body, annotations = ordered([*at(late, step), *at(early, step + 1)]), {**scan.annotations, STEADY: 1}
    steady = For(step, 0, scan.extent - 1, ForKind.SERIAL, body, None, annotations)
    whole = sequence([ordered(at(early, 0)), steady, *at(late, scan.extent - 1)])
    return For(T.int32(), 0, T.min(scan.extent, 1), ForKind.SERIAL, whole, None, {SCAN: 1, PEELED: 1})
