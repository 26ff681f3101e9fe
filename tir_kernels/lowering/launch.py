"""From blocks and loops to one thread's program, and from that program to a launch."""

import math
from dataclasses import dataclass, field

from tvm import s_tir, tirx
from tvm.ir import Expr, Range, Var
from tvm.script import tirx as T
from tvm.sym import Analyzer
from tvm.tirx import AttrStmt, Bind, BufferStore, For, IfThenElse, PrimFunc, Stmt

from tir_kernels.definitions.blocks import UNEVEN
from tir_kernels.intrinsics.warp import GROUP, LOCAL, THREADS, WARP
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, is_call, mark, rebuilt, sequence, statements, substitute, unsigned, when
from tir_kernels.lowering.tiles import TileOrder

LAUNCH_PARAMETERS, EARLY_START = "tirx.kernel_launch_params", "tirx.use_programtic_dependent_launch"  # TVM's spelling

Digit = tuple[int, int]  # (stride, extent): thread // stride % extent


@dataclass
class Launch:
    """The grid, and the digits of the thread's number that the schedule has dealt loops to."""

    grid: list[For]
    threads: int
    thread: Var = field(default_factory=lambda: Var("thread", "int32"))
    digits: dict[Digit, Var] = field(default_factory=dict)
    block: Var = field(default_factory=lambda: Var("block", "int32"))
    early: bool = False  # it may start before the kernel ahead of it in the stream has ended
    uneven: Expr | None = None  # whether the work of a tile changes along the grid's last loop
    host: list[Stmt] = field(default_factory=list)  # runs before the launch
    # Where warps specialize.
    producers: int = 0  # threads, behind the others
    blocks: Expr | None = None  # in place of one for each tile
    cluster: int = 1

    def follow(self) -> list[Stmt]:
        """Nothing in global memory may be touched before this."""
        actions = ("wait", "launch_dependents") if self.early else ()
        return [tirx.Evaluate(T.ptx[f"griddepcontrol.{action}"]()) for action in actions]

    def digit(self, stride: int, extent: int) -> Var:
        if (stride, extent) not in self.digits:
            self.digits[stride, extent] = Var(f"thread_{stride}_{extent}", "int32")
        return self.digits[stride, extent]

    def extents(self) -> dict[Var, int]:
        return {var: extent for (_, extent), var in self.digits.items()}

    def analyzer(self, body: Stmt) -> Analyzer:
        """Knows the range of every digit and of every loop of constant length."""
        analyzer, loops = Analyzer(), {loop.loop_var: loop.extent for loop in find(body, For)}
        for var, extent in (self.extents() | loops).items():
            if isinstance(extent, int | tirx.IntImm) and extent > 0:
                analyzer.bind(var, Range.from_min_extent(0, extent))
        return analyzer

    def one_of_each(self, dealt: list[Digit]) -> list[Expr]:
        """Threads that differ only in digits that a statement does not use do the same. These conditions keep one."""
        conditions, covered = [], 1
        for stride, extent in [*sorted(dealt), (self.threads, 1)]:
            if stride > covered:
                conditions.append(self.digit(covered, stride // covered) < 1)
            covered = max(covered, stride * extent)
        return conditions


def dissolve(root: Stmt) -> tuple[Stmt, Launch]:
    """Drop the blocks, the grid's loops and the allocations. A loop that is dealt to threads becomes a digit."""
    loops = find(root, For)
    threads = max(int(mark(loop, THREADS) or 0) * int(loop.extent) for loop in loops if mark(loop, THREADS))
    launch = Launch([loop for loop in loops if mark(loop, marks.GRID)], threads)
    launch.early = bool(mark(launch.grid[0], marks.EARLY))
    values: dict[Var, Expr | int] = {}

    def visit(stmt: Stmt, dealt: list[Digit]) -> Stmt:
        if isinstance(stmt, s_tir.SBlockRealize):
            launch.uneven = stmt.block.annotations.get(UNEVEN, launch.uneven)
            always = isinstance(stmt.predicate, tirx.IntImm)
            return when([] if always else [stmt.predicate], visit(stmt.block.body, dealt))
        if isinstance(stmt, tirx.SeqStmt):
            return sequence(visit(part, dealt) for part in statements(stmt) if not isinstance(part, tirx.AllocBuffer))
        if isinstance(stmt, IfThenElse):
            return when([stmt.condition], visit(stmt.then_case, dealt))
        if mark(stmt, THREADS):
            digit = int(mark(stmt, THREADS)), int(stmt.extent)
            values[stmt.loop_var] = launch.digit(*digit) if digit[1] > 1 else 0
            return visit(stmt.body, [*dealt, digit] if digit[1] > 1 else dealt)
        if mark(stmt, marks.RING) and mark(stmt, marks.GATHER):  # one warpgroup, the producer's, makes these moves
            return rebuilt(stmt, visit(stmt.body, [(GROUP, threads // GROUP)]))
        if mark(stmt, marks.RING) or mark(stmt, marks.OUTGOING):  # no thread makes these elements' moves
            return rebuilt(stmt, visit(stmt.body, [(1, threads)]))
        if isinstance(stmt, For):
            return visit(stmt.body, dealt) if mark(stmt, marks.GRID) else rebuilt(stmt, visit(stmt.body, dealt))
        if isinstance(stmt, BufferStore) and stmt.buffer.scope() != LOCAL:
            return when(launch.one_of_each(dealt), stmt)
        return stmt

    body = visit(root, [])
    return substitute(body, values), launch


def started_early(func: PrimFunc) -> PrimFunc:
    """Programmatic dependent launch: the grid starts while the kernel that writes its inputs may still be running."""
    return func.with_attr(LAUNCH_PARAMETERS, [EARLY_START])


def without_restrict(func: PrimFunc) -> PrimFunc:
    """A kernel that starts early loses `__restrict__`, which TVM gives to every kernel as it splits it from the host.

    With that, NVRTC takes an input for constant while the grid runs, reads it by `ld.global.nc`, and may move the read
    above `griddepcontrol.wait`. A plain load cannot pass that instruction, whose asm clobbers memory.
    """
    return func.without_attr("tirx.noalias") if EARLY_START in func.attrs.get(LAUNCH_PARAMETERS, ()) else func


def skipping_empty_tiles(program: Stmt) -> Stmt:
    """All that follows a definition's `skip_unless` goes under its condition."""
    stmts = statements(program)
    for n, stmt in enumerate(stmts):
        if isinstance(stmt, Bind) and is_call(stmt.value, "likely"):
            return sequence([*stmts[:n], when([stmt.value.args[0]], sequence(stmts[n + 1 :]))])
    return program


def wrap(body: Stmt, launch: Launch) -> Stmt:
    thread, warp = unsigned(launch.thread), Var("warp", "uint32")
    start: list[Stmt] = []
    if launch.producers:  # the shuffle tells ptxas that a warp agrees, so descriptors stay in uniform registers
        start.append(Bind(warp, T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), thread >> T.uint32(5), 0, WARP, WARP)))
    for (stride, extent), var in launch.digits.items():
        number, step = (warp, stride // WARP) if launch.producers and stride % WARP == 0 else (thread, stride)
        start.append(Bind(var, tirx.truncmod(T.truncdiv(number, unsigned(step)), unsigned(extent)).astype("int32")))
    blocks = launch.blocks
    if blocks is None:
        blocks = math.prod(loop.extent for loop in launch.grid)
        order = TileOrder(launch.grid, launch.uneven)
        launch.host += order.host
        start += [*order.locate(launch.block), *launch.follow()]
    # Told that one block a multiprocessor will do, ptxas spends registers on hiding latency.
    body = AttrStmt(
        0, "tirx.launch_bounds_min_blocks_per_sm", T.int32(1), sequence([*start, skipping_empty_tiles(body)])
    )
    axes = [(launch.thread, "threadIdx.x", launch.threads + launch.producers), (launch.block, "blockIdx.x", blocks)]
    axes += [(Var("rank", "int32"), "clusterCtaIdx.x", launch.cluster)] * (launch.cluster > 1)
    for var, tag, extent in axes:
        body = AttrStmt(tirx.IterVar(Range(0, extent), var, 1, tag), "thread_extent", tirx.convert(extent), body)
    return sequence([*launch.host, body])
