"""Software pipelining: a loop's copies run ahead of its arithmetic. Nothing here knows which kernel it is.

The trip count may be any run-time value. There is no peeled tail: a copy for an iteration past the end is switched off.
"""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import BufferStore, Evaluate, For, Stmt

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.intrinsics.warp import LOCAL, SHARED
from tir_kernels.lowering import marks
from tir_kernels.lowering.barriers import barrier, commit, wait
from tir_kernels.lowering.invariants import opaque
from tir_kernels.lowering.ir import (
    buffers,
    lets_for,
    like,
    mark,
    rebound,
    rebuilt,
    reindex,
    rewrite,
    sequence,
    statements,
    substitute,
    unrolled,
    unsigned,
    when,
)
from tir_kernels.lowering.launch import Launch


def inject_pipelines(body: Stmt, launch: Launch) -> Stmt:
    def lower(parent: tirx.SeqStmt) -> Stmt:
        done: list[Stmt] = []
        for stmt in statements(parent):
            if not mark(stmt, marks.STAGES):
                done.append(stmt)
                continue
            loop_type = Multistage if int(mark(stmt, marks.STAGES)) > 1 else SingleStage
            prologue, rest = loop_type(stmt, launch).lower()
            start = len(done)  # the first copies start before whatever only sets registers up
            while start and isinstance(done[start - 1], For) and is_setup(done[start - 1]):
                start -= 1
            done[start:] = [*prologue, *done[start:], *rest]
        return sequence(done)

    def enclose(loop: For) -> Stmt:
        alone = mark(loop.body, marks.STAGES)
        return rebuilt(loop, lower(loop.body)) if alone else loop

    return rewrite(rewrite(body, tirx.SeqStmt, lower), For, enclose)


def is_setup(nest: For) -> bool:
    return not (mark(nest, SCAN) or buffers(nest, "global") or buffers(nest, SHARED, BufferStore))


def only_if(condition: Expr, copy: For) -> For:
    """The condition goes around the copy's stores, where it becomes the instruction's predicate."""
    return rewrite(copy, BufferStore, lambda store: when([condition], store))


class Loop:
    def __init__(self, loop: For, launch: Launch) -> None:
        self.loop, self.launch, self.now = loop, launch, loop.loop_var
        self.stages, self.body = int(mark(loop, marks.STAGES)), statements(loop.body)
        self.copies = [stmt for stmt in self.body if mark(stmt, marks.COPY)]
        # What the copies need of the step's bindings, such as a block's number from a list, is bound ahead with them.
        self.lets = lets_for(self.copies, self.body)
        self.body = [stmt for stmt in self.body if not any(map(stmt.same_as, self.lets))]
        self.bound: dict[str, tuple[list[Stmt], dict[Var, Expr | int]]] = {}  # by the iteration that they are for
        self.rings = {b: like(b, [self.stages, *b.shape]) for b in buffers(self.copies, SHARED, BufferStore)}

    def at(self, stmts: Sequence[Stmt], index: Expr | int) -> list[Stmt]:
        """The statements as of iteration `index`, on its slot of each ring."""
        slot = tirx.truncmod(unsigned(index), unsigned(self.stages)).astype("int32")
        if self.stages.bit_count() == 1 and any(mark(stmt, marks.STEPS) for stmt in self.body):
            # If NVRTC sees that a slot's offset has zero low bits, it adds each address's constant with an `or`. That
            # costs an instruction, where a plain sum goes into the load's immediate offset for nothing.
            slot = opaque(slot)
        moves = {tile: (ring, lambda at: [slot, *at]) for tile, ring in self.rings.items()}
        return [reindex(substitute(stmt, self.values(index)), moves) for stmt in stmts]

    def values(self, index: Expr | int) -> dict[Var, Expr | int]:
        """What the loop's variable and the copies' bindings stand for in iteration `index`."""
        if str(index) not in self.bound:
            self.bound[str(index)] = rebound(self.lets, {self.now: index})
        return self.bound[str(index)][1]

    def carry_look_ups(self, reach: int) -> tuple[list[Stmt], list[Stmt]]:
        """Keeps the bindings that read a tensor in registers, from the iteration that first needs each to its own.

        An iteration starts copies for up to `reach` later ones. Left alone it would look up all of those again, and
        wait for the nearest ahead of its first product. Now it looks up the farthest, and passes the others down.
        Gives the statements that fill the registers before the loop, and those that end an iteration.
        """
        fill: list[Stmt] = []
        shift: list[Stmt] = []
        for place, let in enumerate(self.lets):
            if not buffers(let.value, "global"):
                continue
            held = tirx.decl_buffer([1, reach], let.var.ty.dtype, let.var.name, scope=LOCAL, layout=None)
            for ahead in range(reach):
                fill.append(BufferStore(held, self.values(ahead)[let.var], [0, ahead]))
                shift.append(BufferStore(held, self.values(self.now + (ahead + 1))[let.var], [0, ahead]))
                variable = self.values(self.now + ahead)[let.var]
                self.bound[str(self.now + ahead)][0][place] = tirx.Bind(variable, held[0, ahead])
        return fill, shift

    def with_lets(self, stmts: Sequence[Stmt]) -> list[Stmt]:
        """All the bindings come first, so that their loads are under way together."""
        return [*lets_for(stmts, [let for lets, _ in self.bound.values() for let in lets]), *stmts]

    def issue(self, copies: Sequence[Stmt], index: Expr | int) -> list[Stmt]:
        return [only_if(index < self.loop.extent, copy) for copy in self.at(copies, index)]

    def synchronize(self) -> Stmt:
        """A barrier among the threads that share the tiles: all of them, or under sliced-K one slice's team."""
        team = int(mark(self.loop, marks.TEAM) or self.launch.threads)
        if team == self.launch.threads:
            return barrier()
        if team == 32:
            return Evaluate(T.cuda.warp_sync())
        number = self.launch.digit(team, self.launch.threads // team) + 1  # barrier 0 is the whole block's
        return Evaluate(T.ptx.bar.sync(unsigned(number), unsigned(team)))

    def finish(self, prologue: Sequence[Stmt], body: Sequence[Stmt], reach: int) -> tuple[list[Stmt], list[Stmt]]:
        """The prologue and the loop. After the last barrier the rings' memory is free for other tiles."""
        fill, shift = self.carry_look_ups(reach)
        marked = {SCAN: 1, marks.STAGES: 0, marks.RINGS: list(self.rings.values()), "disable_unroll": True}
        loop = rebuilt(self.loop, sequence(self.with_lets([*body, *shift])), **marked)
        return self.with_lets([*prologue, *fill]), [loop, barrier()]


class SingleStage(Loop):
    """One slot a tile: each is filled while the one before it is used. The loop must use its tiles one by one."""

    def lower(self) -> tuple[list[Stmt], list[Stmt]]:
        groups: list[tuple[list[Stmt], list[Stmt]]] = []  # copies that stand together, and the work after them
        for stmt in self.body:
            if not groups or (mark(stmt, marks.COPY) and groups[-1][1]):
                groups.append(([], []))
            groups[-1][0 if mark(stmt, marks.COPY) else 1].append(stmt)
        body: list[Stmt] = []
        for n, (_, work) in enumerate(groups):
            following = groups[(n + 1) % len(groups)][0]
            if set(buffers(following, SHARED)) & set(buffers(work, SHARED)):
                raise ValueError("with one stage, a tile is filled while it is still in use")
            copies = self.issue(following, self.now + int(n + 1 == len(groups)))
            body += [*copies, commit(), *self.at(work, self.now), wait(0), self.synchronize()]
        prologue = [*self.issue(groups[0][0], 0), commit(), wait(0), self.synchronize()]
        return self.finish(prologue, body, reach=1)


class Multistage(Loop):
    """Two or more slots a tile, and one barrier an iteration, placed just after the iteration's last read of a ring.

    That barrier does two jobs: the next iteration's tiles become visible, and this one's slots may be filled again.
    The work after it, in a matrix product the last step's mma, hides the latency of the next tile's first ldmatrix.
    """

    def __init__(self, loop: For, launch: Launch) -> None:
        super().__init__(loop, launch)
        self.steps: list[list[Stmt]] = []
        self.carried: list[Stmt] = []  # the first step's prefetch, which runs in the iteration before
        self.first: list[Stmt] = []  # the copies that start right after the barrier
        self.before: dict[int, list[Stmt]] = {}  # those that start before a given step
        self.last = [copy for copy in self.copies if mark(copy, marks.COPY) == marks.DEPOSIT]
        long_steps = self.find_steps()
        filled_late = set(buffers([s for s in self.body if s not in self.copies], SHARED, BufferStore))
        if stale := filled_late.intersection(buffers(self.carried, SHARED, TensorLoad)):
            raise ValueError(f"{stale.pop().name} is prefetched for the next step, which has yet to write it")
        self.cut = 1 + max(n for n, step in enumerate(self.steps) if self.reads_ring(step))
        self.spread([self.first, *(self.before.setdefault(n, []) for n in long_steps if n < self.cut)])

    def reads_ring(self, step: list[Stmt]) -> bool:
        return any(buffer in self.rings for buffer in buffers(step, SHARED, TensorLoad))

    def find_steps(self) -> list[int]:
        """Sorts the body into steps and copies. Gives the steps of unrolled products, beside which copies can hide."""
        long_steps: list[int] = []
        for stmt in self.body:
            if mark(stmt, marks.STEPS):
                parts = [statements(step) for step in unrolled(stmt)]
                early = [[s for s in part if mark(s, marks.PREFETCH)] for part in parts]
                self.carried += early[0]
                for part, ahead in zip(parts, [*early[1:], []], strict=True):
                    long_steps.append(len(self.steps))
                    self.steps.append([*ahead, *(s for s in part if not mark(s, marks.PREFETCH))])
            elif not mark(stmt, marks.COPY):
                self.steps.append([stmt])
            elif not mark(stmt, marks.SPREAD) and mark(stmt, marks.COPY) != marks.DEPOSIT:
                (self.before.setdefault(len(self.steps), []) if self.steps else self.first).append(stmt)
        return long_steps

    def spread(self, points: list[list[Stmt]]) -> None:
        """Deals the copies that are marked SPREAD out evenly, so that no burst of them stalls the tensor cores."""
        spread = [copy for copy in self.copies if mark(copy, marks.SPREAD)]
        pieces = [For(c.loop_var, 0, 1, c.kind, body, None, c.annotations) for c in spread for body in unrolled(c)]
        for n, piece in enumerate(pieces):
            points[n * len(points) // len(pieces)].append(piece)

    def lower(self) -> tuple[list[Stmt], list[Stmt]]:
        now, lead = self.now, self.stages - 1
        everything = [*self.first, *(copy for copies in self.before.values() for copy in copies), *self.last]
        # A group is committed even when it is empty, so that the count in the wait holds to the last iteration.
        prologue = [stmt for index in range(lead) for stmt in (*self.issue(everything, index), commit())]
        prologue += [*self.issue(self.first, lead), wait(lead - 1), self.synchronize(), *self.at(self.carried, 0)]
        body: list[Stmt] = []
        for n, step in enumerate(self.steps[: self.cut]):
            # The step's prefetches go before its copies, since ptxas will not move a load up across a cp.async.
            ahead = sum(bool(mark(stmt, marks.PREFETCH)) for stmt in step)
            copies = self.issue(self.before.get(n, []), now + lead)
            body += [*self.at(step[:ahead], now), *copies, *self.at(step[ahead:], now)]
        body += [*self.issue(self.last, now + lead), commit(), wait(lead - 1), self.synchronize()]
        body += [*self.at(self.carried, now + 1), *self.issue(self.first, now + (lead + 1))]
        body += [stmt for step in self.steps[self.cut :] for stmt in self.at(step, now)]
        return self.finish(prologue, body, reach=lead + 1 if self.first else lead)
