"""The softmax-rescale epilogue, shared by fused attention and wide heads, and the statistics of a row."""

import math

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Place, f32

LOG2_E = math.log2(math.e)
LOWEST = T.min_value("float32")  # no finite logit is lower, and a hidden one (-inf) minus this is not NaN


def nonzero(row_sum: Expr) -> Expr:
    """A row that saw no key sums to 0. Taken as 1, it gives zeros and not NaN."""
    return tirx.Select(row_sum == 0.0, f32(1), row_sum)


class Rescale:
    """out = alpha * accumulator + beta * source, by row.

    alpha is 1 / row_sum on the last block of keys and 1 before it; beta is alpha times the row's rescale factor.
    `last` may be known only at run time.
    """

    def __init__(self, name: str, rows: int, factor: Formula | None, row_sum: Formula | None, last: Expr | bool):
        def alpha(i: Expr) -> Expr:
            return tirx.Select(tirx.convert(last), 1.0 / nonzero(row_sum(i)), f32(1)) if row_sum else f32(1)

        self.alpha = blocks.compute(f"{name}_alpha", (rows,), alpha)
        self.beta = blocks.compute(f"{name}_beta", (rows,), lambda i: self.alpha[i] * factor(i)) if factor else None

    def __call__(self, i: Expr, accumulator: Expr | None, source: Expr | None, first: Expr | None = None) -> Expr:
        """The source, of any dtype, is not read where `first` holds. A term that is None is left out."""
        terms = [] if accumulator is None else [self.alpha[i] * accumulator]
        if source is not None and self.beta is not None:
            term = source.astype("float32") * self.beta[i]
            terms.append(term if first is None else T.if_then_else(first, f32(0), term))
        return sum(terms[1:], terms[0])


def store_statistics(Stats: Buffer, place: Place, peak: Buffer, total: Buffer) -> None:
    """A row's largest logit and its sum of weights, apart: one float32 LSE loses the sum beside a huge peak.

    A caller that does not want them passes a tensor with no rows.
    """
    for column, values in enumerate((peak, total)):

        def where(i: Expr, column: int = column) -> tuple[Expr, tuple[blocks.Index, ...]]:
            inside, at = place(i)
            return T.And(inside, at[-1] < T.Cast("int32", Stats.shape[-2])), (*at, column)

        blocks.store(f"store_{values.name}", values.shape, Stats, where, lambda i, values=values: values[i])


def store_lse(Lse: Buffer, place: Place, peak: Formula, total: Buffer) -> None:
    """`peak` gives a row's in natural units."""

    def lse(i: Expr) -> Expr:
        return tirx.Select(total[i] == 0.0, f32("-inf"), peak(i) + T.log(total[i]))

    blocks.store("lse", total.shape, Lse, place, lse)
