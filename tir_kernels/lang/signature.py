"""A kernel's arguments, from text such as "x[*M, K], scale[*M]: float32, alpha: float -> y[*M, K]"."""

import keyword
import re
from dataclasses import dataclass

from tir_kernels.specs.kernel import FLOATS

DTYPES = (*FLOATS, "bool", "int8", "uint8", "int32", "int64")
SCALARS = {"float": "float32", "int": "int32"}  # and the type that each has inside the kernel
MOST_AXES = 5  # as for TMA
NAME = r"[A-Za-z][A-Za-z0-9_]*"
ARGUMENT = re.compile(rf"\s*({NAME})\s*(?:\[([^\]]*)\])?\s*(?::\s*(\w+))?\s*")
RESERVED = ("config",)


@dataclass(frozen=True)
class Argument:
    name: str
    axes: tuple[str, ...] | None  # the names of a tensor's sizes; None for a scalar
    dtype: str | None  # None for the kernel's own
    flattens: bool = False  # any number of leading dimensions count as its first axis

    def __str__(self) -> str:
        return f"[{'*' * self.flattens}{', '.join(self.axes or ())}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.inputs, *self.outputs

    @property
    def sizes(self) -> tuple[str, ...]:
        """Their names, in the order in which they first appear."""
        return tuple(dict.fromkeys(axis for argument in self.inputs for axis in argument.axes or ()))


def parse_argument(text: str) -> Argument:
    if not (match := ARGUMENT.fullmatch(text)):
        raise ValueError(f"{text.strip()!r} is no argument: write x[M, K], x[M]: int32, alpha: float or count: int")
    name, brackets, dtype = match.groups()
    if keyword.iskeyword(name) or name in RESERVED:
        raise ValueError(f"an argument cannot be named {name!r}")
    if brackets is None:
        if dtype not in SCALARS:
            raise ValueError(f"{name} has no sizes, so it is a scalar: write {name}: float or {name}: int")
        return Argument(name, None, dtype)
    if dtype not in (None, *DTYPES):
        raise ValueError(f"{name} has the dtype {dtype}; it must be one of {', '.join(DTYPES)}, or be left out")
    axes = tuple(axis.strip() for axis in brackets.strip().removeprefix("*").split(","))
    if len(axes) > MOST_AXES or not all(re.fullmatch(NAME, axis) for axis in axes):
        raise ValueError(
            f"{name} has the sizes [{brackets}]; they must be 1 to {MOST_AXES} names, and only the first may have a *"
        )
    return Argument(name, axes, dtype, flattens=brackets.strip().startswith("*"))


def parse(text: str) -> Signature:
    sides = text.split("->")
    if len(sides) != 2:
        raise ValueError(f"the signature is {text!r}; it must read 'inputs -> outputs', such as 'x[M, K] -> y[M, K]'")
    outside_brackets = r",(?![^\[]*\])"
    signature = Signature(*(tuple(map(parse_argument, re.split(outside_brackets, side))) for side in sides))
    names = [argument.name for argument in signature.arguments]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the signature names {repeated[0]} twice")
    flattened = {argument.axes[0] for argument in signature.inputs if argument.axes and argument.flattens}
    for output in signature.outputs:
        if output.axes is None:
            raise ValueError(f"the output {output.name} is a scalar; it must be a tensor")
        if unknown := [axis for axis in output.axes if axis not in signature.sizes]:
            raise ValueError(f"the output {output.name} has the size {unknown[0]}, which no input has")
        if output.flattens and output.axes[0] not in flattened:
            raise ValueError(f"the output {output.name} has *{output.axes[0]}, which no input has")
    return signature
