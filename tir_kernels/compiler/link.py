"""Emitted code to a shared library that needs only tvm-ffi and the NVIDIA driver. No TVM and no GPU.

An emitted file holds a kernel and then its launcher. NVRTC compiles the first and g++ the second, side by side.
"""

import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tvm_ffi import libinfo

from tir_kernels.compiler import nvrtc
from tir_kernels.compiler.parameters import parameters_in, with_parameters
from tir_kernels.compiler.pointers import narrow_shared_pointers
from tir_kernels.compiler.toolkit import BuildError, find_toolkit, run

HERE = Path(__file__).parent
# The instruction sets that have schedules, oldest first, and the least capability of each.
ARCHS = {"sm_80": 80, "sm_90a": 90}

LAUNCHER_START = "#include <tvm/ffi/c_api.h>"
REPLACED_HEADERS = re.compile(r"#include <(cuda_runtime|tvm/ffi/function|tvm/ffi/extra/cuda/device_guard)\.h>")
PROTOTYPE = re.compile(r"__global__ void (?:__\w+__\([^()]*\) )*(\w+)\(([^()]*)\)")
HOST_FLAGS = ("-std=c++17", "-w", "-pipe", "-fPIC", "-fvisibility=hidden")
PTX = 0  # in launcher.h's table of images, this capability marks the PTX


def runs_on(arch: str, capability: int) -> bool:
    """An architecture that ends in "a" has instructions, such as wgmma, that later cards lack."""
    return capability == ARCHS[arch] if arch.endswith("a") else capability >= ARCHS[arch]


def _virtual(arch: str) -> str:
    return arch.replace("sm_", "compute_")


def compile_kernel(source: str, arch: str) -> nvrtc.Compiled:
    """Compiles the device code of an emitted file, and leaves out its launcher."""
    return nvrtc.compile_device(narrow_shared_pointers(source.partition(LAUNCHER_START)[0]), arch)


def ptx(source: str, arch: str = "sm_80") -> str:
    return compile_kernel(source, _virtual(arch)).ptx.decode()


def _compile_launcher(source: str, folder: str) -> None:
    """Writes launcher.o. The launcher casts its arguments to the types of the kernel's, so it gets a stub of that."""
    device, start, launcher = source.partition(LAUNCHER_START)
    prototypes = dict(PROTOTYPE.findall(device))  # TVM declares a kernel, and then defines it
    if len(prototypes) != 1:
        raise BuildError(f"a module launches one kernel, but this one has {len(prototypes)}")
    name, parameters = prototypes.popitem()
    # All pointers are passed alike, so the host need not know the device's types.
    parameters = re.sub(r"[^,]*\*[^,]*", "void*", parameters.replace("__grid_constant__", ""))
    lines = [
        f"static void {name}({parameters}) {{}}",
        f'const char tk::KERNEL_NAME[] = "{name}";',
        start + REPLACED_HEADERS.sub("", launcher),
    ]
    Path(folder, "launcher.cc").write_text("\n".join(lines), encoding="utf-8")
    headers = HERE, find_toolkit().headers, libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    flags = [*HOST_FLAGS, "-O1", *(f"-I{each}" for each in headers), "-include", "launcher.h"]
    flags.append("-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS")  # C's math.h will do, and C++'s takes long to parse
    run(["g++", *flags, "-c", "launcher.cc"], folder)


def _embed(images: Mapping[int, bytes], folder: str) -> None:
    """Writes images.cc, which defines the IMAGES and COMPILER_VERSION of launcher.h."""
    major, minor = nvrtc.version()
    lines, rows = [], []
    for capability in sorted(images, reverse=True):
        name = f"image_{capability}"
        Path(folder, name).write_bytes(images[capability] + b"\0")  # PTX is read as a C string
        lines.append(f'asm(R"(.pushsection .rodata; .balign 64; {name}: .incbin "{name}"; .popsection)");')
        lines.append(f'extern "C" __attribute__((visibility("hidden"))) const char {name}[];')
        rows.append(f"{{{capability}, {name}}}")
    lines += [
        "namespace tk {",
        "struct Image { int capability; const char* code; };",
        f"extern const Image IMAGES[] = {{{', '.join(rows)}}};",
        f"extern const int COMPILER_VERSION = {1000 * major + 10 * minor};",
        "}",
    ]
    Path(folder, "images.cc").write_text("\n".join(lines))


def link_cuda(source: str, arch: str = "sm_80", capabilities: Collection[int] = ()) -> bytes:
    return link_cuda_verbosely(source, arch, capabilities)[0]


def link_cuda_verbosely(source: str, arch: str, capabilities: Collection[int]) -> tuple[bytes, str]:
    """A library with machine code, and with `arch`'s PTX, which the driver compiles for any other card that can run it.

    The machine code is for `capabilities`, where NVRTC knows them, and otherwise for `arch` itself.
    Beside the library comes what ptxas says of its registers.
    """
    known = set() if arch.endswith("a") else nvrtc.capabilities().intersection(capabilities)
    real = {number: f"sm_{number}" for number in known} or {ARCHS[arch]: arch}
    portable = arch if arch in real.values() else _virtual(arch)  # machine code comes with the PTX that it was made of
    with TemporaryDirectory(prefix="tir-kernels-") as folder, ThreadPoolExecutor() as threads:
        launcher = threads.submit(_compile_launcher, source, folder)
        compiling = {each: threads.submit(compile_kernel, source, each) for each in {*real.values(), portable}}
        compiled = {each: future.result() for each, future in compiling.items()}
        _embed({PTX: compiled[portable].ptx} | {number: compiled[each].cubin for number, each in real.items()}, folder)
        launcher.result()
        # The module finds tvm-ffi by name, among the libraries that are already loaded.
        libraries = [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi", "-ldl"]
        run(["g++", *HOST_FLAGS, "-shared", "-s", "launcher.o", "images.cc", *libraries, "-o", "result"], folder)
        library = with_parameters(Path(folder, "result").read_bytes(), parameters_in(source.encode()))
        return library, "".join(each.log for each in compiled.values())


def link_cpu(code: bytes) -> bytes:
    """A library from LLVM's object file."""
    with TemporaryDirectory(prefix="tir-kernels-") as folder:
        Path(folder, "kernel.o").write_bytes(code)
        # Bound at once, a missing function is an error on loading. Bound lazily, it would end the process in a call.
        flags = ["-O2", "-shared", "-fPIC", "-fopenmp", "-s", "-Wl,-z,now"]
        run(["gcc", *flags, HERE / "cpu_runtime.c", "kernel.o", "-lm", "-o", "result"], folder)
        return with_parameters(Path(folder, "result").read_bytes(), parameters_in(code))
