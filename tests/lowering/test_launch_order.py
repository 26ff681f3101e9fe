"""The order in which a grid's tiles start, worked out from the statements that a kernel runs."""

import heapq
import operator
from itertools import product

import pytest
from tvm import tirx
from tvm.script import tirx as T

from tir_kernels.lowering import marks
from tir_kernels.lowering.launch import locate_block

MULTIPROCESSORS = 132
OPERATIONS = {"Div": operator.floordiv, "Min": min, "Max": max, "BitwiseAnd": operator.and_}


def evaluate(expr, values):
    match kind := type(expr).__name__:
        case "IntImm":
            return expr.value
        case "Var":
            return values[expr]
        case "Cast":
            return evaluate(expr.value, values)
        case "Select":
            return evaluate(expr.true_value if evaluate(expr.condition, values) else expr.false_value, values)
    operation = OPERATIONS.get(kind) or getattr(operator, kind.lower())
    result = operation(evaluate(expr.a, values), evaluate(expr.b, values))
    assert 0 <= result < 2**32
    return result


def order(extents, uneven, persistent):
    """Of a grid whose last loop but two starts the rows, which are launched in groups of 8."""
    notes = [{}] * (len(extents) - 3) + [{marks.GROUP: 8}, {}, {marks.UNEVEN: uneven}]
    grid = [
        tirx.For(T.int32(), 0, extent, tirx.ForKind.SERIAL, tirx.Evaluate(0), None, note)
        for extent, note in zip(extents, notes, strict=True)
    ]
    binds = locate_block(grid, block := T.int32(), persistent)
    for number, _ in enumerate(product(*map(range, extents))):
        values = {block: number}
        for bind in binds:
            values[bind.var] = evaluate(bind.value, values)
        yield tuple(values[loop.loop_var] for loop in grid)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("uneven", ["", marks.RISING, marks.FALLING])
@pytest.mark.parametrize("extents", [(1, 1, 1), (2, 3, 3, 5), (1, 16, 2), (3, 7, 41)])
def test_every_tile_starts_once(extents, uneven, persistent):
    assert sorted(order(extents, uneven, persistent)) == list(product(*map(range, extents)))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("extents", [(1, 32, 8), (1, 32, 16), (8, 12, 8)])
def test_causal_tiles_of_short_sequences_end_together(extents, persistent):
    work = [2 + tile for *_, tile in order(extents, marks.RISING, persistent)]
    ends = [0] * MULTIPROCESSORS
    for number, cost in enumerate(work):
        wave, place = divmod(number, MULTIPROCESSORS)
        if persistent:
            ends[~place if wave % 2 else place] += cost
        else:
            heapq.heapreplace(ends, ends[0] + cost)
    assert max(ends) <= 1.1 * sum(work) / MULTIPROCESSORS
