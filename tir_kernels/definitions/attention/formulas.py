"""Biases that a user's program defines. Each is traced once, and named for a digest of the expression that it gave."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr, Var
from tvm_ffi import structural_map

from tir_kernels.definitions.arithmetic import python_arithmetic


@dataclass(frozen=True)
class Traced:
    variables: list[Var]  # the query's position, the key's, then the values of the head
    bias: Expr

    def __call__(self, *values: Expr) -> Expr:
        given = dict(zip(self.variables, values, strict=True))
        return structural_map(self.bias, (Var, lambda variable: given[variable]))


defined: dict[str, Traced] = {}  # by name. A compiler's worker is sent those that its job needs


def define(formula: Callable[..., Expr | float]) -> tuple[str, Sequence[str]]:
    """The name for a spec's `formula`, and the names of the values that it wants for each head."""
    parameters = inspect.signature(formula).parameters.values()
    names = [x.name for x in parameters if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]
    if len(names) < 2:
        raise TypeError(f"formula takes {names}; it must take the query's position, the key's, then a head's values")
    variables = [tirx.Var(f"x{n}", "int32" if n < 2 else "float32") for n in range(len(names))]
    with python_arithmetic("tvm.tirx.Select"):
        result = formula(*variables)
    bias = tirx.const(float(result), "float32") if type(result) in (int, float) else result
    if not isinstance(bias, Expr) or str(bias.ty.dtype) == "bool" or tirx.analysis.undefined_vars(bias, variables):
        raise TypeError(f"formula gave {result!r}; it must give a number, as a TensorIR expression of its arguments")
    traced = Traced(variables, bias.astype("float32"))
    name = hashlib.sha256(f"{len(variables)} {traced.bias}".encode()).hexdigest()[:20]
    defined[name] = traced
    return name, names[2:]


def look_up(name: str) -> Traced:
    if name not in defined:
        raise ValueError(f"formula {name} is not defined here: only the program that defines it can build its kernels")
    return defined[name]
