"""Shared memory: where each tile lies, and a swizzle that keeps its accesses free of bank conflicts."""

import math
from collections.abc import Collection, Sequence

from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx import Buffer, Stmt

from tir_kernels.intrinsics.warp import SHARED
from tir_kernels.lowering import marks
from tir_kernels.lowering.invariants import invariant
from tir_kernels.lowering.ir import (
    buffers,
    find,
    is_call,
    item_bytes,
    like,
    mark,
    mentions,
    partition,
    reindex,
    rewrite,
    sequence,
    shape_of,
    size_bytes,
    statements,
    terms,
)
from tir_kernels.lowering.launch import Launch
from tir_kernels.specs.kernel import LINE


class Pool:
    """Tiles share memory if no statement at the top of the kernel lies within the lives of both.

    `bulk` are those that TMA moves. Its swizzle goes by the address, so all tiles then start where the pattern does.
    """

    def __init__(self, body: Stmt, bulk: Collection[Buffer] = ()) -> None:
        self.bulk, unit = bulk, 8 * LINE if bulk else LINE
        lives: dict[Buffer, list[int]] = {}
        for position, stmt in enumerate(statements(body)):
            for tile in buffers(stmt, SHARED):
                lives.setdefault(tile, []).append(position)
        self.spans: dict[Buffer, range] = {}
        for tile, life in lives.items():
            taken = (span.stop for other, span in self.spans.items() if bulk or lives[other][-1] >= life[0])
            start = max(taken, default=0)
            self.spans[tile] = range(start, start + -(-size_bytes(tile) // unit) * unit)
        self.size = max((span.stop for span in self.spans.values()), default=0)
        self.memory = tirx.decl_buffer([self.size], "uint8", "pool", scope=SHARED, data_alignment=unit, layout=None)

    def check_budget(self, budget: int | None) -> None:
        """Configs are chosen to fit a card by what they promise. A kernel that takes more would fail on some card."""
        if budget is not None and self.size > int(budget):
            tiles = ", ".join(f"{tile.name} {len(span)}" for tile, span in self.spans.items())
            raise ValueError(
                f"the tiles take {self.size} bytes of shared memory ({tiles}), but the tiling allows {int(budget)}: "
                "load fewer or smaller tiles, read single elements instead, or give gemm_tiling extra_shared_bytes"
            )

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return self.spans[a].start < self.spans[b].stop and self.spans[b].start < self.spans[a].stop


def place_tiles(body: Stmt, launch: Launch, pool: Pool) -> Stmt:
    if not pool.spans:
        return body
    memory, layouts = pool.memory, Layouts(body, launch, pool.bulk)
    declarations, moves = [tirx.AllocBuffer(memory)], {}
    for tile, span in pool.spans.items():
        view = like(tile, [math.prod(shape_of(tile))])
        declarations.append(tirx.DeclBuffer(view, data=tirx.ptr_byte_offset(memory.data, span.start, tile.dtype)))
        moves[tile] = view, lambda at, tile=tile: [layouts.offset(tile, at, 1)]

    def in_bytes(call: Call) -> Expr:
        """An instruction's operand then needs no scaling, and takes the rest of its address as an immediate."""
        if not (is_call(call, "address_of") and getattr(call.args[0], "source", None) in pool.spans):
            return call
        tile = call.args[0].source
        place = layouts.offset(tile, list(call.args[0].indices), item_bytes(tile))
        return tirx.ptr_byte_offset(memory.data, place + pool.spans[tile].start, tile.dtype)

    return sequence([*declarations, reindex(rewrite(body, Call, in_bytes), moves)])


def narrow_panels(body: Stmt) -> Stmt:
    moves = {}
    for load in (loop for loop in find(body, tirx.For) if mark(loop, marks.PANEL)):
        (tile,) = buffers(load, SHARED, tirx.BufferStore)
        moves[tile] = like(tile, tile.shape, panel=int(mark(load, marks.PANEL))), list
    return reindex(body, moves)


def panel_of(tile: Buffer) -> int | None:
    """The columns of a panel, if the tile is swizzled. Words are laid out for their readers already."""
    (*_, rows, cols), item = shape_of(tile), item_bytes(tile)
    panel = tile.offset_factor if tile.offset_factor > 1 else math.gcd(cols, LINE // item)
    return None if rows % 8 or panel * item < 32 or tile.dtype == "int32" else panel


class Layouts:
    """A tile is cut into panels whose rows are at most a line. In a line, 16-byte pieces are permuted by the row."""

    def __init__(self, body: Stmt, launch: Launch, bulk: Collection[Buffer]) -> None:
        self.analyzer, self.digits, self.bulk = launch.analyzer(body), launch.extents(), bulk
        self.loops = {loop.loop_var for loop in find(body, tirx.For)}

    def offset(self, tile: Buffer, indices: list[Expr], unit: int) -> Expr:
        """Of an element within its tile, counting `unit` for each element."""
        (*outer, rows, cols), item = shape_of(tile), item_bytes(tile)
        *lead, row, col = indices
        plane = tirx.const(0, "int32")
        for index, size in zip(lead, outer, strict=True):
            plane = plane * size + index
        if not (panel := panel_of(tile) or 0):
            return ((plane * rows + row) * cols + col) * unit

        def swizzled(row: Expr, col: Expr) -> tuple[Expr, Expr]:
            """The bits that the swizzle changes, and the rest."""
            flat = (col // panel * rows + row) * panel + col % panel
            piece, pieces = 16 // item, panel * item // 16
            line = row // (8 // pieces) % pieces
            # Fragments of float32 read 32 bytes of a row, from four rows in a run or from every second one.
            if item == 4 and tile not in self.bulk:
                line = (row // (8 // pieces) % (pieces // 2) ^ (row // 4 % 2 if pieces == 8 else 0)) * 2
            low, rest = (self.analyzer.simplify(x) for x in (flat // piece % 8, flat - flat // piece % 8 * piece))
            return low ^ line, rest

        # As (the thread's offset ^ a constant) + a constant, all of a tile's addresses cost a few registers.
        (my_row, rest_row), (my_col, rest_col) = (partition(index, self.is_own) for index in (row, col))
        if not (self.apart(my_row, rest_row, 8) and self.apart(my_col, rest_col, panel)):
            my_row, my_col, rest_row, rest_col = row, col, *[tirx.const(0, "int32")] * 2
        (my_low, mine), (low, rest) = swizzled(my_row, my_col), swizzled(rest_row, rest_col)
        piece, own = 16 // item * unit, my_low * (16 // item * unit) + mine * unit
        if unit > 1 and not mentions(own, self.loops):
            return (invariant(own) ^ low * piece) + (rest + plane * (rows * cols)) * unit
        return ((my_low ^ low) * piece + mine * unit) + (rest + plane * (rows * cols)) * unit

    def is_own(self, term: Expr) -> bool:
        return mentions(term, self.digits)

    def apart(self, a: Expr, b: Expr, modulus: int) -> bool:
        """Whether a + b can be had with no carry among the bits below `modulus`."""
        return not self.bits(a, modulus) & self.bits(b, modulus)

    def bits(self, index: Expr, modulus: int) -> int:
        values = {0}
        for term, factor in terms(index):
            bound = self.analyzer.const_int_bound(term)
            choices: Sequence[int] = range(bound.min_value, min(bound.max_value + 1, bound.min_value + modulus))
            values = {(value + choice * factor) % modulus for value in values for choice in choices}
        return sum(bit for bit in (1 << n for n in range(modulus.bit_length())) if any(v & bit for v in values))
