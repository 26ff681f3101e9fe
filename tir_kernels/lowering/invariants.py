"""Values that a thread works out once, ahead of a scan.

Left to itself NVRTC takes an address apart, mixes the thread's share with the step's, and works it all out again in
every step. So the passes mark each thread's share, and this one binds it before the loop. The value passes
through an empty `asm` statement there, so that NVRTC cannot see what it is made of.
"""

from tvm import tirx
from tvm.ir import Call, Expr, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, For, IfThenElse, Stmt
from tvm_ffi import structural_equal

from tir_kernels.definitions.blocks import SCAN
from tir_kernels.lowering.ir import find, is_extern, mark, rebuilt, rewrite, sequence, statements
from tir_kernels.lowering.launch import Launch

MARKER = "tk_invariant"
THROUGH_ASM = """__forceinline__ __device__ {dtype}_t {name}({dtype}_t value) {{
  {asm}("" : "+{constraint}"(value));
  return value;
}}
"""
CONSTRAINTS = {"int32": "r", "int64": "l", "uint64": "l"}


def through_asm(value: Expr, purpose: str, asm: str) -> Expr:
    dtype = str(value.ty.dtype)
    name = f"{purpose}_{dtype}"
    source = THROUGH_ASM.format(dtype=dtype, name=name, asm=asm, constraint=CONSTRAINTS[dtype])
    return T.cuda.func_call(name, value, source_code=source, return_type=dtype)


def opaque(value: Expr) -> Expr:
    """NVRTC may merge and move this value, but cannot take it apart."""
    return through_asm(value, "opaque", "asm")


def invariant(value: Expr) -> Expr:
    """Marks a value for `hoist_invariants`. It must mention no loop's variable."""
    return value if isinstance(value, tirx.IntImm) else tirx.call_pure_extern(value.ty.dtype, MARKER, value)


def hoist_invariants(body: Stmt, launch: Launch) -> Stmt:
    def hoist(stmt: Stmt) -> Stmt:
        if not mark(stmt, SCAN) and any(mark(loop, SCAN) for loop in find(stmt, For)):
            if isinstance(stmt, For):
                return rebuilt(stmt, hoist_invariants(stmt.body, launch))
            cases = (case and hoist_invariants(case, launch) for case in (stmt.then_case, stmt.else_case))
            return IfThenElse(stmt.condition, *cases)
        binds: list[tuple[Expr, Bind]] = []

        def replace(call: Call) -> Expr:
            if not is_extern(call, MARKER):
                return call
            value = call.args[1]
            if not mark(stmt, SCAN):
                return value
            if known := [bind.var for other, bind in binds if structural_equal(other, value)]:
                return known[0]
            binds.append((value, Bind(Var("own", str(value.ty.dtype)), through_asm(value, "hide", "asm volatile"))))
            return binds[-1][1].var

        changed = rewrite(stmt, Call, replace)
        return sequence([*(bind for _, bind in binds), changed])

    return sequence(map(hoist, statements(body)))
