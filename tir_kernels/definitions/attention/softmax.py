"""One step of the online softmax: weights relative to each row's running peak."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.rescale import LOWEST
from tir_kernels.definitions.blocks import Index, View, add_up, compute, f32, fold, lazy_rescale, temporary
from tir_kernels.specs.attention import WAYS

SLACK = 8.0  # a row's peak moves only once a weight would pass 2^8, so earlier results seldom need rescaling
# Weights are kept 2^this smaller than they are, and so is the output until it is divided by their sum. Or values near
# the top of float32's range would overflow it. bfloat16 needs only 8 of a sum's bits, so subnormal sums leave it room
# for more. float16's values are small, and its weights have no range to spare.
HEADROOM = {"float16": 0, "bfloat16": 15, "float32": 8}
MODEST = 256.0  # an exponent up to this size is rounded by less than 2^-16


def column(way: Expr, n: Index) -> Expr:
    """The nth of a way's columns. A row's weights go into a partial sum for each way, which meet only at the end."""
    return (n // 2 * WAYS + way) * 2 + n % 2


class Softmax:
    """Brings the peaks and the rows' sums up to date. `gain` turns a logit into an exponent of two.

    A weight is 2^(logit * gain - peak * gain), which takes one fma. But peak * gain is rounded, so a huge peak is
    subtracted first. With `exact`, every peak is, and a step's weights are summed apart. With no `slack`, a peak is
    the row's true maximum.
    """

    def __init__(
        self,
        logits: View,
        gain: Expr,
        peak: Buffer,
        new_peak: Buffer,
        sums: Buffer,
        *,
        headroom: int,
        exact: bool,
        slack: float,
    ) -> None:
        (rows, cols), self.gain, self.headroom, self.exact = logits.shape, gain, headroom, exact

        def is_passed(peak: Expr, logit: Expr) -> Expr:
            return (peak - logit) * gain < -slack

        def is_huge(peak: Expr) -> Expr:
            return tirx.const(False) if exact else T.abs(peak * gain) > MODEST

        tops = temporary("tops", (rows, WAYS))
        first, rest = (lambda i, w: logits[i, column(w, 0)]), (lambda i, w, n: logits[i, column(w, n + 1)])
        fold(tops, cols // WAYS - 1, first, T.max, rest)
        blocks.rescale_test(tops.shape, lambda i, w: T.Or(is_passed(peak[i], tops[i, w]), is_huge(peak[i])))

        top = fold(temporary("top", (rows,)), WAYS, lambda i: LOWEST, T.max, lambda i, w: tops[i, w])
        lazy_rescale(new_peak, peak, lambda old, i: tirx.Select(is_passed(old, top[i]), top[i], old))
        self.decay = compute("decay", (rows,), lambda i: T.exp2((peak[i] - new_peak[i]) * gain))
        self.sums = lazy_rescale("decayed", sums, lambda total, i, w: total * self.decay[i])
        self.logits: Buffer | View = logits
        self.peak = new_peak
        if not exact:
            huge = compute("huge", (rows,), lambda i: tirx.Select(is_huge(new_peak[i]), new_peak[i], f32(0)))
            self.peak = lazy_rescale("near_peak", new_peak, lambda value, i: value - huge[i])
            self.logits = lazy_rescale("near", logits, lambda logit, i, j: logit - huge[i])

    def weights(self, new_sums: Buffer) -> Buffer:
        """Adds them to the rows' sums as well."""
        logits, peak, gain, sums = self.logits, self.peak, self.gain, self.sums

        def weight(i: Expr, j: Expr) -> Expr:
            if self.exact:
                return T.exp2((logits[i, j] - peak[i]) * gain) * 2.0**-self.headroom
            return T.exp2(logits[i, j] * gain + (peak[i] * -gain - float(self.headroom)))

        def pair(i: Expr, w: Expr, n: Expr) -> Expr:
            return weights[i, column(w, 0) + 2 * WAYS * n] + weights[i, column(w, 1) + 2 * WAYS * n]

        weights = compute("weights", logits.shape, weight)
        pairs = logits.shape[1] // (2 * WAYS)
        if self.exact:
            step = add_up(temporary("step_sums", sums.shape), pairs, pair)
            blocks.assign(new_sums, lambda i, w: sums[i, w] + step[i, w])
        else:
            add_up(new_sums, pairs, pair, lambda i, w: sums[i, w])
        return weights


def row_sums(name: str, sums: Buffer) -> Buffer:
    return add_up(temporary(name, sums.shape[:1]), WAYS, lambda i, w: sums[i, w])
