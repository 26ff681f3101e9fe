"""Builds many kernels into a directory, in parallel processes, keeping whatever there is current."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from tir_kernels.compiler import workers
from tir_kernels.compiler.link import ptx
from tir_kernels.compiler.stages import code_suffix, emit_code, emit_tir, link_code
from tir_kernels.compiler.store import Store, replace_file
from tir_kernels.specs import Kernel


@dataclass(frozen=True)
class Outputs:
    """Which files to make of each kernel, and where."""

    store: Store
    # Any of "tir", "cuda" (for the CPU, the object file), "ptx" and "module".
    artifacts: frozenset[str] = frozenset({"module"})
    capabilities: tuple[int, ...] = ()

    def lacking(self, kernel: Kernel) -> set[str]:
        present = {
            "tir": self.store.path(kernel, ".tir").exists(),
            "cuda": self.store.has(kernel, code_suffix(kernel)),
            "ptx": self.store.path(kernel, ".ptx").exists() or kernel.arch == "cpu",
            "module": self.store.has(kernel),
        }
        return {artifact for artifact in self.artifacts if not present[artifact]}

    def job(self, kernel: Kernel) -> workers.Job:
        emitted = self.store.read(kernel, code_suffix(kernel))
        return partial(_make, kernel, self.lacking(kernel), emitted, self.capabilities)

    def write(self, kernel: Kernel, made: dict[str, bytes]) -> None:
        sealed = {"cuda": code_suffix(kernel), "module": ".so"}  # the others are only for people to read
        for artifact, content in made.items():
            if artifact in sealed:
                self.store.write(kernel, sealed[artifact], content)
            else:
                replace_file(self.store.path(kernel, f".{artifact}"), content)


def _make(
    kernel: Kernel, artifacts: set[str], emitted: bytes | None, capabilities: tuple[int, ...]
) -> dict[str, bytes]:
    """Code that was emitted earlier is used, so linking it needs no TVM."""
    made = {}
    if "tir" in artifacts:
        made["tir"] = emit_tir(kernel).encode()
    if artifacts - {"tir"}:
        code = emitted or emit_code(kernel)
    if "cuda" in artifacts:
        made["cuda"] = code
    if "ptx" in artifacts:
        made["ptx"] = ptx(code.decode(), kernel.arch).encode()
    if "module" in artifacts:
        made["module"] = link_code(kernel, code, capabilities)
    return made


def build_all(outputs: Outputs, kernels: Collection[Kernel], jobs: int | None = None) -> dict[Kernel, str]:
    """Returns what went wrong, by kernel. One that fails does not stop the others."""
    failures = {}

    def finished(kernel: Kernel, result: dict[str, bytes] | workers.Failed) -> None:
        if isinstance(result, workers.Failed):
            failures[kernel] = result.message
        else:
            outputs.write(kernel, result)

    workers.run_all({kernel: outputs.job(kernel) for kernel in kernels}, finished, "Building", jobs)
    return failures
