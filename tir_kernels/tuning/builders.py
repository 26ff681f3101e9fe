"""Builds candidates in parallel processes, and learns from ptxas how many bytes of registers each one spills."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

from tir_kernels.compiler.link import link_cpu, link_cuda_verbosely
from tir_kernels.compiler.stages import code_suffix, emit_code
from tir_kernels.compiler.store import Store
from tir_kernels.compiler.workers import Failed, Worker
from tir_kernels.specs import Card, Kernel

SECONDS = 300  # for one build
POLLING_SECONDS = 0.1
NICENESS = 10  # the search and the measurements must not wait for a core


def spilled(store: Store, kernel: Kernel) -> int | None:
    """None for a kernel that is not built."""
    text = store.read(kernel, ".spills")
    return int(text) if text and store.has(kernel) else None


def _compile(kernel: Kernel, emitted: bytes | None, card: Card) -> tuple[bytes, int]:
    """The module, and the bytes that it spills. Code that was emitted earlier is used, and then TVM is not needed."""
    code = emitted or emit_code(kernel)
    if kernel.arch == "cpu":
        return link_cpu(code), 0
    module, log = link_cuda_verbosely(code.decode(), kernel.arch, [card.capability])
    return module, max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0)


def build(store: Store, kernel: Kernel, card: Card, stopped: Callable[[], bool] = lambda: False) -> int | str:
    """The bytes spilled, or what went wrong. Each candidate has a fresh worker, as one may hang or crash its own."""
    deadline = time.monotonic() + SECONDS
    with closing(Worker(NICENESS)) as worker:
        worker.start(partial(_compile, kernel, store.read(kernel, code_suffix(kernel)), card))
        while not worker.connection.poll(POLLING_SECONDS):
            if stopped():
                return "unbuilt: stopped"
            if time.monotonic() > deadline:
                return f"unbuilt: hung: no answer in {SECONDS} s"
        result = worker.result()
    if isinstance(result, Failed):
        return f"unbuilt: {' '.join(result.message.split())[:600]}"
    module, spills = result
    store.write(kernel, ".so", module)
    store.write(kernel, ".spills", str(spills).encode())
    return spills


class Builders:
    def __init__(self, store: Store, card: Card, jobs: int) -> None:
        self.store, self.card, self.closed = store, card, False
        self.threads = ThreadPoolExecutor(jobs)
        self.futures: dict[Kernel, Future[int | str]] = {}

    def _build(self, kernel: Kernel) -> int | str:
        spills = spilled(self.store, kernel)
        return build(self.store, kernel, self.card, lambda: self.closed) if spills is None else spills

    def submit(self, kernel: Kernel) -> Future[int | str]:
        if kernel not in self.futures:
            self.futures[kernel] = self.threads.submit(self._build, kernel)
        return self.futures[kernel]

    def abandon(self) -> None:
        """Drops the builds that have not begun."""
        self.futures = {k: future for k, future in self.futures.items() if not future.cancel()}

    def close(self) -> None:
        self.closed = True
        self.threads.shutdown(cancel_futures=True)
