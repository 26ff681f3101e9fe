"""What a matrix product does with its sums: activation(alpha * sum + beta * addend)."""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.blocks import Formula, Index, f32, narrow, scalar, tensor
from tir_kernels.specs.products import Epilogue

ACTIVATIONS: dict[str | None, Formula] = {
    None: lambda x: x,
    "relu": lambda x: tirx.Select(x < 0.0, f32(0), x),  # not max, which would lose a NaN
    "gelu": lambda x: x * 0.5 * (T.erf(x * math.sqrt(0.5)) + 1.0),
    "silu": lambda x: x / (T.exp2(x * -math.log2(math.e)) + 1.0),
}


def epilogue(spec: Epilogue, rows: Expr, cols: Expr) -> Formula:
    """Declares the arguments alpha, and beta and the addend if there is one. Gives a function of (sum, i, j)."""
    alpha, activation = scalar("alpha"), ACTIVATIONS[spec.activation]
    if not spec.addend:
        return lambda total, i, j: activation(total * alpha)
    beta, shape = scalar("beta"), (cols,) if spec.addend == "bias" else (rows, cols)
    addend = tensor("Addend", shape, spec.dtype, dense_rows=False)

    def nearest(at: Sequence[Index]) -> tuple[Expr, ...]:
        """Results beyond an edge are dropped, so any element will do for them."""
        return tuple(T.min(index, size - 1) for index, size in zip(at[-len(shape) :], narrow(*shape), strict=True))

    return lambda total, *at: activation(total * alpha + addend[nearest(at)].astype("float32") * beta)
