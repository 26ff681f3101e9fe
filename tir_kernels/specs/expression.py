"""A small function of scalars, such as a `score_mod` or an expert's gate, as plain data.

An expression is a list of nodes, each of which names earlier ones by their places. A spec, an operator's argument and
a list of kernels all hold its text, `str(expression)`. This is that of `lambda x, n: x * table[n] + 0.5`:

    float32 input[0]; int64 input[1]; float32 read[0] 1; float32 mul 0 2; float32 number[0]; float32 add 3 4; return 5

The tensors and numbers that the function captured are not in it, only their *slots*: they are run-time arguments.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tir_kernels.specs.kernel import PARSE

INTEGERS = {  # the least and the greatest value of each
    "bool": (0, 1),
    "uint8": (0, 2**8 - 1),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
REALS = ("float16", "bfloat16", "float32", "float64")  # the first two are only read or cast to, and then cast back
# A Python integer up to this size is a number of dtype int32, and a kernel counts on that to do its arithmetic in 32
# bits. One that divides must be positive as well. All others are int64.
SMALL = 2**29
MOST_NODES = 512

INPUT, NUMBER, CONSTANT, READ = "input", "number", "constant", "read"  # these have a value: a slot, or the constant
MATHEMATICS = (  # of floating-point numbers
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "round", "trunc"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
DIVISIONS = ("div", "floor_divide", "remainder")
EXTREMES = ("maximum", "minimum", "clamp_min", "clamp_max")
BITWISE = tuple(f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift"))
STEPS = ("floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod")  # their real results jump
# Each operation's number of operands. It means what PyTorch's function of that name does, but promotes no type: the
# operands have been cast to one dtype already.
ARITY = {
    **dict.fromkeys((INPUT, NUMBER, CONSTANT), 0),
    **dict.fromkeys((*MATHEMATICS, "neg", "abs", "bitwise_not", "isnan", "detach", "cast"), 1),
    **dict.fromkeys((*COMPARISONS, *DIVISIONS, *EXTREMES, *BITWISE, "add", "sub", "mul", "fmod", "pow", "atan2"), 2),
    "where": 3,
}
NODE = re.compile(r"(\w+) (\w+)(?:\[([-+.\w]+)\])?((?: \d+)*)", re.ASCII)


class Node(NamedTuple):
    dtype: str
    operation: str
    operands: tuple[int, ...] = ()  # of a READ: an index for each of the tensor's dimensions
    value: str = ""  # as text, which tells 0.0 from -0.0 and equals itself even for NaN

    @property
    def slot(self) -> int:
        """Which input, number or tensor."""
        return int(self.value)

    @property
    def constant(self) -> int | float:
        return int(self.value) if self.dtype in INTEGERS else float(self.value)

    def __str__(self) -> str:
        head = f"{self.dtype} {self.operation}" + (f"[{self.value}]" if self.value else "")
        return " ".join((head, *map(str, self.operands)))


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __str__(self) -> str:
        return "; ".join((*map(str, self.nodes), " ".join(("return", *map(str, self.outputs)))))

    @property
    def dtype(self) -> str:
        """Of the first output."""
        return self.nodes[self.outputs[0]].dtype

    def places(self, operation: str) -> list[int]:
        return [place for place, node in enumerate(self.nodes) if node.operation == operation]

    def input(self, slot: int) -> int | None:
        """The place of an input, unless it is not used."""
        return next((place for place in self.places(INPUT) if self.nodes[place].slot == slot), None)

    def needed_for(self, places: Iterable[int]) -> list[int]:
        """Those nodes and all that they are computed from, in order."""
        needed = set(places)
        for place in reversed(range(len(self.nodes))):
            if place in needed:
                needed.update(self.nodes[place].operands)
        return sorted(needed)

    @cached_property
    def inputs_of(self) -> tuple[frozenset[int], ...]:
        """For each node, the slots of the inputs that it depends on."""
        found: list[frozenset[int]] = []
        for node in self.nodes:
            own = frozenset([node.slot] if node.operation == INPUT else [])
            found.append(own.union(*(found[operand] for operand in node.operands)))
        return tuple(found)

    @cached_property
    def exact(self) -> frozenset[int]:
        """The places that a kernel may not approximate, since the first output jumps with their last bit.

        `(n / 41).floor()` is one too small at n = 41 if it multiplies by 1 / 41. What depends on a real input is left
        out: that input has been rounded already, so nobody can count on which side of a jump it falls.
        """
        reals = {self.nodes[place].slot for place in self.places(INPUT) if self.nodes[place].dtype in REALS}
        nodes = {place: self.nodes[place] for place in self.needed_for(self.outputs[:1])}
        jumps = [
            place
            for place, node in nodes.items()
            if (node.operation in STEPS or node.dtype in INTEGERS) and self.inputs_of[place].isdisjoint(reals)
        ]
        return frozenset(self.needed_for(jumps))

    def number_that_divides(self, node: Node) -> Node | None:
        """The divisor, if it is a number by which a kernel divides with a multiplication: a GPU has no division."""
        if node.operation not in DIVISIONS:
            return None
        if node.operation == "div" and node.operands[1] in self.exact:
            return None
        divisor = self.nodes[node.operands[1]]
        if divisor.operation == "cast" and divisor.dtype == "int64":
            divisor = self.nodes[divisor.operands[0]]
        is_quick = divisor.dtype == ("float32" if node.operation == "div" else "int32")
        return divisor if divisor.operation == NUMBER and is_quick else None


def argument_name(node: Node) -> str:
    """Of the kernel's argument that a NUMBER or a READ takes."""
    return f"Captured{node.slot}" if node.operation == READ else f"number{node.slot}_{node.dtype}"


@lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """The text may come from a file and goes on into generated code, so every part of it is checked."""
    *parts, last = text.split("; ")
    if len(parts) > MOST_NODES:
        raise ValueError(f"a formula has {len(parts)} operations; it may have up to {MOST_NODES}")
    nodes = tuple(parse_node(part, place) for place, part in enumerate(parts))
    outputs = tuple(map(int, last.split()[1:])) if re.fullmatch(r"return( [0-9]+)+", last) else ()
    if not outputs or max(outputs) >= len(nodes):
        raise ValueError(f'a formula ends in {last!r}; it must end in "return" and the places of its results')
    return Expression(nodes, outputs)


def parse_node(text: str, place: int) -> Node:
    if match := NODE.fullmatch(text):
        dtype, operation, value, operands = match.groups("")
        node = Node(dtype, operation, tuple(map(int, operands.split())), value)
        if operation == CONSTANT:
            pattern = r"-?\d+" if dtype in INTEGERS else r"-?(inf|nan|\d+(\.\d+)?(e[-+]\d+)?)"
        else:
            pattern = r"\d{1,4}" if operation in (INPUT, NUMBER, READ) else ""
        has_operands = operation == READ or len(node.operands) == ARITY.get(operation)
        is_known = dtype in (*INTEGERS, *REALS) and has_operands and re.fullmatch(pattern, value)
        if is_known and all(operand < place for operand in node.operands):
            return node
    raise ValueError(f"a formula has {text!r} in place {place}, which is no dtype and operation on earlier places")


def expression_field() -> Any:
    """A spec's field that holds an expression's text, or None."""
    return field(default=None, kw_only=True, metadata={PARSE: parse})


class Builder:
    """Collects nodes. Equal ones get one place, so what a function computes twice is computed once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.place_of: dict[Node, int] = {}

    def add(self, dtype: str, operation: str, *operands: int, value: object = "") -> int:
        node = Node(dtype, operation, operands, str(value))
        if node not in self.place_of:
            self.place_of[node] = len(self.nodes)
            self.nodes.append(node)
        return self.place_of[node]

    def constant(self, value: float, dtype: str) -> int:
        if dtype not in INTEGERS:
            return self.add(dtype, CONSTANT, value=float(value))
        least, greatest = INTEGERS[dtype]
        whole = int(bool(value)) if dtype == "bool" else (int(value) - least) % (greatest - least + 1) + least
        return self.add(dtype, CONSTANT, value=whole)

    def cast(self, place: int, dtype: str) -> int:
        node = self.nodes[place]
        if node.dtype == dtype:
            return place
        if dtype in ("float32", "float64") and node.operation == NUMBER:  # the host converts it
            return self.add(dtype, NUMBER, value=node.value)
        if dtype in ("float32", "float64") and node.operation == CONSTANT:
            return self.constant(node.constant, dtype)
        return self.add(dtype, "cast", place)

    def include(self, expression: Expression, change: Callable[[Node], int | None] = lambda node: None) -> list[int]:
        """Adds an expression's nodes, and gives their places here. `change` may give a place to stand for a node."""
        places: list[int] = []
        for node in expression.nodes:
            node = node._replace(operands=tuple(places[operand] for operand in node.operands))
            other = change(node)
            places.append(self.add(*node[:2], *node.operands, value=node.value) if other is None else other)
        return places

    def finish(self, outputs: Sequence[int]) -> Expression:
        """Keeps only the nodes that the outputs need."""
        kept = Expression(tuple(self.nodes), tuple(outputs)).needed_for(outputs)
        moved = {old: new for new, old in enumerate(kept)}
        nodes = (self.nodes[old]._replace(operands=tuple(moved[n] for n in self.nodes[old].operands)) for old in kept)
        return Expression(tuple(nodes), tuple(moved[output] for output in outputs))
