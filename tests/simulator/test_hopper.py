"""TMA, mbarriers, clusters and wgmma: right programs give the right numbers, and each planted fault is named.

A program is compiled once, and its argument `fault` plants one fault at run time.
"""

from functools import cache

import pytest
import torch

from tests.simulator import Emulated, KernelFault

# `in` is the tensor of the map, and p[] are the test's own numbers.
LAUNCHER = r"""
#define uint unsigned int
struct Numbers { int at[8]; };
void init(uint at, int count) { asm("mbarrier.init.shared.b64 [%0], %1;" :: "r"(at), "r"(count)); }
void arrive(uint at) { asm("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(at)); }
void expect(uint at, int n) { asm("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(at), "r"(n)); }
void wait(uint at, int parity) {
  asm("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }"
      :: "r"(at), "r"(parity));
}
void fence() { asm("fence.proxy.async;"); }
void cluster_sync() { asm("barrier.cluster.arrive; barrier.cluster.wait;"); }
extern "C" __global__ void __launch_bounds__(384, 1) kernel(const __grid_constant__ CUtensorMap map, uint* in,
                                                            uint* out, Numbers numbers) {
  extern __shared__ __align__(1024) uint S[];
  int t = threadIdx.x, *p = numbers.at, fault = p[0];
  uint base = __cvta_generic_to_shared(S), full = base + 16384, empty = full + 8;
BODY
}
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_run(void*, TVMFFIAny* args, int, void*) {
  TVM_FFI_SAFE_CALL_BEGIN();
  auto tensor = [&](int i) { return (DLTensor*)((char*)args[i].v_ptr + 24); };
  DLTensor* in = tensor(0);
  int *launch = (int*)tensor(2)->data, rank = in->ndim, multiprocessors;
  cuuint64_t sizes[6], strides[6];
  cuuint32_t steps[] = {1, 1, 1, 1, 1, 1};
  for (int i = 0; i < rank; ++i) sizes[i] = in->shape[rank - 1 - i], strides[i] = 4 * in->strides[rank - 1 - i];
  CUtensorMap map;
  void* encode;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);
  TVM_FFI_CHECK(launch[1] <= multiprocessors, ValueError) << "too few multiprocessors";
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension, {dim3(launch[1])}};
  cudaLaunchConfig_t config = {dim3(launch[1]), dim3(launch[0]), 16384 + 16, nullptr, &cluster, 1};
  if (!((decltype(&cuTensorMapEncodeTiled))encode)(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, rank, in->data, sizes,
                                                   strides + 1, (uint*)launch + 3, steps, 0, launch[2], 0, 0) &&
      !cudaLaunchKernelEx(&config, kernel, map, (uint*)in->data, (uint*)tensor(1)->data, *(Numbers*)tensor(3)->data))
    return 0;
  return TVMFFIErrorSetRaisedFromCStr("CUDAError", cudaGetErrorString(1)), -1;
  TVM_FFI_SAFE_CALL_END();
}
"""
SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


@cache
def compiled(body):
    return Emulated(LAUNCHER.replace("BODY", body), multiprocessors=2, arch="sm_90a")["run"]


def run(body, source, size=4096, *, fault=0, p=(), threads=128, cluster=1, span=16, box=(4,)):
    """`box` has the innermost axis first, as tensor maps do."""
    out = torch.zeros(size)
    launch = torch.tensor([threads, cluster, SWIZZLES[span], *box, *[1] * 5], dtype=torch.int32)
    compiled(body)(source, out, launch, torch.tensor([fault, *p, *[0] * 7], dtype=torch.int32))
    return out


def swizzle(words, span):
    """In line i of 128 bytes, the 16-byte piece j trades places with piece j ^ (i % pieces in a span)."""
    lines = words.reshape(-1, 8, 4)
    return torch.stack([line[torch.arange(8) ^ i % (span // 16)] for i, line in enumerate(lines)]).flatten()


# ---- TMA: p = bytes, then five coordinates.
FIVE_D = """
  if (t) return;
  init(full, 1), expect(full, p[1]);
  asm("cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5,%6}], [%7];"
      :: "r"(base + (fault == 1) * 64), "l"(&map), "r"(p[2]), "r"(p[3]), "r"(p[4]), "r"(p[5]), "r"(p[6]), "r"(full));
  wait(full, 0);
  for (int i = 0; i < p[1] / 4; ++i) out[i] = S[i];
  if (p[7])
    asm("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.tile.bulk_group [%0, {%1,%2,%3,%4,%5}], [%6];"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
        :: "l"(&map), "r"(p[2]), "r"(p[3]), "r"(p[4]), "r"(p[5]), "r"(p[6]), "r"(base));
"""


@pytest.mark.parametrize("span", SWIZZLES)
@pytest.mark.parametrize("corner", [(0, 0, 0, 0, 0), (-4, -1, 0, -1, 1), (28, 5, 2, 1, 2)])
def test_box_is_swizzled_and_zero_outside_the_tensor(span, corner):
    source, box = torch.randn(3, 2, 3, 9, 40)[..., :38], (span // 4, 8, 2, 1, 2)
    expected = source
    for axis, (at, size) in enumerate(zip(corner, box, strict=True)):
        expected = torch.nn.functional.pad(expected, [0, 0] * axis + [32, 32]).narrow(-1 - axis, 32 + at, size)
    result = run(FIVE_D, source, expected.numel(), p=(4 * expected.numel(), *corner), span=span, box=box)
    assert torch.equal(result, swizzle(expected, span))


def test_reducing_store_adds_only_inside_the_tensor():
    memory = torch.randn(1, 1, 2, 9, 40)
    expected = memory.clone()
    expected[:, :, 0, 5:, 28:38] *= 2
    run(FIVE_D, memory[..., :38], p=(1024, 28, 5, 0, 0, 0, 1), span=128, box=(32, 8))
    assert torch.equal(memory, expected)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (torch.zeros(2, 6), {}, "stride of 24 bytes"),
        (torch.zeros(2, 0), {}, "axis 0 has size 0"),
        (torch.zeros([4] * 6), {}, "rank 6"),
        (torch.zeros(2, 8), {"box": (4, 257)}, "spans 257"),
        (torch.zeros(8), {"box": (6,)}, "multiple of 16"),
        (torch.zeros(8), {"box": (32,), "span": 64}, "but the swizzle 64"),
        (torch.zeros(8), {}, "5d copy through a map of rank 1"),
        (torch.zeros([4] * 5), {"fault": 1}, "misaligned: a TMA box at shared byte 64"),
        (torch.zeros([4] * 5), {"p": (16, 2)}, "misaligned: a TMA box that starts 8 bytes"),
        (torch.zeros([4] * 5), {"p": (16, 0, -1, 0, 0, 0, 1)}, "negative coordinate"),
        (torch.zeros([4] * 5), {"p": (32,)}, "(?s)deadlock.*1 of 1 arrivals and lacks 16 bytes"),
    ],
)
def test_bad_tensor_map_or_box_is_named(source, options, message):
    with pytest.raises(KernelFault, match=message):
        run(FIVE_D, source, **options)


def test_launcher_sees_the_cards_multiprocessors():
    with pytest.raises(ValueError, match="too few multiprocessors"):
        run(FIVE_D, torch.zeros(4), cluster=3)


# ---- Two blocks share each of three tiles. A producer warp multicasts half; a consumer warp sums and stores.
PIPELINE = """
  uint rank, theirs;
  asm("mov.u32 %0, %%cluster_ctarank; mapa.shared::cluster.u32 %1, %2, %3;"
      : "=r"(rank), "=r"(theirs) : "r"(empty), "r"(t % 2));
  if (t == 0) init(full, 1), init(empty, fault == 1 ? 3 : 2);
  if (fault == 2) __syncthreads(); else cluster_sync();
  if (t == 32) {
    for (int i = 0; i < 3; ++i) {
      if (fault != 3) wait(empty, (i + 1) % 2);
      if (fault != 3 || !i) expect(full, 128);
      asm("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1], 64, [%2], 3;" :: "r"(base + 64 * rank), "l"(in + 32 * i + 16 * rank), "r"(full));
    }
    if (fault != 4) wait(empty, 0);
  } else if (t < 32) {
    float sum = 0;
    for (int i = 0; i < 3; ++i) {
      wait(full, fault == 5 ? 0 : i % 2);
      if (fault != 6) sum += bits<float>(S[t]);
      __syncwarp();
      if (t < 2) arrive(theirs);
      if (fault == 6) sum += bits<float>(S[t]);
    }
    S[32 + t] = bits<uint>(sum);
    if (fault != 7) fence();
    __syncwarp();
    if (t) return;
    asm("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128; cp.async.bulk.commit_group;"
        :: "l"(out + 32 * rank), "r"(base + 128));
    if (fault == 8) S[32] = 0;
    if (fault != 9) asm("cp.async.bulk.wait_group.read 0;");
    if (fault == 10) S[4096] = 0;
  }
"""


def test_multicast_pipeline():
    source = torch.randint(99, (96,)).float()
    assert torch.equal(run(PIPELINE, source, 64, threads=64, cluster=2), source.view(3, 32).sum(0).repeat(2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, r"(?s)deadlock.*byte 16392, whose phase 0 has 2 of 3 arrivals.*block 0,0,0 warp 1\).*wait\(empty"),
        (2, "missing barrier: no mbarrier is initialized .* of rank 1"),
        (3, "missing wait: TMA write .* while a TMA load"),
        (4, "missing barrier: block 0 may end before warp 0 of rank 1 arrives"),
        (5, "missing wait: .* while a TMA load"),
        (6, "missing barrier: TMA write .* read by warp 0"),
        (7, r"missing fence\.proxy\.async: TMA read"),
        (8, "missing wait: write .* bulk store may still read it"),
        (9, "missing wait: a thread ends"),
        (10, "which is an mbarrier's"),
    ],
)
def test_pipeline_fault_is_named(fault, message):
    with pytest.raises(KernelFault, match=message):
        run(PIPELINE, torch.zeros(96), threads=64, cluster=2, fault=fault)


# ---- wgmma: `in` is an image of shared memory, then A's fragments. p = two descriptors' halves, variant.
SUMS = ", ".join(f"%{i}" for i in range(12))
BOUND = ", ".join(f'"+f"(d[{i}])' for i in range(12))
PRODUCT = f"""
  float d[12];
  uint r[4];
  uint64_t a = uint64_t(p[2]) << 32 | p[1], b = uint64_t(p[4]) << 32 | p[3];
  for (int i = t; i < 4096; i += 128) S[i] = in[i];
  for (int i = 0; i < 4; ++i) r[i] = in[4096 + 4 * t + i];
  if (fault != 1) fence();
  if (fault != 2) __syncthreads();
  asm("wgmma.fence.sync.aligned;");
  if (fault == 3) d[5] = 0;
  for (int again = 0; again < 2; ++again)
    if (p[5] == 0)
      asm("wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 {{{SUMS}}}, %12, %13, %14, 1, 1, 0, 0;"
          : {BOUND} : "l"(a), "l"(b + (fault == 4) * t), "r"(again));
    else if (p[5] == 1)
      asm("wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 {{{SUMS}}}, %12, %13, %14, 1, 1, 1, 1;"
          : {BOUND} : "l"(a), "l"(b), "r"(again));
    else
      asm("wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 {{{SUMS}}}, {{%12,%13,%14,%15}}, %16, %17, 1, 1, 0;"
          : {BOUND} : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "l"(b), "r"(again));
  if (fault != 5) asm("wgmma.commit_group.sync.aligned;");
  if (fault == 6) S[2048 + t] = 0;
  if (fault == 7) r[2] = 0;
  asm("wgmma.wait_group.sync.aligned %0;" :: "n"(fault == 8));
  for (int i = 0; i < 12; ++i)
    out[(t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8) * 24 + i / 4 * 8 + t % 4 * 2 + i % 2] = bits<uint>(d[i]);
"""


def canonical(memory, rows, span, transposed, leading, stride):
    """The [rows, 16] matrix that the PTX ISA's canonical layouts find in `memory`. Offsets are in elements."""
    width = span // 2
    if not transposed:
        layout = (rows // 8, 8, 2, 8), (stride, width, 8 if span > 16 else leading, 1)
    elif span == 16:
        layout = (rows // 8, 8, 2, 8), (stride, 1, leading, 8)
    else:
        layout = (-(-rows // width), width, 2, 8), (leading, 1, stride, width)
    return memory.as_strided(*layout).reshape(-1, 16)[:rows].float()


def multiply(span=128, variant=0, fault=0):
    """Returns the result, and what it should be."""
    memory = torch.randint(-4, 5, (8192,)).half()
    leading, stride = (1024, 512) if variant == 1 and span > 16 else (128, 512)
    a, b = (canonical(memory[at:], n, span, variant == 1, leading, stride) for at, n in [(0, 64), (4096, 24)])
    fragments = a.half().view(4, 2, 8, 2, 4, 2).permute(0, 2, 4, 3, 1, 5).flatten()
    source = torch.cat([swizzle(memory.view(torch.float32), span), fragments.view(torch.float32)])
    low, high = leading // 8 << 16, stride // 8 | {16: 0, 128: 1, 64: -2, 32: -1}[span] << 30
    result = run(PRODUCT, source, 64 * 24, fault=fault, p=(low, high, low | 8192 // 16, high, variant))
    return result.view(64, 24), 2 * a @ b.T


@pytest.mark.parametrize("span", SWIZZLES)
@pytest.mark.parametrize("variant", [0, 1, 2], ids=["k-major", "mn-major", "registers"])
def test_wgmma_reads_the_canonical_layouts(span, variant):
    assert torch.equal(*multiply(span, variant))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, r"missing fence\.proxy\.async: wgmma read"),
        (2, "missing barrier: wgmma read"),
        (3, r"missing wgmma\.fence"),
        (4, "divergence"),
        (5, "missing wait: read of an accumulator"),
        (6, "missing wait: write .* wgmma of warpgroup 0 may still read it"),
        (7, "missing wait: write of a register"),
        (8, "missing wait: read of an accumulator"),
    ],
)
def test_wgmma_fault_is_named(fault, message):
    with pytest.raises(KernelFault, match=message):
        multiply(variant=2 if fault == 7 else 0, fault=fault)


# ---- The smaller instructions: p[1] says which.
SMALL = """
  if (p[1] == 0) {
    if (t < 128) asm("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(p[2]));
    else asm("setmaxnreg.inc.sync.aligned.u32 240;");
    out[t] = in[t];
  } else if (p[1] == 1) {
    if (t < 32) S[t] = in[t];
    if (t < 32) asm("bar.arrive 1, 64;"); else asm("bar.sync %0, 64;" :: "r"(fault == 1 ? 2 : 1));
    if (t >= 32 || fault == 2) out[t % 32] = S[t % 32 ^ 1];
  } else if (p[1] == 2) {
    if (t == 0) init(full, p[2] ? 32 : 1);
    __syncthreads();
    if (t < 32) asm("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(4 * t), "l"(in + t));
    if (t < 32 && p[2]) asm("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(full));
    if (t < 32 && !p[2]) asm("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(full));
    __syncwarp();
    if (t == 0 && !p[2]) arrive(full);
    if (!fault) wait(full, 0);
    out[t % 32] = S[t % 32];
  } else if (p[1] == 3) {
    uint* r = in + 4 * t;
    asm("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%2,%3,%4,%5};"
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%1], {%2,%3,%4,%5};"
        :: "r"(16 * t), "r"(512 + 16 * t), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]));
    __syncwarp();
    for (int i = t; i < 256; i += 32) out[i] = S[i];
  } else {
    asm("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p red.global.add.v4.f32 [%0], {%1,%2,%1,%2}; }"
        "red.global.add.v2.f32 [%0], {%1,%2};" :: "l"(out + fault * 2), "f"(1.f), "f"(2.f));
  }
"""


def test_setmaxnreg_trades_within_the_blocks_registers():
    source = torch.randn(384)
    assert torch.equal(run(SMALL, source, 384, p=(0, 24), threads=384), source)
    with pytest.raises(KernelFault, match="from 168 to 240, which is over the register budget"):
        run(SMALL, source, p=(0, 32), threads=384)


def test_named_barrier_orders_only_those_who_wait():
    source = torch.randn(32)
    assert torch.equal(run(SMALL, source, 32, p=(1,), threads=64), source[torch.arange(32) ^ 1])
    with pytest.raises(KernelFault, match=r"barrier 2, which 32 of 64 threads reached \(block 0,0,0 warp 1\)"):
        run(SMALL, source, p=(1,), threads=64, fault=1)
    with pytest.raises(KernelFault, match="missing barrier"):
        run(SMALL, source, p=(1,), threads=64, fault=2)


@pytest.mark.parametrize("noinc", [0, 1])
def test_cp_async_is_announced_by_an_mbarrier(noinc):
    source = torch.randn(32)
    assert torch.equal(run(SMALL, source, 32, p=(2, noinc), threads=64), source)
    with pytest.raises(KernelFault, match="missing"):
        run(SMALL, source, p=(2, noinc), threads=64, fault=1)


def test_stmatrix():
    matrices = torch.randn(4, 8, 8).half()
    fragments = matrices.view(torch.float32).permute(1, 2, 0).flatten()
    result = run(SMALL, fragments, 256, p=(3,), threads=32).view(torch.float16).view(2, 4, 8, 8)
    assert torch.equal(result, torch.stack([matrices, matrices.mT]))


def test_vector_reductions():
    assert run(SMALL, torch.zeros(4), 4, p=(4,), threads=64).tolist() == [66, 132, 2, 4]
    with pytest.raises(KernelFault, match="misaligned"):
        run(SMALL, torch.zeros(4), p=(4,), fault=1)
