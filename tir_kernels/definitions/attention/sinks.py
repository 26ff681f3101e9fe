"""An attention sink: one more logit a head, which the softmax counts as if it had seen it before any key."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.attention.rescale import LOWEST
from tir_kernels.definitions.blocks import f32, tensor


class Sinks:
    """Declares the sinks, if there are any. `unit` turns the logits that a kernel keeps into natural ones."""

    def __init__(self, present: bool, heads: Expr, unit: Expr) -> None:
        self.values, self.unit = tensor("Sinks", (heads,), "float32", dense_rows=False) if present else None, unit

    def peak(self, head: Expr) -> Expr:
        """A row's largest logit before any key. A sink too large for the kernel's units outweighs all keys anyway."""
        if self.values is None:
            return LOWEST
        return T.max(T.min(self.values[head] / self.unit, T.max_value("float32")), LOWEST)

    def weight(self, head: Expr) -> Expr:
        """Relative to that peak."""
        return f32(0) if self.values is None else tirx.Select(self.values[head] == f32("-inf"), f32(0), f32(1))

    def natural(self, head: Expr, peak: Expr) -> Expr:
        """A peak in natural units. The sink comes back just as it was given: its gradient subtracts the two."""
        if self.values is None:
            return peak * self.unit
        is_sink = T.And(peak == self.peak(head), self.weight(head) != 0.0)
        return tirx.Select(is_sink, self.values[head], peak * self.unit)
