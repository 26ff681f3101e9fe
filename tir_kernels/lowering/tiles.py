"""The order in which a grid's tiles start: from a tile's number, the index of each loop.

All tiles are numbered along the grid's x axis, which takes 2^31 thread blocks where y and z take only 65,535.
"""

import math

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, For, Stmt

from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import mark, unsigned

AT_ONCE = 256  # about how many tiles a large card runs in one wave, or in two if its thread blocks are persistent

UNSIMPLIFIED = "__forceinline__ __device__ uint32_t unsimplified(uint32_t value) { return value; }\n"

Divisor = tuple[Expr, Expr]  # the divisor, and its `reciprocal`


def let(binds: list[Stmt], value: Expr) -> Expr:
    binds.append(Bind(Var("place", str(value.ty.dtype)), value))
    return binds[-1].var


def unsimplified(value: Expr) -> Expr:
    """The same value, to NVRTC. TVM would spend seconds on trying to simplify all that uses a chain of divisions."""
    return T.cuda.func_call("unsimplified", value, source_code=UNSIMPLIFIED, return_type="uint32")


def reciprocal(divisor: Expr) -> Expr:
    """2^63 / divisor, rounded up. That is exact enough for any number and positive divisor up to 2^31."""
    return T.truncdiv(T.uint64(2**63 - 1), divisor.astype("uint64")) + T.uint64(1)


def divide(binds: list[Stmt], number: Expr, divisor: Divisor) -> tuple[Expr, Expr]:
    """The quotient and remainder of a number below 2^31, by two multiplications: a GPU has no division."""
    value, inverse = divisor
    twice, word = (number * T.uint32(2)).astype("uint64"), T.uint64(32)
    low, high = (half.astype("uint32").astype("uint64") for half in (inverse, inverse >> word))
    quotient = let(binds, unsimplified(unsigned(twice * high + (twice * low >> word) >> word)))
    return quotient, let(binds, number - quotient * value)


class TileOrder:
    """Thread block swizzling, like Triton's GROUP_SIZE_M: tiles start in bands of rows, each column by column.

    The loops from the one marked GROUP to the last but one count the rows, and the last loop the columns. Bands are
    kept short, so that the operands which their tiles share stay in L2.

    Where tiles are `uneven`, as under a causal mask, a band starts its heaviest first. The card gives each tile to
    whichever multiprocessor is free, so only the last band must be long enough for its light tiles to fill in beside
    its heavy ones. `persistent` thread blocks have fixed shares instead. Then every band must be that long, and every
    other band runs backwards, to even the shares out.
    """

    def __init__(self, grid: list[For], uneven: Expr | None, persistent: bool = False) -> None:
        self.grid, self.persistent = grid, persistent
        self.host: list[Stmt] = []  # works out all that depends on the sizes alone
        self.extents = [self.divisor(loop.extent) for loop in grid]
        self.start = next((n for n, loop in enumerate(grid) if int(mark(loop, marks.GROUP) or 1) > 1), None)
        if self.start is None:
            return
        *rows, width = (extent for extent, _ in self.extents[self.start :])
        height, group, fewest = math.prod(rows), unsigned(int(mark(grid[self.start], marks.GROUP))), unsigned(1)
        if uneven is not None:
            enough = T.truncdiv(unsigned(AT_ONCE * (1 if persistent else 2) - 1), width) + 1
            fewest = tirx.Select(uneven, T.max(group, enough), fewest)
            group = T.max(group, fewest) if persistent else group
        self.last = let(self.host, T.truncdiv(height - T.min(height, fewest), group))  # this band takes all the rest
        self.plane, self.band = self.divisor(height * width), self.divisor(group * width)
        self.heights = self.divisor(height - self.last * group), self.divisor(group)

    def divisor(self, value: Expr) -> Divisor:
        value = let(self.host, T.max(unsigned(value), unsigned(1)))
        return value, let(self.host, reciprocal(value))

    def locate(self, number: Expr) -> list[Stmt]:
        binds: list[Stmt] = []

        def settle(loop: For, index: Expr) -> None:
            index = index.astype("int32")
            binds.append(Bind(loop.loop_var, loop.extent - 1 - index if mark(loop, marks.REVERSE) else index))

        def peel(number: Expr, loops: range) -> None:
            for n in reversed(loops):
                number, index = (number, number) if n == loops[0] else divide(binds, number, self.extents[n])
                settle(self.grid[n], index)

        if self.start is None:
            peel(unsigned(number), range(len(self.grid)))
            return binds
        rest, within = divide(binds, unsigned(number), self.plane) if self.start else (number, unsigned(number))
        band = let(binds, T.min(divide(binds, within, self.band)[0], self.last))
        height, inverse = (tirx.Select(band == self.last, *pair) for pair in zip(*self.heights, strict=True))
        column, row = divide(binds, within - band * self.band[0], (height, inverse))
        if self.persistent:
            column = tirx.Select((self.last - band) & T.uint32(1) != 0, self.extents[-1][0] - 1 - column, column)
        settle(self.grid[-1], column)
        peel(band * self.heights[1][0] + row, range(self.start, len(self.grid) - 1))
        peel(rest, range(self.start))
        return binds
