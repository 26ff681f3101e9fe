"""One step of the online softmax: weights relative to each row's running peak."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.rescale import LOWEST
from tir_kernels.definitions.blocks import View, add_up, compute, f32, temporary

WAYS = 4  # a row's weights go, pair by pair, into this many partial sums, which meet only at the end
SLACK = 8.0  # a row's peak moves only once a weight would pass 2^8, so earlier results seldom need rescaling
MODEST = 256.0  # an exponent up to this size is rounded by less than 2^-16


class Softmax:
    """Brings the peaks up to date. `gain` turns a logit into an exponent of two.

    A weight is 2^(logit * gain - peak * gain), which takes one fma. But peak * gain is rounded, so a huge peak is
    subtracted first. With `exact`, every peak is, and a step's weights are summed apart.
    """

    def __init__(self, logits: View, gain: Expr, peak: Buffer, new_peak: Buffer, exact: bool) -> None:
        (rows, cols), self.gain = logits.shape, gain
        top = blocks.fold(temporary("row_max", (rows,)), cols, lambda i: LOWEST, T.max, lambda i, j: logits[i, j])
        blocks.assign(new_peak, lambda i: tirx.Select((top[i] - peak[i]) * gain > SLACK, top[i], peak[i]))
        self.decay = compute("decay", (rows,), lambda i: T.exp2((peak[i] - new_peak[i]) * gain))
        self.logits, self.peak = logits, new_peak
        self.huge = None if exact else compute("huge", (rows,), lambda i: self.if_huge(new_peak[i]))

    def if_huge(self, peak: Expr) -> Expr:
        return tirx.Select(T.abs(peak * self.gain) > MODEST, peak, f32(0))

    def weights(self, sums: Buffer, new_sums: Buffer) -> Buffer:
        """Adds them to the rows' sums as well."""
        logits, peak, huge, gain = self.logits, self.peak, self.huge, self.gain
        if huge is None:
            weights = compute("weights", logits.shape, lambda i, j: T.exp2((logits[i, j] - peak[i]) * gain))
        else:
            near = blocks.seldom("near", logits.shape, lambda i, j: logits[i, j] - huge[i])
            weights = compute(
                "weights", near.shape, lambda i, j: T.exp2(near[i, j] * gain + (huge[i] - peak[i]) * gain)
            )

        def term(i: Expr, w: Expr, n: Expr) -> Expr:
            return weights[i, (n * WAYS + w) * 2] + weights[i, (n * WAYS + w) * 2 + 1]

        pairs = logits.shape[1] // (2 * WAYS)
        if huge is None:
            step = add_up(temporary("step_sums", sums.shape), pairs, term)
            blocks.assign(new_sums, lambda i, w: sums[i, w] * self.decay[i] + step[i, w])
        else:
            add_up(new_sums, pairs, term, lambda i, w: sums[i, w] * self.decay[i])
        return weights


def row_sums(name: str, sums: Buffer) -> Buffer:
    return add_up(temporary(name, sums.shape[:1]), WAYS, lambda i, w: sums[i, w])
