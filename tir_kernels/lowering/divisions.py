"""Divides by a kernel's arguments with multiplications, by a reciprocal that the host works out before the launch.

A GPU has no integer division. ptxas makes it of some 25 instructions, nearly all of which wait for the one before, and
a tile's first load may hang on a chain of several: which sequence, which key head, which row of a block mask. ptxas
also keeps each divisor's reciprocal in registers through a loop over tiles, where an argument takes none.
"""

from collections.abc import Iterable

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, PrimFunc, Stmt
from tvm_ffi import structural_equal, structural_map

from tir_kernels.lowering.ir import find, substitute
from tir_kernels.lowering.launch import Launch
from tir_kernels.lowering.tiles import let, reciprocal

# As C's division, it rounds towards zero. `inverse` is the reciprocal of the divisor's magnitude.
QUOTIENT = """__forceinline__ __device__ int32_t quotient(int32_t number, int32_t divisor, uint64_t inverse) {
  uint64_t size = number < 0 ? 0u - (uint32_t)number : (uint32_t)number;
  uint32_t result = (size * (uint32_t)(inverse >> 32) + (size * (uint32_t)inverse >> 32)) >> 31;
  return (number ^ divisor) < 0 ? 0u - result : result;
}
"""


def scalar_arguments(func: PrimFunc) -> list[Var]:
    """The scalars, and the tensors' sizes."""
    return [var for each in func.params for var in find(list(getattr(each, "shape", [each])), Var)]


def with_several_values(body: Stmt) -> set[Var]:
    """Such variables exist because a step that is peeled off a loop binds the loop's own variables again."""
    binds = find(body, Bind)
    last = {bind.var: bind.value for bind in binds}
    return {bind.var for bind in binds if not structural_equal(bind.value, last[bind.var])}


class HostValues:
    """Knows which expressions depend on the arguments alone, and has the host work out those that are asked for."""

    def __init__(self, arguments: Iterable[Var], launch: Launch, body: Stmt) -> None:
        self.ambiguous = with_several_values(body)
        arguments = [*arguments, *(bind.var for bind in find(launch.host, Bind))]
        self.values: dict[Var, Expr] = {var: var for var in arguments}  # in terms of what the host has
        self.host, self.bound = launch.host, list[tuple[Expr, Var]]()

    def knows(self, value: Expr) -> bool:
        return not find(value, (Call, TensorLoad)) and all(var in self.values for var in find(value, Var))

    def note(self, bind: Bind) -> Bind:
        if bind.var not in self.ambiguous and self.knows(bind.value):
            self.values[bind.var] = substitute(bind.value, self.values)
        return bind

    def work_out(self, value: Expr) -> Expr:
        value = substitute(value, self.values)
        if known := [var for other, var in self.bound if structural_equal(other, value)]:
            return known[0]
        var = let(self.host, value)
        self.values[var] = var
        self.bound.append((value, var))
        return var


def divide_by_reciprocals(body: Stmt, launch: Launch, arguments: Iterable[Var]) -> Stmt:
    host = HostValues(arguments, launch, body)

    def replace(division: tirx.Div | tirx.Mod) -> Expr:
        number, divisor = division.a, division.b
        if str(division.ty.dtype) != "int32" or isinstance(divisor, tirx.IntImm) or not host.knows(divisor):
            return division
        # A division by 0, or of -2^31 by -1, would end the host's process, even if no thread ever came to it.
        wide = tirx.Select(tirx.EQ(divisor, 0), T.int64(1), divisor.astype("int64"))
        if host.knows(number):
            return host.work_out(type(division)(number.astype("int64"), wide).astype("int32"))
        inverse = host.work_out(reciprocal(T.max(wide, 0 - wide)))
        quotient = T.cuda.func_call("quotient", number, divisor, inverse, source_code=QUOTIENT, return_type="int32")
        return quotient if isinstance(division, tirx.Div) else number - quotient * divisor

    return structural_map(body, [(Bind, host.note), ((tirx.Div, tirx.Mod), replace)])
