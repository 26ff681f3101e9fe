"""Functions of single elements, for the formulas of a definition. They work in float32."""

from typing import Any

from tvm import tirx
from tvm.ir import Expr

from tir_kernels.definitions.attention.rescale import LOG2_E
from tir_kernels.definitions.epilogue import ACTIVATIONS


def _float(x: Any) -> Expr:
    return tirx.convert(x).astype("float32")


def _alike(a: Any, b: Any) -> tuple[Expr, Expr]:
    """Both in float32, unless they are integers of one type."""
    a, b = tirx.convert(a), tirx.convert(b)
    return (a, b) if a.ty.dtype == b.ty.dtype else (_float(a), _float(b))


def where(condition: Any, a: Any, b: Any) -> Expr:
    """a if the condition holds, and else b."""
    return tirx.Select(tirx.convert(condition).astype("bool"), *_alike(a, b))


def maximum(a: Any, b: Any) -> Expr:
    return tirx.max(*_alike(a, b))


def minimum(a: Any, b: Any) -> Expr:
    return tirx.min(*_alike(a, b))


def exp(x: Any) -> Expr:
    return tirx.exp2(_float(x) * LOG2_E)


def log(x: Any) -> Expr:
    return tirx.log(_float(x))


def sqrt(x: Any) -> Expr:
    return tirx.sqrt(_float(x))


def rsqrt(x: Any) -> Expr:
    return 1.0 / sqrt(x)


def tanh(x: Any) -> Expr:
    return tirx.call_pure_extern("float32", "tanhf", _float(x))  # TVM's own cancels near 0


def erf(x: Any) -> Expr:
    return tirx.erf(_float(x))


def sigmoid(x: Any) -> Expr:
    return 1.0 / (exp(-_float(x)) + 1.0)


def relu(x: Any) -> Expr:
    return ACTIVATIONS["relu"](_float(x))


def gelu(x: Any) -> Expr:
    return ACTIVATIONS["gelu"](_float(x))


def silu(x: Any) -> Expr:
    return ACTIVATIONS["silu"](_float(x))
