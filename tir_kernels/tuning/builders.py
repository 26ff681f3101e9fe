"""Builds candidates in parallel processes, and learns from ptxas how many bytes of registers each one spills."""

import multiprocessing
import re
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from queue import SimpleQueue

from tir_kernels.compiler.link import link_cpu, link_cuda_verbosely
from tir_kernels.compiler.stages import code_suffix, emit_code
from tir_kernels.compiler.store import Store
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.specs import Card, Kernel
from tir_kernels.tuning.child import Child, Failure

SECONDS = 300  # for one build
NICENESS = 10  # the search and the measurements must not wait for a core


def spilled(store: Store, kernel: Kernel) -> int | None:
    """None for a kernel that is not built."""
    text = store.read(kernel, ".spills")
    return int(text) if text and store.has(kernel) else None


def build(store: Store, kernel: Kernel, card: Card) -> int | str:
    """The bytes spilled, or what went wrong. Code that was emitted earlier is used, and then TVM is not needed."""
    try:
        code = store.read(kernel, code_suffix(kernel)) or emit_code(kernel)
        if kernel.arch == "cpu":
            module, log = link_cpu(code), ""
        else:
            module, log = link_cuda_verbosely(code.decode(), kernel.arch, [card.capability])
    except BuildError as error:
        return f"unbuilt: {' '.join(str(error).split())[:600]}"
    spills = max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0)
    store.write(kernel, ".so", module)
    store.write(kernel, ".spills", str(spills).encode())
    return spills


class Builders:
    def __init__(self, store: Store, card: Card, jobs: int) -> None:
        # Forks of one process that has imported everything: each would otherwise spend seconds on PyTorch and TVM.
        multiprocessing.set_forkserver_preload([__name__, *["tir_kernels.compiler.emit"] * bool(find_spec("tvm"))])
        self.store, self.card, self.closed = store, card, False
        self.threads = ThreadPoolExecutor(jobs)
        self.children: list[Child] = []
        self.idle: SimpleQueue[Child | None] = SimpleQueue()
        self.futures: dict[Kernel, Future[int | str]] = {}
        for _ in range(jobs):
            self.idle.put(None)

    def _build(self, kernel: Kernel) -> int | str:
        if (spills := spilled(self.store, kernel)) is not None:
            return spills
        child = self.idle.get()
        try:
            if child is None:
                self.children.append(child := Child("forkserver", NICENESS))
            return "unbuilt: stopped" if self.closed else child.call(SECONDS, build, self.store, kernel, self.card)
        except Failure as failure:
            return f"unbuilt: {failure}"
        finally:
            self.idle.put(child)

    def submit(self, kernel: Kernel) -> Future[int | str]:
        if kernel not in self.futures:
            self.futures[kernel] = self.threads.submit(self._build, kernel)
        return self.futures[kernel]

    def abandon(self) -> None:
        """Drops the builds that have not begun."""
        self.futures = {k: future for k, future in self.futures.items() if not future.cancel()}

    def close(self) -> None:
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self.children):
            child.close()
        self.threads.shutdown()
        for child in self.children:  # those that were still starting
            child.close()
