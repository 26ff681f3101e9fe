"""A traced `Expression` inside a definition.

gate = Function(parse(spec.gate), Captured(), rough=spec.dtype != "float32")  # declares the arguments
compute("gated", shape, lambda i, j: gate(g[i, j], u[i, j]))
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import product

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import operations
from tir_kernels.definitions.blocks import let, narrow, scalar, sizes, tensor
from tir_kernels.definitions.operations import LOGIC, ON_INTEGERS, ON_REALS, ROUGHLY, dtype_of
from tir_kernels.specs.expression import (
    COMPARISONS,
    CONSTANT,
    INPUT,
    INTEGERS,
    NUMBER,
    READ,
    SMALL,
    Expression,
    Node,
    argument_name,
)
from tir_kernels.specs.kernel import HALVES

Inputs = Sequence[Expr | None]  # by slot. One that is not needed may be None.
Bounds = tuple[int, int]  # the least and the greatest value
# Operations whose extremes are at the corners of their operands' ranges.
AT_CORNERS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("maximum", "clamp_min"), max),
    **dict.fromkeys(("minimum", "clamp_max"), min),
    **dict.fromkeys(("cast", "detach"), int),
}


class Captured:
    """Declares the tensors and numbers that a kernel's expressions take, each once."""

    def __init__(self) -> None:
        self.arguments: dict[str, Buffer | Expr] = {}

    def scalar(self, name: str, dtype: str) -> Expr:
        if name not in self.arguments:
            self.arguments[name] = scalar(name, dtype)
        return self.arguments[name]

    def tensor(self, node: Node) -> Buffer:
        """Booleans are passed as bytes, and a tensor of no dimensions has one."""
        name, dtype = argument_name(node), "uint8" if node.dtype == "bool" else node.dtype
        if name not in self.arguments:
            shape = sizes(" ".join(f"{name}_size{axis}" for axis in range(max(len(node.operands), 1))))
            self.arguments[name] = tensor(name, shape, dtype)
        return self.arguments[name]


def fits(bounds: Bounds, dtype: str) -> bool:
    return INTEGERS[dtype][0] <= bounds[0] and bounds[1] <= INTEGERS[dtype][1]


def unwrapped_bounds(node: Node, operands: Sequence[Bounds | None]) -> Bounds | None:
    """Of an integer result, before it is wrapped to its dtype. None if nothing is known."""
    if node.operation == CONSTANT:
        return int(node.constant), int(node.constant)
    if node.operation == NUMBER and node.dtype == "int32":
        return -SMALL, SMALL
    known = [each for each in operands if each is not None]
    if not known or len(known) < len(operands):
        return None
    if node.operation in AT_CORNERS:
        corners = [AT_CORNERS[node.operation](*corner) for corner in product(*known)]
        return min(corners), max(corners)
    largest = [max(-least, greatest) for least, greatest in known]
    match node.operation:
        case "abs":
            return 0, largest[0]
        case "floor_divide" | "fmod":
            return -largest[0], largest[0]
        case "remainder":
            return -largest[1], largest[1]
        case "where":
            return min(known[1][0], known[2][0]), max(known[1][1], known[2][1])
        case "bitwise_and" | "bitwise_or" | "bitwise_xor" | "bitwise_not" | "bitwise_right_shift":
            bits = max(max(~least, greatest).bit_length() for least, greatest in known)
            return -(2**bits), 2**bits - 1
    return None


def convert(value: Expr, dtype: str) -> Expr:
    if dtype_of(value) == dtype:
        return value
    return tirx.NE(value, operations.like(value, 0)) if dtype == "bool" else tirx.Cast(dtype, value)


def inside(index: Expr, size: Expr, may_be_negative: bool) -> Expr:
    """A negative index counts from the end, and one that is out of range gives the last element.

    Taken as unsigned, an index that is still negative is huge, so one comparison serves both ends.
    """
    unsigned = f"u{dtype_of(index)}"
    if may_be_negative:
        index = index + (index >> operations.like(index, index.ty.dtype.bits - 1) & convert(size, dtype_of(index)))
    return convert(T.min(convert(index, unsigned), convert(size - 1, unsigned)), "int32")


class Function:
    """Make it where a definition declares its arguments. Called on its inputs, it gives an output.

    An int64 is kept in 32 bits wherever its bounds allow, starting from `input_bounds`, by slot. With `rough`, float32
    exp, tanh and division are the GPU's approximate instructions.
    """

    def __init__(
        self,
        expression: Expression,
        captured: Captured,
        *,
        rough: bool = False,
        input_bounds: Mapping[int, Bounds] | None = None,
    ) -> None:
        self.expression, self.nodes, self.rough = expression, expression.nodes, rough
        self.bounds: list[Bounds | None] = []  # None for floating point
        self.may_wrap: set[int] = set()
        self.arguments: dict[int, list[Buffer | Expr]] = {}  # by the place of the node that takes them
        for place, node in enumerate(self.nodes):
            bounds = unwrapped_bounds(node, [self.bounds[operand] for operand in node.operands])
            if node.operation == INPUT:
                bounds = (input_bounds or {}).get(node.slot)
            if node.dtype in INTEGERS and not (bounds and fits(bounds, node.dtype)):
                bounds = INTEGERS[node.dtype]
                self.may_wrap.add(place)
            self.bounds.append(bounds if node.dtype in INTEGERS else None)
            self.arguments[place] = self.declare(node, captured)

    def declare(self, node: Node, captured: Captured) -> list[Buffer | Expr]:
        """`ops.tracer.kernel_arguments` gives their values."""
        if node.operation == READ:
            return [captured.tensor(node)]
        if node.operation == NUMBER:
            return [captured.scalar(argument_name(node), "int32" if node.dtype == "bool" else node.dtype)]
        if (divisor := self.expression.number_that_divides(node)) is None:
            return []
        parts = {"inverse": "float32"} if divisor.dtype == "float32" else {"inverse": "int32", "shift": "int32"}
        return [captured.scalar(f"{argument_name(divisor)}_{part}", dtype) for part, dtype in parts.items()]

    def may_be_negative(self, place: int) -> bool:
        bounds = self.bounds[place]
        return bounds is None or bounds[0] < 0

    def kept_as(self, place: int) -> str:
        """The dtype in which a node's value is held."""
        bounds, dtype = self.bounds[place], self.nodes[place].dtype
        return dtype if bounds is None or dtype == "bool" else "int32" if fits(bounds, "int32") else "int64"

    def __call__(self, *inputs: Expr, output: int = 0, known: Mapping[int, Expr] | None = None) -> Expr:
        return self.value(self.expression.outputs[output], inputs, known)

    def value(self, place: int, inputs: Inputs, known: Mapping[int, Expr] | None = None) -> Expr:
        """Of any node, to be used once. `known` has the values of some nodes, by place, which are then not computed."""
        binds: list[tuple[Var, Expr]] = []

        def name(hint: str, value: Expr) -> Expr:
            binds.append((Var(hint, dtype_of(value)), value))
            return binds[-1][0]

        result = self.worked_out(place, inputs, known, name)
        for variable, bound in reversed(binds):
            result = tirx.Let(variable, bound, result)
        return result

    def bound(self, place: int, inputs: Inputs, known: Mapping[int, Expr] | None = None) -> Expr:
        """As `value`, but worked out by statements that are added here, so that it may be used any number of times."""
        return let(self.nodes[place].operation, operations.unsimplified(self.worked_out(place, inputs, known, let)))

    def worked_out(
        self, place: int, inputs: Inputs, known: Mapping[int, Expr] | None, name: Callable[[str, Expr], Expr]
    ) -> Expr:
        values, needed = dict(known or {}), {place}
        for each in reversed(range(place + 1)):
            if each in needed and each not in values:
                needed.update(self.nodes[each].operands)
        for each in sorted(needed - set(values)):
            node = self.nodes[each]
            if node.operation == INPUT:
                values[each] = convert(tirx.convert(inputs[node.slot]), self.kept_as(each))
            else:
                values[each] = self.apply(each, [values[operand] for operand in node.operands])
            is_plain = isinstance(values[each], Var | tirx.IntImm | tirx.FloatImm) or node.dtype in HALVES
            if each != place and not is_plain:
                values[each] = name(node.operation, operations.unsimplified(values[each]))
        return values[place]

    def element(self, place: int, indices: Sequence[Expr], shape: Sequence[Expr]) -> list[Expr]:
        """Where a READ reads in a tensor of this shape, given the values of its operands. That is always inside."""
        signs = map(self.may_be_negative, self.nodes[place].operands)
        return list(map(inside, indices, narrow(*shape), signs)) if indices else [T.int32(0)]

    def apply(self, place: int, operands: Sequence[Expr]) -> Expr:
        """One node, on the values of its operands."""
        node, kept_as = self.nodes[place], self.kept_as(place)
        if node.operation == CONSTANT:
            return tirx.const(bool(node.constant) if kept_as == "bool" else node.constant, kept_as)
        if node.operation == NUMBER:
            return convert(self.arguments[place][0], kept_as)
        if node.operation == READ:
            (source,) = self.arguments[place]
            return convert(source[tuple(self.element(place, operands, source.shape))], kept_as)
        if node.operation == "where":
            return tirx.Select(operands[0], *(convert(each, kept_as) for each in operands[1:]))
        if node.dtype == "bool" and node.operation in LOGIC:
            return LOGIC[node.operation](*operands)
        if node.operation == "cast":
            (result,) = operands
            if dtype_of(result) not in INTEGERS and kept_as == "int32":  # by way of 64 bits, as PyTorch wraps it
                result = convert(result, "int64")
        elif dtype_of(operands[0]) in INTEGERS:
            result = self.on_integers(place, operands)
        elif node.operation == "div" and self.arguments[place]:
            result = operands[0] * self.arguments[place][0]
        else:
            is_rough = self.rough and dtype_of(operands[0]) == "float32" and place not in self.expression.exact
            result = (ROUGHLY if is_rough else ON_REALS)[node.operation](*operands)
        if place in self.may_wrap and node.dtype != "bool":
            result = convert(convert(result, "int64"), node.dtype)
        return convert(result, kept_as)

    def on_integers(self, place: int, operands: Sequence[Expr]) -> Expr:
        """A result that may overflow is worked out in 64 bits, since C++ leaves an int32's overflow undefined."""
        node = self.nodes[place]
        if self.arguments[place] and dtype_of(operands[0]) == "int32":
            is_signed = self.may_be_negative(node.operands[0])
            divide = operations.floor_divide_by_inverse if is_signed else operations.divide_by_inverse
            quotient = divide(operands[0], *self.arguments[place])
            if node.operation == "floor_divide":
                return quotient
            dividend, quotient, divisor = (convert(each, "uint32") for each in (operands[0], quotient, operands[1]))
            return convert(dividend - quotient * divisor, "int32")
        may_overflow = place in self.may_wrap and node.operation not in COMPARISONS and node.dtype != "bool"
        is_wide = may_overflow or "int64" in (self.kept_as(place), *map(dtype_of, operands))
        return ON_INTEGERS[node.operation](*(convert(each, "int64" if is_wide else "int32") for each in operands))
