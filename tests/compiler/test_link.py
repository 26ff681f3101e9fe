import struct
import subprocess
import tempfile

import pytest
import torch
import tvm_ffi

from tests.programs import python
from tir_kernels.compiler import toolkit
from tir_kernels.compiler.link import link_cuda
from tir_kernels.compiler.toolkit import BuildError

# The launcher's side, as TVM writes it.
SOURCE = """
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>
extern "C" __global__ void nothing() {}
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_main(void*, TVMFFIAny* args, int, void*) {
  TVM_FFI_SAFE_CALL_BEGIN();
  tvm::ffi::CUDADeviceGuard guard(args[0].v_int64);
  return 0;
  TVM_FFI_SAFE_CALL_END();
}
"""


def test_module_is_small_needs_no_tvm_and_reports_a_bad_device(tmp_path, monkeypatch):
    awkward = tmp_path / "a b, $(touch ran)"
    awkward.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    monkeypatch.setenv("TMPDIR", str(awkward))
    path = tmp_path / "module.so"
    path.write_bytes(link_cuda(SOURCE, capabilities=[90, 999]))

    assert not list(tmp_path.rglob("ran"))
    assert path.stat().st_size < 64 * 1024
    assert b"-arch sm_90" in path.read_bytes()
    needed = subprocess.check_output(["readelf", "-d", path], text=True)
    assert "[libtvm_ffi.so]" in needed and needed.count("[libtvm") == 1
    with pytest.raises(RuntimeError, match=r"device|driver"):
        tvm_ffi.load_module(path)["main"](torch.cuda.device_count())


def test_sm_80_module_keeps_ptx_for_later_cards():
    """A fat binary's entries start with their kind, of which 1 is PTX and 2 machine code. Byte 28 has the card."""
    module = link_cuda(SOURCE)
    start = module.index(struct.pack("<I", 0xBA55ED50))
    header, size = struct.unpack_from("<HQ", module, start + 6)
    at, entries = start + header, set()
    while at < start + header + size:
        kind, _, header_bytes, payload_bytes = struct.unpack_from("<HHIQ", module, at)
        entries.add((kind, struct.unpack_from("<I", module, at + 28)[0]))
        at += header_bytes + payload_bytes
    assert entries == {(1, 80), (2, 80)}


def test_compiler_error_is_passed_on():
    with pytest.raises(BuildError, match="no_such_type"):
        link_cuda("no_such_type x;")


def test_cuda_home_serves_when_pip_has_no_nvcc(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(mode=0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolkit.metadata, "distributions", lambda name: [])
    assert toolkit.find_toolkit.__wrapped__().nvcc == tmp_path / "bin" / "nvcc"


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
