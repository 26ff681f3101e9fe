"""Choices of instruction that TVM would not make."""

from tvm import tirx
from tvm.ir import Call, Expr
from tvm.script import tirx as T
from tvm.tirx import Stmt

from tir_kernels.lowering.ir import is_call, rewrite
from tir_kernels.lowering.launch import Launch

# exp2f would spend three more instructions on subnormal results. This has no side effect, so nvcc may move it.
EX2 = """__forceinline__ __device__ float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
"""


def choose_instructions(body: Stmt, launch: Launch) -> Stmt:
    def choose(call: Call) -> Expr:
        if is_call(call, "exp2"):
            return T.cuda.func_call("ex2", call.args[0], source_code=EX2, return_type="float32")
        if is_call(call, "log"):  # TVM's choice, __logf, is not accurate near 1
            return tirx.call_pure_extern("float32", "logf", call.args[0])
        return call

    return rewrite(body, Call, choose)
