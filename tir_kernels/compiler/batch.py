"""Builds many kernels into a directory, in parallel processes, keeping whatever there is current."""

import multiprocessing
import os
import threading
from collections.abc import Collection
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass

from rich.console import Console
from rich.progress import track

from tir_kernels.compiler.link import ptx
from tir_kernels.compiler.stages import code_suffix, emit_code, emit_tir, link_code
from tir_kernels.compiler.store import Store, replace_file
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.specs import Kernel


@dataclass(frozen=True)
class Plan:
    """Which files to make of each kernel, and where."""

    store: Store
    products: frozenset[str] = frozenset({"module"})  # of "tir", "cuda" (the object file, for the CPU), "ptx", "module"
    capabilities: tuple[int, ...] = ()

    def lacking(self, kernel: Kernel) -> set[str]:
        present = {
            "tir": self.store.path(kernel, ".tir").exists(),
            "cuda": self.store.has(kernel, code_suffix(kernel)),
            "ptx": self.store.path(kernel, ".ptx").exists() or kernel.arch == "cpu",
            "module": self.store.has(kernel),
        }
        return {product for product in self.products if not present[product]}

    def make(self, kernel: Kernel) -> None:
        """Code that was emitted earlier is used, so linking it needs no TVM."""
        store, lacking = self.store, self.lacking(kernel)
        if "tir" in lacking:
            replace_file(store.path(kernel, ".tir"), emit_tir(kernel).encode())
        if lacking - {"tir"}:
            code = store.read(kernel, code_suffix(kernel)) or emit_code(kernel)
        if "cuda" in lacking:
            store.write(kernel, code_suffix(kernel), code)
        if "ptx" in lacking:
            replace_file(store.path(kernel, ".ptx"), ptx(code.decode(), kernel.arch).encode())
        if "module" in lacking:
            store.write(kernel, ".so", link_code(kernel, code, self.capabilities))


def _end_with_parent() -> None:
    """A pool's workers would otherwise wait for good on a parent that was killed."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def build_all(plan: Plan, kernels: Collection[Kernel], jobs: int | None = None) -> dict[Kernel, str]:
    """Returns what went wrong, by kernel. One that fails does not stop the others."""
    failures = {}
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs or len(os.sched_getaffinity(0)), context, _end_with_parent)
    try:
        futures = {pool.submit(plan.make, kernel): kernel for kernel in kernels}
        console = Console(stderr=True)
        for future in track(as_completed(futures), "Building", len(futures), console=console, disable=not futures):
            try:
                future.result()
            except BuildError as error:
                failures[futures[future]] = str(error)
            except BrokenExecutor:
                failures[futures[future]] = "a worker crashed or was killed, perhaps for memory: try fewer --jobs"
    finally:
        pool.shutdown(cancel_futures=True)
    return failures
