import subprocess
import sys
import tempfile

import pytest

from tests.programs import ROOT, python
from tir_kernels.compiler import nvrtc, toolkit
from tir_kernels.compiler.link import link_cuda
from tir_kernels.compiler.pointers import narrow_shared_pointers
from tir_kernels.compiler.toolkit import BuildError

# A kernel and its launcher, as TVM writes them. The launcher's one argument is the device.
SOURCE = """
#include <cuda_fp16.h>
extern "C" __global__ void __launch_bounds__(32) fill(half* __restrict__ out, float value, long at);
extern "C" __global__ void __launch_bounds__(32) fill(half* __restrict__ out, float value, long at) { out[at] = value; }
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>
#include <cuda_runtime.h>
template <typename... Params, typename... Args>
static cudaError_t launch(void (*kernel)(Params...), const cudaLaunchConfig_t* config, Args... args) {
  return cudaLaunchKernelEx(config, kernel, ((Params)args)...);
}
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_main(void*, TVMFFIAny* args, int, void*) {
  TVM_FFI_SAFE_CALL_BEGIN();
  tvm::ffi::CUDADeviceGuard guard(args[0].v_int64);
  cudaFuncSetAttribute(::fill, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim.x = 2;
  cudaLaunchConfig_t config = {dim3(6), dim3(32), 65536, nullptr, &cluster, 1};
  return launch(::fill, &config, (half*)nullptr, 1.5, 7);
  TVM_FFI_SAFE_CALL_END();
}
"""
LAUNCHES = """
import os, sys
sys.modules["torch"] = None  # which would load the real driver
import tvm_ffi
main = tvm_ffi.load_module(sys.argv[1])["main"]
for step in sys.argv[2:]:
    device, os.environ["DRIVER_VERSION"] = step.split("@")
    try:
        main(int(device))
    except RuntimeError as error:
        print(error, flush=True)
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    """With machine code for capabilities 8.0 and 9.0, built in a folder whose name a shell would act on."""
    folder = tmp_path_factory.mktemp("link")
    (awkward := folder / "a b, $(touch ran)").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(awkward))
        patch.setenv("TMPDIR", str(awkward))
        (folder / "module.so").write_bytes(link_cuda(SOURCE, capabilities=[80, 90, 999]))
    assert not list(folder.rglob("ran"))
    return folder / "module.so"


@pytest.fixture(scope="module")
def launches(module):
    """What a stand-in for the driver sees of some calls, each given as "device@version of the driver"."""
    headers, source = toolkit.find_toolkit().headers, ROOT / "tests/compiler/driver.cc"
    toolkit.run(["g++", "-shared", "-fPIC", f"-I{headers}", source, "-o", module.with_name("libcuda.so.1")])
    return lambda *steps: python("-c", LAUNCHES, module, *steps, LD_LIBRARY_PATH=module.parent).splitlines()


def test_module_is_small_and_needs_neither_tvm_nor_a_cuda_runtime(module):
    assert module.stat().st_size < 64 * 1024
    needed = subprocess.check_output(["readelf", "-d", module], text=True)
    assert "[libtvm_ffi.so]" in needed and needed.count("[libtvm") == 1 and "[libcu" not in needed


def test_each_device_loads_its_own_code_once_and_is_current_for_its_launch(launches):
    def launch(device):
        return f"launch on {device}: 6 x 32 in clusters of 2, with 1.5 and 7"

    assert launches(*(f"{device}@99000" for device in (0, 1, 0, 2, 3))) == [
        *("load cubin", "allow 65536 bytes on 0", launch(0)),
        *("load cubin", "allow 65536 bytes on 1", launch(1)),
        launch(0),
        *("load PTX", "allow 65536 bytes on 2", launch(2)),
        "CUDA driver: invalid device ordinal",
    ]


def test_driver_that_is_too_old_is_named_with_the_version_needed(launches):
    major, minor = nvrtc.version()
    for_machine_code, for_ptx, loaded, *_ = launches("0@11080", "2@11080", f"0@{1000 * major}")
    assert f"it supports CUDA 11.8, and this module needs a driver for CUDA {major}.0 or later" in for_machine_code
    assert f"needs a driver for CUDA {major}.{minor} or later" in for_ptx
    assert loaded == "load cubin"


def test_compiler_error_is_passed_on():
    with pytest.raises(BuildError, match="no_such_type"):
        link_cuda(f"no_such_type x;{SOURCE}")


def test_only_the_outermost_sum_of_a_shared_index_is_split():
    def narrowed(access):
        start = "extern __shared__ uchar pool[];\n  half* tile = ((half*)(((char*)pool) + 64));\n"
        return narrow_shared_pointers(start + access).splitlines()[-1]

    assert narrowed("*(uint4*)(tile + (((a + b) * 8) + c)) = x;") == "*(uint4*)(tile.from(((a + b) * 8)) + c) = x;"
    for access in ("*(tile + ((a + b) * 8))", "*(tile + (a + b) * 8)", "*(other_tile + (a + b))", "tile[(a + b)]"):
        assert narrowed(access) == access


def install(root, libraries, headers, major):
    for folder, name in ((libraries, f"libnvrtc.so.{major}"), (headers, "cuda_fp16.h")):
        (root / folder).mkdir(parents=True)
        (root / folder / name).touch()
    return toolkit.Toolkit(root / libraries / f"libnvrtc.so.{major}", root / headers)


@pytest.mark.parametrize("major", [12, 13])
def test_wheels_of_pytorchs_own_cuda_go_first(major, tmp_path, monkeypatch):
    wheels = {
        12: install(tmp_path, "nvidia/cuda_nvrtc/lib", "nvidia/cuda_runtime/include", 12),
        13: install(tmp_path, "nvidia/cu13/lib", "nvidia/cu13/include", 13),
    }
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(toolkit, "pytorch_cuda", lambda: major)
    assert toolkit.find_toolkit.__wrapped__() == wheels[major]


def test_cuda_home_serves_when_pip_has_no_compiler(tmp_path, monkeypatch):
    home = install(tmp_path, "lib64", "include", toolkit.pytorch_cuda() or 12)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [])
        assert toolkit.find_toolkit.__wrapped__() == home


def test_missing_compiler_is_named():
    with pytest.raises(BuildError, match="no-such-compiler is not installed"):
        toolkit.run(["no-such-compiler"])


def test_emitting_leaves_tvms_own_cuda_compiler_alone():
    """TVM has that function only beside a driver."""
    pytest.importorskip("tvm")
    program = """
import tvm, tvm_ffi
from tir_kernels.compiler.stages import emit_code
from tir_kernels.specs import Kernel, Merge, RowsConfig
tvm_ffi.register_global_func("ffi.Module.create.cuda", lambda *_: 1 / 0, override=True)
kernel = Kernel(Merge("float16"), RowsConfig(4, 128), "sm_80")
print(b"merge_kernel" in emit_code(kernel))
from tir_kernels.compiler.emit import emit
try:
    emit(kernel)
except RuntimeError:
    print("as before")
"""
    assert python("-c", program).splitlines()[-2:] == ["True", "as before"]
