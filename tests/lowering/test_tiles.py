"""The order in which a grid's tiles start, worked out from the statements that a kernel runs."""

import heapq
import math
import operator
from itertools import product

import pytest
from tvm import tirx
from tvm.script import tirx as T

from tir_kernels.lowering import marks
from tir_kernels.lowering.tiles import TileOrder

MULTIPROCESSORS = 132
OPERATIONS = {"Div": operator.floordiv, "Min": min, "Max": max, "BitwiseAnd": operator.and_, "RShift": operator.rshift}


def evaluate(expr, values):
    match kind := type(expr).__name__:
        case "IntImm":
            return expr.value
        case "Var":
            return values[expr]
        case "Cast":
            return evaluate(expr.value, values) % 2**expr.ty.dtype.bits
        case "Call":  # `unsimplified`
            return evaluate(expr.args[1], values)
        case "Select":
            return evaluate(expr.true_value if evaluate(expr.condition, values) else expr.false_value, values)
    operation = OPERATIONS.get(kind) or getattr(operator, kind.lower())
    result = operation(evaluate(expr.a, values), evaluate(expr.b, values))
    assert 0 <= result < 2**expr.ty.dtype.bits
    return result


def order(extents, uneven, persistent, numbers=None):
    """Of a grid whose last loop but two starts the rows, which are launched in groups of 8."""
    notes = [{}] * (len(extents) - 3) + [{marks.GROUP: 8}, {}, {marks.REVERSE: 1}]
    grid = [
        tirx.For(T.int32(), 0, extent, tirx.ForKind.SERIAL, tirx.Evaluate(0), None, note)
        for extent, note in zip(extents, notes, strict=True)
    ]
    block, flag = T.int32(), T.bool()
    tiles = TileOrder(grid, None if uneven is None else flag, persistent)
    binds = [*tiles.host, *tiles.locate(block)]
    for number in numbers or range(math.prod(extents)):
        values = {block: number, flag: uneven}
        for bind in binds:
            values[bind.var] = evaluate(bind.value, values)
        yield tuple(values[loop.loop_var] for loop in grid)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("uneven", [None, False, True])
@pytest.mark.parametrize("extents", [(1, 1, 1), (2, 3, 3, 5), (1, 16, 2), (3, 7, 41)])
def test_every_tile_starts_once(extents, uneven, persistent):
    assert sorted(order(extents, uneven, persistent)) == list(product(*map(range, extents)))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("extents", [(1, 32, 8), (1, 32, 16), (8, 12, 8)])
def test_causal_tiles_of_short_sequences_end_together(extents, persistent):
    work = [2 + tile for *_, tile in order(extents, True, persistent)]
    ends = [0] * MULTIPROCESSORS
    for number, cost in enumerate(work):
        wave, place = divmod(number, MULTIPROCESSORS)
        if persistent:
            ends[~place if wave % 2 else place] += cost
        else:
            heapq.heapreplace(ends, ends[0] + cost)
    assert max(ends) <= 1.1 * sum(work) / MULTIPROCESSORS


@pytest.mark.parametrize("extents", [(3, 7, 1, 102_261_126), (46_341, 1, 1, 46_340), (1, 65_537, 32_767, 1)])
def test_last_tiles_of_a_grid_of_nearly_2_to_the_31(extents):
    """Both ends of the outermost loop's last index, where a rounded quotient would be off by one."""
    (planes, *rows, _), size = extents, math.prod(extents)
    ends = list(order(extents, None, False, [size - 1, size - size // planes]))
    assert ends == [(planes - 1, *(n - 1 for n in rows), 0), (planes - 1, 0, 0, extents[-1] - 1)]
