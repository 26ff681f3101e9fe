"""Turns a small PyTorch function of scalars into an `Expression`, and the values that it captured.

    captures = Captures(device)
    text = trace(gate, "activation", ("float32", "float32"), "float32", captures)  # goes into the spec
    launcher(..., **kernel_arguments([text], captures.tensors, captures.numbers))

`definitions.expressions.Function` is the other half: it puts the expression into a kernel.
"""

from tir_kernels.ops.tracer.arguments import kernel_arguments
from tir_kernels.ops.tracer.aten import differentiate, evaluate
from tir_kernels.ops.tracer.values import Captures, trace

__all__ = ["Captures", "differentiate", "evaluate", "kernel_arguments", "trace"]
