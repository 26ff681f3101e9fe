"""What a matrix product does with its sums: activation(alpha * sum + beta * addend)."""

import math
import operator

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T

from tir_kernels.definitions.blocks import Formula, f32, read_nearest, scalar, tensor
from tir_kernels.specs.products import Epilogue

TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715  # of GELU's tanh form


def over_sigmoid(x: Expr) -> Expr:
    """1 / sigmoid(x)."""
    return T.exp2(x * -math.log2(math.e)) + 1.0


def tanh_gelu_logit(x: Expr) -> Expr:
    """(1 + tanh(y)) / 2 is sigmoid(2y), which keeps its precision where a GPU's tanh has only 11 bits."""
    return x * (x * x * (2 * TANH_SCALE * TANH_CUBIC) + 2 * TANH_SCALE)


def activations(divide: Formula) -> dict[str | None, Formula]:
    return {
        None: lambda x: x,
        "relu": lambda x: tirx.Select(x < 0.0, f32(0), x),  # not max, which would lose a NaN
        "gelu": lambda x: x * 0.5 * (T.erf(x * math.sqrt(0.5)) + 1.0),
        "gelu_tanh": lambda x: divide(x, over_sigmoid(tanh_gelu_logit(x))),
        "silu": lambda x: divide(x, over_sigmoid(x)),
    }


def slopes_of(divide: Formula) -> dict[str | None, Formula]:
    """The activations' derivatives."""

    def of_sigmoid_gate(x: Expr, logit: Expr, logit_slope: Expr) -> Expr:
        """Of x * sigmoid(logit)."""
        sigmoid = divide(f32(1), over_sigmoid(logit))
        return sigmoid + sigmoid * (1.0 - sigmoid) * x * logit_slope

    def normal_density(x: Expr) -> Expr:
        return T.exp2(x * x * (-0.5 * math.log2(math.e))) * (2 * math.pi) ** -0.5

    return {
        None: lambda x: f32(1),
        "relu": lambda x: tirx.Select(x <= 0.0, f32(0), f32(1)),
        "gelu": lambda x: (T.erf(x * math.sqrt(0.5)) + 1.0) * 0.5 + x * normal_density(x),
        "gelu_tanh": lambda x: of_sigmoid_gate(
            x, tanh_gelu_logit(x), x * x * (6 * TANH_SCALE * TANH_CUBIC) + 2 * TANH_SCALE
        ),
        "silu": lambda x: of_sigmoid_gate(x, x, f32(1)),
    }


ACTIVATIONS = activations(operator.truediv)


def epilogue(spec: Epilogue, rows: Expr, cols: Expr) -> Formula:
    """Declares the arguments alpha, and beta and the addend if there is one. Gives a function of (sum, i, j)."""
    alpha, activation = scalar("alpha"), ACTIVATIONS[spec.activation]
    if not spec.addend:
        return lambda total, i, j: activation(total * alpha)
    beta, shape = scalar("beta"), (cols,) if spec.addend == "bias" else (rows, cols)
    addend = tensor("Addend", shape, spec.dtype, dense_rows=False)
    return lambda total, *at: activation(
        total * alpha + read_nearest(addend, *at[-len(shape) :]).astype("float32") * beta
    )
