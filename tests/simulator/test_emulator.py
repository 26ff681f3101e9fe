"""The simulator passes right kernels and names what is wrong with the others."""

from collections.abc import Callable

import pytest
import torch

from tests.simulator import Emulated, KernelFault

LAUNCHER = """
#define uint unsigned int
extern "C" __global__ void kernel(uint* data) {
  extern __shared__ __align__(64) uint S[];
  int t = threadIdx.x;
  BODY
}
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_run(void*, TVMFFIAny* args, int, void*) {
  cudaLaunchConfig_t config = {dim3(1), dim3(64), 1024};
  if (!cudaLaunchKernelEx(&config, kernel, (uint*)((DLTensor*)((char*)args[0].v_ptr + 24))->data)) return 0;
  return TVMFFIErrorSetRaisedFromCStr("CUDAError", cudaGetErrorString(1)), -1;
}
"""
COPY = 'asm("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(4 * t), "l"(data + t));'


def run(body: str, data: torch.Tensor) -> torch.Tensor:
    Emulated(LAUNCHER.replace("BODY", body))["run"](data)
    return data


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("half x = ((half*)data)[t + 65] + half(1);", "global read at byte 256"),
        ("*(float2*)(data + 2 * t) = make_float2(0, 0);", "global write at byte 256"),
        ("S[t + 200] = 0;", "shared write at byte 1024"),
        ("__shared__ uint few[63];\nfew[t] = 0;", "out of bounds: shared write"),
        ("uint registers[4]; registers[t] = 0;", "register array"),
        ("uint4 x = *(uint4*)(S + 2);", "misaligned"),
        ("S[0] = S[0] + 1;", "missing barrier"),
        ("S[t] = t; __syncwarp(); data[t] = S[t ^ 32];", "missing barrier"),
        ("S[t] = t; __shfl_xor_sync(~0u, t, 1); data[t] = S[t ^ 1];", "missing barrier"),
        ('S[t] = t; asm("bar.sync %0, 32;" :: "r"(t / 32 + 1)); data[t] = S[t ^ 32];', "missing barrier"),
        ("if (t < 32) __syncthreads();\nelse __syncthreads();", "divergence"),
        ("data[(t + 1) * 0x40000000 * 2] = 0;", "overflow"),
        (f"{COPY} data[t] = S[t];", "missing wait"),
        (f'{COPY} asm("cp.async.commit_group; cp.async.wait_group 1;"); data[t] = S[t];', "missing wait"),
        (f'{COPY} asm("cp.async.wait_all;"); data[t] = S[t ^ 32];', "missing barrier"),
        ("if (t % 2) __shfl_xor_sync(~0u, t, 1);", "deadlock"),
    ],
)
def test_fault_is_named(body: str, message: str) -> None:
    with pytest.raises(KernelFault, match=message):
        run(body, torch.zeros(64, dtype=torch.int32))


def test_barriers_order_memory() -> None:
    body = """S[t] = t; __syncwarp(); uint x = S[t ^ 1]; asm("bar.sync 1, 64;");
    S[t] = x; __syncthreads(); data[t] = __shfl_xor_sync(~0u, S[t ^ 32], 2);"""
    assert run(body, torch.zeros(64, dtype=torch.int32)).tolist() == [t ^ 35 for t in range(64)]


def test_unwritten_memory_is_nan() -> None:
    assert run("half x[1]; data[t] = t % 2 ? S[t] : bits<uint>(float(x[0]));", torch.zeros(64)).isnan().all()


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_rounding_is_pytorchs(name: str, dtype: torch.dtype) -> None:
    x = torch.randn(64, 256, 2) * 2.0 ** torch.randint(-30, 20, (64, 256, 2))
    x[0, :3] = torch.tensor([[1 + 2**-8, 1 + 2**-11], [1 + 3 * 2**-8, 1 + 3 * 2**-11], [torch.inf, 3.4e38]])
    convert = f'asm("cvt.rn.{name}x2.f32 %0, %1, %2;" : "=r"(p[0]) : "r"(p[1]), "r"(p[0]));'
    result = run(f"for (uint* p = data + 512 * t; p < data + 512 * (t + 1); p += 2) {convert}", x.clone())
    assert torch.equal(result.view(dtype)[..., :2], x.to(dtype))


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("prmt.b32 %0, %1, 0x80ff, 0xd410;", lambda t: t - 0x10000),
        ("lop3.b32 %0, %1, 15, 0x6400, 0xea;", lambda t: t & 15 | 0x6400),
        ("shfl.sync.down.b32 %0, %1, 1, 0x181f, 0xffffffff;", lambda t: min(t + 1, t | 7)),
        ("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, a}; }", lambda t: t << 16),
        ("{ .reg .pred p; setp.lt.s32 p, %1, 9; selp.b32 %0, 7, %1, p; }", lambda t: 7 if t < 9 else t),
        ("{ .reg .b32 a; shl.b32 a, %1, 4; st.shared.v2.b32 [a], {a, %1}; ld.shared.b32 %0, [a+4]; }", lambda t: t),
        ("mul.hi.u32 %0, %1, 0x80000000;", lambda t: t // 2),
        ("{ .reg .pred p; setp.lt.s32 p, %1, 9; mov.b32 %0, 1; @!p mov.b32 %0, 2; }", lambda t: 1 if t < 9 else 2),
        ("fma.rn.bf16x2 %0, 0x40003f80, 0x40404040, 0x3f803f80;", lambda t: 0x40E04080),
        ("red.global.add.u32 [%2], 5; atom.global.add.u32 %0, [%2], 1;", lambda t: 5),
    ],
)
def test_instruction(instructions: str, expected: Callable[[int], int]) -> None:
    body = f'uint x; asm("{instructions}" : "=r"(x) : "r"(t), "l"(data + t)); data[t] = x;'
    assert run(body, torch.zeros(64, dtype=torch.int32)).tolist() == [expected(t) for t in range(64)]


@pytest.mark.parametrize("words", [1, 2, 4])
def test_ignored_source_is_not_read_and_fills_zeros(words):
    body = f"""asm("{{ .reg .pred p; setp.ge.s32 p, %2, 8; cp.async.ca.shared.global [%0], [%1], {4 * words}, p; }}"
        :: "r"({4 * words} * t), "l"(data + (t < 8 ? {words} * t : 4096)), "r"(t));
    asm("cp.async.wait_all;"); __syncthreads(); data[t] = S[t];"""
    expected = [t + 1 if t < 8 * words else 0 for t in range(64)]
    assert run(body, torch.arange(1, 65, dtype=torch.int32)).tolist() == expected


def test_float_functions_and_atomics():
    body = """float x = t / 32.f - 1, y, z;
    asm("tanh.approx.f32 %0, %2; rcp.approx.ftz.f32 %1, %3;" : "=f"(y), "=f"(z) : "f"(x), "f"(x + 2));
    asm("red.global.add.f32 [%0], %1;" :: "l"(data + t % 2), "f"(fmaf(y, z, erff(x))));"""
    x = torch.arange(64) / 32 - 1
    torch.testing.assert_close(run(body, torch.zeros(2)), (x.tanh() / (x + 2) + x.erf()).view(32, 2).sum(0))


def test_shared_memory_is_limited_by_the_card():
    with pytest.raises(KernelFault, match="1024 bytes of shared memory"):
        Emulated(LAUNCHER.replace("BODY", ""), shared_bytes=512)["run"](torch.zeros(1))


def test_tf32_mma() -> None:
    body = """if (t >= 32) return;
    uint *a = data + t / 4 * 8 + t % 4, *b = data + 128 + t % 4 * 8 + t / 4, *c = data + 192 + t * 2;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[64]), "+r"(c[65])
        : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[32]));"""
    data = torch.randint(-9, 9, (40, 8)).float()
    assert torch.equal(data[:16] @ data[16:24] + data[24:], run(body, data.clone())[24:])


def test_unknown_instruction_is_refused() -> None:
    with pytest.raises(NotImplementedError, match=r"tcgen05\.fence"):
        run('asm volatile("tcgen05.fence::before_thread_sync;");', torch.zeros(1))
