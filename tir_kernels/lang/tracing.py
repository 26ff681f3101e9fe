"""Runs a user's definition on symbolic arguments, which makes its TensorIR."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

from tvm.ir.expr import ExprOperand
from tvm.script.ir_builder import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.lang import elements, tiles
from tir_kernels.lang.signature import SCALARS
from tir_kernels.lang.source import is_fixed
from tir_kernels.lowering.marks import SHARED_BUDGET
from tir_kernels.specs.cards import LEAST_SHARED_BYTES

if TYPE_CHECKING:
    from tir_kernels.lang.declaration import Declaration

SYMBOL = (
    "Sizes, indices, scalars and elements are symbols, which Python, math and torch cannot compute with: "
    "use lang's functions, such as lang.exp, .astype to convert, and lang.scan to loop"
)


def is_users(frame: FrameType) -> bool:
    """tvm-ffi adds a frame for each C++ function that an error passed through, and those belong to no module."""
    module = frame.f_globals.get("__name__")
    return module is not None and not is_fixed(module)


def class_names(base: type) -> set[str]:
    return {base.__name__}.union(*map(class_names, base.__subclasses__()))


def explained(error: Exception) -> str:
    """Python's complaints about a symbol name one of TVM's classes, which the user has never met."""
    if isinstance(error, ValueError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, TypeError | AttributeError) and class_names(ExprOperand) & {*re.findall(r"\w+", text)}:
        return f"{text}. {SYMBOL}"
    return text


@contextmanager
def naming_the_line() -> Iterator[None]:
    """A definition runs in a worker process, so its error has to say where in the user's code it arose."""
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame.f_code.co_name, line) for frame, line in frames if is_users(frame)]
        place = "line {1}, in {0}: ".format(*own[-1]) if own else ""
        raise ValueError(f"{place}{explained(error)}") from error


def trace(declaration: "Declaration", spec: Any, config: Any) -> PrimFunc:
    """The sizes are scalars of their own, since a tensor may be a copy whose rows are padded with zeros."""
    signature, state = declaration.signature, tiles.Trace(staged=getattr(config, "staged", False))
    arguments: dict[str, Any] = {}
    outer = tiles.TRACE.set(state)
    try:
        with blocks.kernel(f"own_{declaration.name}") as builder:
            budget = config.shared_bytes(spec) if hasattr(config, "shared_bytes") else LEAST_SHARED_BYTES
            T.func_attr({SHARED_BUDGET: budget})
            sizes = {name: blocks.scalar(f"size_{name}", "int32") for name in signature.sizes}
            for size in sizes.values():
                state.index(size, tiles.LONGEST + 1)
            for argument in signature.arguments:
                name = f"arg_{argument.name}"  # so that none is a word of C++
                if argument.axes is None:
                    arguments[argument.name] = blocks.scalar(name, SCALARS[str(argument.dtype)])
                    continue
                stored = blocks.sizes(" ".join(f"{name}_size{axis}" for axis in range(len(argument.axes))))
                dtype = "uint8" if argument.dtype == "bool" else argument.dtype or spec.dtype
                buffer = blocks.tensor(name, stored, dtype, dense_rows=len(stored) > 1)
                shape = [sizes[axis] for axis in argument.axes]
                arguments[argument.name] = tiles.Tensor(
                    argument.name, buffer, shape, argument in signature.outputs, is_bool=argument.dtype == "bool"
                )
            with elements.operators(state.analyzer), naming_the_line():
                declaration.definition(config=config, **arguments)
    finally:
        tiles.TRACE.reset(outer)
    if unwritten := [output.name for output in signature.outputs if not arguments[output.name].is_stored]:
        raise ValueError(f"the definition never stores its output {unwritten[0]}")
    return builder.get()
