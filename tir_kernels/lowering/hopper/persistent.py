"""One thread block a multiprocessor, which takes tile after tile. Its producer loads the next while this one ends."""

import math

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, For, ForKind, IfThenElse, Stmt

from tir_kernels.definitions.blocks import WALK
from tir_kernels.intrinsics.warp import GROUP, WARP
from tir_kernels.lowering import marks
from tir_kernels.lowering.hopper.order import PEELED
from tir_kernels.lowering.hopper.program import Code, run
from tir_kernels.lowering.ir import find, is_extern, mark, mentions, rewrite_marked, sequence, when
from tir_kernels.lowering.launch import Launch, skipping_empty_tiles
from tir_kernels.lowering.tiles import TileOrder

REGISTERS = {2: (24, 240), 3: (32, 160), 4: (24, 112)}  # of a producer's and a consumer's thread, by consumer groups
REGISTERS_FOR_LOOK_UPS = REGISTERS | {2: (56, 224)}  # a producer that looks up its boxes or its tiles needs more
GATHERING_REGISTERS = {2: (56, 224), 3: (56, 152), 4: (56, 104)}  # such a producer's threads each hold their rows


class Grid:
    def __init__(self, launch: Launch, body: Stmt) -> None:
        self.launch, self.loops, self.ranks = launch, list(launch.grid), []
        self.gathers = any(mark(loop, marks.GATHER) for loop in find(body, For))  # all the producer's threads then run
        self.walks = any(is_extern(bind.value, WALK) for bind in find(body, Bind))
        self.differing: set[Var] = set()  # the values that differ within a cluster
        launch.cluster = max(int(mark(loop, marks.CLUSTER) or 1) for loop in launch.grid)
        self.rank = tirx.truncmod(launch.block, launch.cluster)
        for n, loop in enumerate(launch.grid):
            if int(mark(loop, marks.CLUSTER) or 1) > 1:  # so a block's tile may lie past the end
                pairs = T.truncdiv(loop.extent + (launch.cluster - 1), launch.cluster)
                self.loops[n] = For(T.int32(), 0, pairs, loop.kind, loop.body, None, loop.annotations)
                self.ranks.append(Bind(loop.loop_var, self.loops[n].loop_var * launch.cluster + self.rank))
                self.differing.add(loop.loop_var)
        for bind in find(body, Bind):
            self.differing |= {bind.var} if mentions(bind.value, self.differing) else set()
        self.tiles, self.clusters = Var("tiles", "int32"), Var("clusters", "int32")
        most = T.truncdiv(tirx.call_extern("int32", "tk_multiprocessors"), launch.cluster)
        self.order = TileOrder(self.loops, launch.uneven, persistent=True)
        launch.host += [*self.order.host, Bind(self.tiles, math.prod(loop.extent for loop in self.loops))]
        launch.host += [Bind(self.clusters, T.min(self.tiles, most))]
        launch.blocks, launch.producers = self.clusters * launch.cluster, GROUP

    def sharers(self, load: Stmt) -> int:
        """How many blocks want just this tile, and each fetch an equal share of its rows."""
        if mark(load, marks.GATHER) or mentions(load, self.differing):
            return 1
        return 1 if int(find(load, For)[-2].extent) % self.launch.cluster else self.launch.cluster

    def each_tile(self, body: Stmt) -> Stmt:
        """The blocks are dealt tiles back and forth, which evens out tiles whose work falls steadily."""
        wave, tile, own = Var("wave", "int32"), Var("tile", "int32"), T.truncdiv(self.launch.block, self.launch.cluster)
        place = tirx.Select(tirx.truncmod(wave, 2) == 0, own, self.clusters - 1 - own)
        work = sequence([*self.order.locate(tile), *self.ranks, *self.launch.follow(), skipping_empty_tiles(body)])
        turn = sequence([Bind(tile, wave * self.clusters + place), when([tile < self.tiles], work)])
        waves = T.truncdiv(self.tiles - 1, self.clusters) + 1
        return For(wave, 0, waves, ForKind.SERIAL, turn, None, {"disable_unroll": True})

    @property
    def warp(self) -> Var:
        return self.launch.digit(WARP, (self.launch.threads + GROUP) // WARP)

    @property
    def issuer(self) -> Expr:
        """A warp's number in the producer's warpgroup, which comes after the consumers'."""
        return self.warp - self.launch.threads // WARP

    def by_issuers(self, code: Code, issuers: int = 1) -> Stmt:
        """Run by one thread of each of the producer's first so many warps."""
        is_issuer = self.warp == self.launch.threads // WARP if issuers == 1 else self.issuer < issuers
        return when([is_issuer], when([T.cuda.elect_sync() != 0], run(code)))

    def assemble(self, once: Code, reset: Code, producer: Code, consumer: Code, issuers: int) -> Stmt:
        launch, groups = self.launch, self.launch.threads // GROUP
        producer = [*producer] if self.gathers else [self.by_issuers(producer, issuers)]
        if groups > 1:
            budgets = REGISTERS_FOR_LOOK_UPS if issuers > 1 or self.walks else REGISTERS
            few, many = (GATHERING_REGISTERS if self.gathers else budgets)[groups]
            producer.insert(0, T.ptx.setmaxnreg.dec.sync.aligned.u32(few))
            consumer = [T.ptx.setmaxnreg.inc.sync.aligned.u32(many), *consumer]
        return run(
            [
                *reset,
                when([launch.thread == 0], run([*once, T.ptx.fence.mbarrier_init.release.cluster()])),
                T.cuda.cluster_sync() if launch.cluster > 1 else T.cuda.cta_sync(),
                IfThenElse(self.warp >= launch.threads // WARP, run(producer), run(consumer)),
            ]
        )


def branches_for_peeled(body: Stmt) -> Stmt:
    return rewrite_marked(body, PEELED, lambda loop: when([loop.extent > 0], loop.body))
