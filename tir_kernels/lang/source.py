"""A digest of a user's code: of some functions, and of all that they reach by name outside installed packages.

It is of the code in memory, which is what gets built. The file on disk may have been edited since it was imported, and
a notebook has none. Bytecode differs between releases of Python, so a module serves only the one that built it.
"""

import hashlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

DIGITS = 12
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
FIXED_PACKAGES = {*sys.stdlib_module_names, "numpy", "tir_kernels", "torch", "tvm", "tvm_ffi"}


def is_fixed(module: str | None) -> bool:
    """Whether the module's name says enough: the compiler's digest or a pinned release stands for its code."""
    return (module or "").partition(".")[0] in FIXED_PACKAGES


def names_in(code: CodeType) -> Iterator[str]:
    """Of the globals and attributes that it and the functions inside it use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


class Describer:
    """Turns values into nested lists of text, which are the same in every process."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}  # keeps them alive, so that no id is used twice

    def __call__(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return repr(value)
        if isinstance(value, tuple | list):
            return [type(value).__name__, *map(self, value)]
        if isinstance(value, set | frozenset):
            return sorted(repr(self(each)) for each in value)
        if isinstance(value, Mapping):
            return [[self(key), self(each)] for key, each in value.items()]
        if isinstance(value, CodeType):
            return [value.co_code.hex(), self((value.co_consts, value.co_names, value.co_varnames, value.co_freevars))]
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) in self.seen:
            return f"again {list(self.seen).index(id(value))}"
        self.seen[id(value)] = value
        return self.first_time(value)

    def first_time(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self.function(value)
        if isinstance(value, type):
            if is_fixed(value.__module__):
                return f"{value.__module__}.{value.__qualname__}"
            members = {name: each for name, each in vars(value).items() if name[:2] != "__" or callable(each)}
            return [self(value.__bases__), self(members)]
        if isinstance(value, partial):
            return self((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self((value.__func__, value.__self__))
        if isinstance(value, property):
            return self(value.fget)
        if hasattr(value, "__wrapped__"):  # a cached function, or a static or class method
            return self(value.__wrapped__)
        if hasattr(value, "__dict__") and (is_dataclass(value) or not is_fixed(type(value).__module__)):
            return self((type(value), vars(value)))
        try:
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"a kernel's code refers to {value!r}, which cannot be sent to a compiler: {error}"
            ) from None

    def function(self, function: FunctionType) -> Any:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        if is_fixed(function.__module__):
            return [function.__module__, function.__qualname__, self(cells)]
        names = list(dict.fromkeys(names_in(function.__code__)))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        defaults = function.__defaults__, function.__kwdefaults__
        return self((function.__code__, defaults, cells, used, self.attributes([*cells, *used.values()], names)))

    def attributes(self, values: list[Any], names: list[str]) -> list[Any]:
        """Whatever may be read from those of the values that are the user's modules, such as `helpers.gate`."""
        found, modules = [], [each for each in values if isinstance(each, ModuleType)]
        for module in modules:  # which grows, by the modules inside a package
            if not is_fixed(module.__name__):
                members = [vars(module)[name] for name in names if name in vars(module)]
                modules += [each for each in members if isinstance(each, ModuleType) and each not in modules]
                found += members
        return found


def digest(*values: Any) -> str:
    return hashlib.sha256(repr([sys.version_info[:2], Describer()(values)]).encode()).hexdigest()[:DIGITS]
