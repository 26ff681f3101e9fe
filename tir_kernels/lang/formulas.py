"""Functions of single elements, for the formulas of a definition. All but choices and roundings work in float32."""

from typing import Any

from tvm import tirx
from tvm.ir import Expr

from tir_kernels.definitions.attention.rescale import LOG2_E
from tir_kernels.definitions.epilogue import ACTIVATIONS
from tir_kernels.definitions.operations import ON_REALS
from tir_kernels.lang.elements import alike, element, is_float, promoted, truth, widened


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
    return ON_REALS["tanh"](_float(x))  # TVM's own cancels near 0


def sin(x: Any) -> Expr:
    return ON_REALS["sin"](_float(x))


def cos(x: Any) -> Expr:
    return ON_REALS["cos"](_float(x))


def _whole(rounding: str, x: Any) -> Expr:
    """An integer stays as it is, since float32 would change one above 2^24."""
    x = widened(element(x))
    return ON_REALS[rounding](x) if is_float(x) else x


def floor(x: Any) -> Expr:
    return _whole("floor", x)


def ceil(x: Any) -> Expr:
    return _whole("ceil", x)


def round(x: Any) -> Expr:
    """Halves go to the even neighbour."""
    return _whole("round", x)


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
