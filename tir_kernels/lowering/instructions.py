"""Choices of instruction that TVM would not make."""

from tvm import tirx
from tvm.ir import Call, Expr, Var
from tvm.script import tirx as T
from tvm.tirx import Stmt

from tir_kernels.definitions.operations import ROUGH_DIVIDE, ROUGH_TANH, UNSIMPLIFIED
from tir_kernels.lowering.ir import is_call, is_extern, rewrite
from tir_kernels.lowering.launch import Launch

# exp2f would spend three more instructions on subnormal results. This has no side effect, so NVRTC may move it.
EX2 = """__forceinline__ __device__ float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
"""
# CUDA 12.6 has the instruction, but not the function __tanhf that later releases give it.
TANH = """__forceinline__ __device__ float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
"""
# Written in C++, a product with a constant is one of 64 bits, and ptxas then adds the zero high half in two more steps.
WIDE_PRODUCT = """__forceinline__ __device__ unsigned long long wide_product(unsigned a, unsigned b) {
  unsigned long long product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}
"""
# log2(erfc(x)) / x for x >= 0, lowest power first: a fit that leaves erf within 2e-8 before rounding.
LOG2_ERFC = [-1.62790859, -0.918416393, -0.148481613, 0.0282536694]
LOG2_ERFC += [-0.000774606982, -0.00148946201, 0.000445516209, -4.53599534e-05]


def exp2(x: Expr) -> Expr:
    return T.cuda.func_call("ex2", x, source_code=EX2, return_type="float32")


def erf(x: Expr) -> Expr:
    """Takes half of erff's instructions. Only its absolute error is small, which is enough for GELU's 1 + erf(x)."""
    argument, exponent = Var("x", "float32"), T.float32(0)
    for coefficient in reversed(LOG2_ERFC):
        exponent = (exponent + coefficient) * T.abs(argument)
    return tirx.Let(argument, x, tirx.call_pure_extern("float32", "copysignf", 1.0 - exp2(exponent), argument))


def widening(product: tirx.Mul) -> Expr:
    """One instruction for the 64-bit product of an unsigned word and a constant."""
    word, factor = product.a, product.b
    if not (isinstance(word, tirx.Cast) and (word.value.ty.dtype, word.ty.dtype) == ("uint32", "uint64")):
        return product
    if not (isinstance(factor, tirx.IntImm) and factor.value < 2**32):
        return product
    operands = word.value, T.uint32(factor.value)
    return T.cuda.func_call("wide_product", *operands, source_code=WIDE_PRODUCT, return_type="uint64")


def is_unsimplified(call: Call) -> bool:
    return is_call(call, "call_extern") and call.args[0].value.startswith(UNSIMPLIFIED)


def choose_instructions(body: Stmt, launch: Launch) -> Stmt:
    def choose(call: Call) -> Expr:
        if is_call(call, "exp2"):
            return exp2(call.args[0])
        if is_call(call, "erf"):
            return erf(call.args[0])
        if is_extern(call, ROUGH_TANH):
            return T.cuda.func_call("tanh_approx", call.args[1], source_code=TANH, return_type="float32")
        if is_extern(call, ROUGH_DIVIDE):
            return tirx.call_pure_extern("float32", "__fdividef", *call.args[1:])
        if is_unsimplified(call):
            name = call.args[0].value
            source = f"template <class T> __forceinline__ __device__ T {name}(T value) {{ return value; }}\n"
            return T.cuda.func_call(name, call.args[1], source_code=source, return_type=str(call.ty.dtype))
        if is_call(call, "log"):  # TVM's choice, __logf, is not accurate near 1
            return tirx.call_pure_extern("float32", "logf", call.args[0])
        return call

    return rewrite(rewrite(body, Call, choose), tirx.Mul, widening)
