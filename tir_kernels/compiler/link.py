"""Emitted code to a shared library that needs only tvm-ffi and the CUDA runtime. No TVM and no GPU.

The compilers work in a scratch folder on fixed file names: nvcc hands its arguments to a shell, so no path of the
user's may be among them.
"""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from tvm_ffi import libinfo

from tir_kernels.compiler.toolkit import find_toolkit, run

HERE = Path(__file__).parent
# The instruction sets that have schedules, oldest first, and the least capability of each.
ARCHS = {"sm_80": 80, "sm_90a": 90}


def runs_on(arch: str, capability: int) -> bool:
    """Later cards lack the instructions of a set that ends in "a"."""
    return capability == ARCHS[arch] if arch.endswith("a") else capability >= ARCHS[arch]


def nvcc(source: str, *flags: str) -> tuple[bytes, str]:
    """The file that nvcc makes of `source`, and what it printed."""
    toolkit = find_toolkit()
    includes = [f"-I{folder}" for folder in (HERE, libinfo.find_include_path(), libinfo.find_dlpack_include_path())]
    # PyTorch has usually loaded the same CUDA runtime. Where it has another release, the module finds pip's.
    variables = {"LD_RUN_PATH": str(toolkit.cudart.parent)} if toolkit.cudart else {}
    with TemporaryDirectory(prefix="tir-kernels-") as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        command = [str(toolkit.nvcc), "-std=c++17", "-w", *includes, "-include=launcher.h", "kernel.cu", *flags]
        log = run([*command, "-o", "result"], folder, {**variables, "TMPDIR": "."})
        return Path(folder, "result").read_bytes(), log


def ptx(source: str, arch: str = "sm_80") -> str:
    return nvcc(source, "-ptx", f"-arch={arch.replace('sm_', 'compute_')}")[0].decode()


def link_cuda(source: str, arch: str = "sm_80", capabilities: Collection[int] = ()) -> bytes:
    return link_cuda_verbosely(source, arch, capabilities)[0]


def link_cuda_verbosely(source: str, arch: str, capabilities: Collection[int]) -> tuple[bytes, str]:
    """A library with `arch`'s PTX, which the driver compiles for any later card, and machine code made from that PTX.

    The machine code is for `capabilities`, where nvcc knows them, and otherwise for `arch` itself.
    Beside it comes what ptxas says of its registers.
    """
    toolkit = find_toolkit()
    virtual = arch.replace("sm_", "compute_")
    known = [] if arch.endswith("a") else sorted(toolkit.capabilities.intersection(capabilities))
    real = [f"sm_{number}" for number in known] or [arch]
    flags = [f"-gencode=arch={virtual},code=[{','.join(real)},{virtual}]", "--no-device-link", "-cudadevrt=none"]
    flags += ["-shared", "-O1", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--strip-all"]
    # Both libraries are found by name among those already loaded. A static CUDA runtime would add 700 KiB a module.
    flags += [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    if toolkit.cudart:
        flags += ["-cudart=none", f"-L{toolkit.cudart.parent}", f"-l:{toolkit.cudart.name}"]
    else:
        flags += ["-cudart=shared"]
    return nvcc(source, *flags, "-Xptxas=-v")


def link_cpu(code: bytes) -> bytes:
    """A library from LLVM's object file."""
    with TemporaryDirectory(prefix="tir-kernels-") as folder:
        Path(folder, "kernel.o").write_bytes(code)
        flags = ["-O2", "-shared", "-fPIC", "-fopenmp", "-s"]
        run(["gcc", *flags, HERE / "cpu_runtime.c", "kernel.o", "-lm", "-o", "result"], folder)
        return Path(folder, "result").read_bytes()
