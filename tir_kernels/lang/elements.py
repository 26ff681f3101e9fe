"""The operators on single elements, with PyTorch's meanings, while a user's definition is traced.

TVM's own have no `//` or `%` of floats, cannot add conditions, and take it that no float is NaN.
"""

import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from tvm import tirx
from tvm.ir import Expr
from tvm.ir.expr import ExprOperand
from tvm.sym import Analyzer

from tir_kernels.definitions import arithmetic
from tir_kernels.specs import BYTES
from tir_kernels.specs.kernel import FLOATS

WHOLE = (
    "a whole tile or tensor is used as one element: index it in a formula, as in lambda i, j: 2 * tile[i, j]. "
    "Tiles are multiplied by lang.product or add_product, and changed by update"
)
INFINITY_BITS = 0x7F800000  # of a float32. Without its sign, a NaN is any greater pattern.


class Whole:
    """A tile or a tensor. Only its elements have arithmetic."""

    def _refuse(self, *operands: Any) -> Any:
        raise ValueError(WHOLE)

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __neg__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __le__ = __ge__ = _refuse


def element(value: Any) -> Expr:
    if isinstance(value, Whole):
        raise ValueError(WHOLE)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's too
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not isinstance(value, int | float | ExprOperand | tirx.expr.ExprOp):
        raise ValueError(
            f"a {type(value).__name__} is used as one element. A formula takes and returns numbers, indices and "
            "elements, and reads only the tensors of the signature"
        )
    return tirx.convert(value)


def is_float(value: Expr) -> bool:
    return str(value.ty.dtype) in FLOATS


def is_condition(value: Expr) -> bool:
    return str(value.ty.dtype) == "bool"


def widened(value: Expr) -> Expr:
    """Formulas work in float32 and int32, whatever is stored."""
    return value.astype("float32" if is_float(value) else "int64" if str(value.ty.dtype) == "int64" else "int32")


def promoted(a: Any, b: Any) -> tuple[Expr, Expr]:
    """Both as numbers of one dtype. A condition counts as 0 or 1."""
    a, b = widened(element(a)), widened(element(b))
    dtype = max(str(a.ty.dtype), str(b.ty.dtype), key=["int32", "int64", "float32"].index)
    return a.astype(dtype), b.astype(dtype)


def alike(a: Any, b: Any) -> tuple[Expr, Expr]:
    """As `promoted`, but two conditions stay conditions."""
    a, b = element(a), element(b)
    return (a, b) if is_condition(a) and is_condition(b) else promoted(a, b)


def is_nan(x: Expr) -> Expr:
    """By its bits, since TVM simplifies x != x to false."""
    return tirx.reinterpret("int32", x) & 0x7FFFFFFF > INFINITY_BITS


def unequal(a: Expr, b: Expr) -> Expr:
    unknown = [x for x in (a, b) if is_float(x) and not isinstance(x, tirx.FloatImm)]
    return tirx.any(tirx.convert(a != b), *map(is_nan, unknown))


def equal(a: Expr, b: Expr) -> Expr:
    return tirx.Not(unequal(a, b)) if is_float(a) else tirx.convert(a == b)


def truth(value: Any) -> Expr:
    """Whether it is other than 0."""
    value = element(value)
    return value if is_condition(value) else unequal(*promoted(value, 0))


def divisor(b: Expr) -> Expr:
    if isinstance(b, tirx.IntImm | tirx.FloatImm) and b.value == 0:
        raise ValueError("a value is divided by the constant 0")
    return b


def integer_divisor(b: Expr, analyzer: Analyzer) -> Expr:
    """1 in place of 0, at which a CPU would end the process. A load gives zeros beyond the edges of any tensor."""
    if isinstance(divisor(b), tirx.IntImm):
        return b
    one = tirx.const(1, b.ty.dtype)
    return tirx.max(b, one) if analyzer.can_prove(b >= 0) else tirx.Select(b == 0, one, b)


def float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """From C's exact remainder, as in Python. floor(a / b) would make 1.0 // 0.1 ten, by rounding first."""
    rest = tirx.call_pure_extern("float32", "fmodf", a, divisor(b))
    signs_differ = tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0))
    quotient = tirx.round((a - rest) / b) - signs_differ.astype("float32")
    return tirx.Select(equal(*promoted(b, 0)), a / b, quotient), tirx.Select(signs_differ, rest + b, rest)


def floor_divide(analyzer: Analyzer, a: Expr, b: Expr) -> Expr:
    return float_divmod(a, b)[0] if is_float(a) else a // integer_divisor(b, analyzer)


def remainder(analyzer: Analyzer, a: Expr, b: Expr) -> Expr:
    return float_divmod(a, b)[1] if is_float(a) else a % integer_divisor(b, analyzer)


def bitwise(function: Callable[..., Expr], *operands: Expr) -> Expr:
    if is_float(operands[0]):
        raise ValueError(
            "& | ^ ~ << and >> take integers or conditions, and are given a float. Put each comparison in "
            "parentheses, as in (a > 0) & (b > 0)"
        )
    return function(*operands)


def invert(x: Expr) -> Expr:
    """Not by tirx.Not: TVM simplifies `not a < b` to `a >= b`, which is wrong for NaN."""
    return x ^ tirx.const(True, "bool") if is_condition(x) else bitwise(operator.invert, x)


def astype(value: Expr, dtype: str) -> Expr:
    """Rounded to that dtype, and then read like any stored element."""
    if dtype not in BYTES or dtype == "float64":
        raise ValueError(f"astype is given {dtype!r}; it takes the name of a tensor's dtype, such as 'int32'")
    return truth(value) if dtype == "bool" else widened(value.astype(dtype))


def methods(analyzer: Analyzer) -> Iterator[tuple[str, Callable[..., Expr]]]:
    def binary(function: Callable[..., Expr], convert: Callable[..., Any], is_reflected: bool = False) -> Any:
        return lambda a, b: function(*(convert(b, a) if is_reflected else convert(a, b)))

    on_numbers = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        **{name: partial(bitwise, getattr(operator, name)) for name in ("lshift", "rshift")},
        "truediv": lambda a, b: arithmetic.divide(a, divisor(b)),
        "floordiv": partial(floor_divide, analyzer),
        "mod": partial(remainder, analyzer),
    }
    logical = {name: partial(bitwise, getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")}
    for table, convert in ((on_numbers, promoted), (logical, alike)):
        for name, function in table.items():
            yield f"__{name}__", binary(function, convert)
            yield f"__r{name}__", binary(function, convert, is_reflected=True)
    comparisons = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")} | {"eq": equal, "ne": unequal}
    for name, function in comparisons.items():
        yield f"__{name}__", binary(function, promoted)
    yield "__neg__", lambda x: -widened(x)
    yield "__invert__", invert
    yield "astype", astype


@contextmanager
def operators(analyzer: Analyzer) -> Iterator[None]:
    """`analyzer` knows the ranges of the indices."""
    with arithmetic.python_arithmetic("lang.where"), ExitStack() as stack:
        for name, method in methods(analyzer):
            stack.enter_context(
                patch.object(ExprOperand, name, arithmetic.for_users(getattr(ExprOperand, name), method))
            )
        stack.enter_context(patch.object(ExprOperand, "__pos__", widened, create=True))
        yield
