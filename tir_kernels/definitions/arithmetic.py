"""Python's meanings for the operators on TensorIR expressions, while a user's function is traced.

TVM takes `if a == b` to ask whether two expressions are the same object, and so silently follows one branch. It also
refuses `/` on integers, and has no `abs` or `**`. Its own code relies on the first, so only callers outside it are
given the other meaning, and only for the length of a trace.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from tvm import tirx
from tvm.ir import Expr
from tvm.ir.expr import ExprOperand
from tvm.tirx.expr import EqualOp, NotEqualOp

LARGEST_UNROLLED_POWER = 8
BRANCH = (
    "a Python `if`, `and`, `or`, `not`, `in`, `min` or `max` needs a value that is known only inside the kernel: "
    "use {select}(condition, a, b), and & and | for conditions"
)

_patching = threading.RLock()


def as_float(value: Any) -> Expr:
    value = tirx.convert(value)
    return value if str(value.ty.dtype).startswith(("float", "bfloat")) else value.astype("float32")


def divide(a: Any, b: Any) -> Expr:
    return tirx.div(as_float(a), as_float(b))


def power(base: Any, exponent: Any) -> Expr:
    """In floating point, since the square of a distance of 50,000 already overflows an int32."""
    base = as_float(base)
    if isinstance(exponent, int | float) and exponent in range(1, LARGEST_UNROLLED_POWER + 1):
        return math.prod([base] * (int(exponent) - 1), start=base)
    return tirx.pow(base.astype("float32"), as_float(exponent).astype("float32"))


def for_users(usual: Callable[..., Any], changed: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return (usual if package in ("tvm", "tvm_ffi", "tir_kernels") else changed)(*operands)

    return method


@contextmanager
def python_arithmetic(select: str) -> Iterator[None]:
    """`select` is what the user should write in place of `if`."""

    def refuse(condition: Any) -> bool:
        raise ValueError(BRANCH.format(select=select))

    methods: list[tuple[type, str, Callable[..., Any]]] = [
        *((each, "__bool__", for_users(each.__bool__, refuse)) for each in (ExprOperand, EqualOp, NotEqualOp)),
        (ExprOperand, "__truediv__", for_users(ExprOperand.__truediv__, divide)),
        (ExprOperand, "__rtruediv__", for_users(ExprOperand.__rtruediv__, lambda b, a: divide(a, b))),
        (ExprOperand, "__pow__", power),
        (ExprOperand, "__rpow__", lambda exponent, base: power(base, exponent)),
        (ExprOperand, "__abs__", lambda value: tirx.abs(value)),
    ]
    with _patching, ExitStack() as stack:
        for owner, name, method in methods:
            stack.enter_context(patch.object(owner, name, method, create=True))
        yield
