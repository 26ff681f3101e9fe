"""Functions of single elements, for the formulas of a definition. All but the choices work in float32."""

from typing import Any

from tvm import tirx
from tvm.ir import Expr

from tir_kernels.definitions.attention.rescale import LOG2_E
from tir_kernels.definitions.epilogue import ACTIVATIONS
from tir_kernels.lang.elements import alike, element, promoted, truth


def _float(x: Any) -> Expr:
    return element(x).astype("float32")


def where(condition: Any, a: Any, b: Any) -> Expr:
    """a if the condition holds, and else b."""
    return tirx.Select(truth(condition), *alike(a, b))


def maximum(a: Any, b: Any) -> Expr:
    return tirx.max(*promoted(a, b))


def minimum(a: Any, b: Any) -> Expr:
    return tirx.min(*promoted(a, b))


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
