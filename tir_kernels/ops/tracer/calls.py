"""One call inside a formula: from the texts of its operands' expressions to the text of its result's.

Every answer is remembered, so tracing a known formula again costs a look-up for each of its operations. All that goes
in and comes out is a plain constant, which lets `torch.compile` run these functions and not trace them.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from tir_kernels.ops.tracer.aten import REWRITTEN, Recorder, UntraceableError, name_of, undisturbed, widened
from tir_kernels.specs.expression import INTEGERS, NUMBER, READ, Builder, parse

Function = TypeVar("Function", bound=Callable[..., Any])
# What a function makes of a Python number among its arguments.
SETTING = "setting"  # it is part of the formula, as the slope of leaky_relu is
OPERAND = "operand"  # it is a run-time argument
DIVISOR, EXPONENT = "divisor", "exponent"  # so it is, but see `Captures.operand`
INDEXING, LOOKUP, CONVERSION = "indexing", "lookup", "conversion"  # these may take a whole captured tensor
ROLES = {
    **dict.fromkeys(("add", "sub", "subtract", "mul", "multiply", "truediv", "true_divide", "fmod"), OPERAND),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "greater"), OPERAND),
    **dict.fromkeys(("less_equal", "greater_equal", "and", "or", "xor", "lshift", "rshift"), OPERAND),
    **{f"bitwise_{name}": OPERAND for name in ("and", "or", "xor", "left_shift", "right_shift")},
    **dict.fromkeys(("where", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill"), OPERAND),
    **dict.fromkeys(("full_like", "new_full"), OPERAND),
    **dict.fromkeys(("div", "divide", "floordiv", "floor_divide", "mod", "remainder"), DIVISOR),
    "pow": EXPONENT,
    "getitem": INDEXING,
    "embedding": LOOKUP,
    **dict.fromkeys(("to", "type_as"), CONVERSION),
}


def remembered(function: Function) -> Function:
    cached = lru_cache(maxsize=8192)(function)

    @wraps(function)
    def constant(*arguments: Any) -> Any:
        return cached(*arguments)

    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return constant  # type: ignore[return-value]


@remembered
def spelling(function: Any) -> str:
    """A function is a callable, or the name of a tensor's method."""
    return function if isinstance(function, str) else function.__name__


@remembered
def called(function: Any) -> str:
    return spelling(function).strip("_")


@remembered
def is_method(name: str) -> bool:
    return callable(getattr(Tensor, name, None))


@remembered
def role_of(function: Any) -> str:
    return ROLES.get(called(function), SETTING)


@remembered
def leaf(dtype: str, operation: str, slot: int) -> str:
    builder = Builder()
    return str(builder.finish([builder.add(dtype, operation, value=slot)]))


@remembered
def dtype_of(text: str) -> str:
    return parse(text).dtype


def include(builder: Builder, text: str) -> int:
    expression = parse(text)
    return builder.include(expression)[expression.outputs[0]]


@remembered
def converted(text: str, dtype: str) -> str:
    builder = Builder()
    return str(builder.finish([builder.cast(include(builder, text), dtype)]))


@remembered
def read(dtype: torch.dtype, slot: int, *indices: str) -> str:
    builder = Builder()
    places = [include(builder, index) for index in indices]
    for kind in (builder.nodes[place].dtype for place in places):
        if kind not in INTEGERS or kind in ("bool", "uint8"):  # PyTorch takes those two for masks
            raise UntraceableError(f"indexes a tensor by a {kind}, and an index must be a signed integer")
    element = builder.add(name_of(dtype), READ, *places, value=slot)
    return str(builder.finish([builder.cast(element, widened(name_of(dtype)))]))


@remembered
def applied(function: Any, keywords: tuple[str, ...], *arguments: Any) -> str:
    """An argument is an expression's text, or (a setting, whether it is a float). The last ones have the `keywords`."""
    name = spelling(function)
    if (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")) or "out" in keywords:
        raise UntraceableError(f"calls {name}, which writes in place")
    return undisturbed(lambda: str(recorded(function, keywords, arguments)))


def recorded(function: Any, keywords: tuple[str, ...], arguments: tuple[Any, ...]) -> Any:
    recorder, name = Recorder(), called(function)
    has_doubles = any(isinstance(x, str) and dtype_of(x) == "float64" and not is_number(x) for x in arguments)

    def stand_in(text: str) -> Tensor:
        place, dtype = include(recorder.builder, text), dtype_of(text)
        if is_number(text):  # PyTorch takes Python's numbers for int64, and for the default dtype unless beside another
            dtype = {"int32": "int64", "float64": "float64" if has_doubles else "float32"}.get(dtype, dtype)
        return recorder.stand_in(place, dtype, is_number=is_number(text))

    values = [stand_in(x) if isinstance(x, str) else x[0] for x in arguments]
    count = len(values) - len(keywords)
    positional, named = values[:count], dict(zip(keywords, values[count:], strict=True))
    named.pop("device", None)
    if name == "to":
        positional = [x for x in positional if not isinstance(x, torch.device | str)]
    if name == "detach":  # to ATen it is only a view
        place = recorder.place(values[0])
        return recorder.builder.finish([recorder.builder.add(recorder.builder.nodes[place].dtype, name, place)])
    with recorder:
        if name in ("full_like", "new_full"):  # they would read the number
            result = named.get("fill_value", positional[-1]).to(named.get("dtype") or values[0].dtype)
        elif name == "masked_fill":  # it would refuse a value of one dimension
            result = REWRITTEN[name](*positional, **named)
        else:
            result = (getattr(Tensor, function) if isinstance(function, str) else function)(*positional, **named)
    if not isinstance(result, Tensor) or result.numel() != 1:
        raise UntraceableError(f"calls {name}, which does not give one number")
    place = recorder.place(result, widened(name_of(result.dtype)))
    node = recorder.builder.nodes[place]
    source = recorder.builder.nodes[node.operands[0]] if node.operation == "cast" else node
    if source.operation == NUMBER:  # from here on it promotes and divides as a tensor does
        place = recorder.builder.add(node.dtype, "detach", place)
    return recorder.builder.finish([place])


def is_number(text: str) -> bool:
    return parse(text).nodes[-1].operation == NUMBER
