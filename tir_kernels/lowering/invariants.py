"""Values that a thread works out once, ahead of a scan.

Left to itself nvcc takes an address apart, mixes the thread's share with the step's, and works it all out again in
every step. So the passes mark each thread's share, and this one binds it before the loop, out of nvcc's sight.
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
HIDE = """__forceinline__ __device__ {0}_t hide_{0}({0}_t value) {{
  asm volatile("" : "+{1}"(value));
  return value;
}}
"""
OPAQUE = """__forceinline__ __device__ {0}_t opaque_{0}({0}_t value) {{
  asm("" : "+{1}"(value));
  return value;
}}
"""
CONSTRAINTS = {"int32": "r", "int64": "l", "uint64": "l"}


def opaque(value: Expr) -> Expr:
    """nvcc may merge and move this value, but cannot take it apart."""
    dtype = str(value.ty.dtype)
    source = OPAQUE.format(dtype, CONSTRAINTS[dtype])
    return T.cuda.func_call(f"opaque_{dtype}", value, source_code=source, return_type=dtype)


def invariant(value: Expr) -> Expr:
    """`value` must mention no loop's variable."""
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
            dtype = str(value.ty.dtype)
            source = HIDE.format(dtype, CONSTRAINTS[dtype])
            hidden = T.cuda.func_call(f"hide_{dtype}", value, source_code=source, return_type=dtype)
            binds.append((value, Bind(Var("own", dtype), hidden)))
            return binds[-1][1].var

        changed = rewrite(stmt, Call, replace)
        return sequence([*(bind for _, bind in binds), changed])

    return sequence(map(hoist, statements(body)))
