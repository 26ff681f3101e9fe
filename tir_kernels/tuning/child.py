"""A process that is kept between calls, and replaced when one fails, crashes or hangs."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future, ProcessPoolExecutor
from contextlib import suppress
from threading import Thread
from typing import Any, TypeVar

Result = TypeVar("Result")


class Failure(Exception):
    """A call raised, crashed its process or ran out of time."""


def _end_with_parent() -> None:
    """Runs in the child. It starts a process group, which is killed whole when the parent ends."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    Thread(target=watch, daemon=True).start()


class Child:
    def __init__(self) -> None:
        self.closed = False
        self._start()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)
        self.pid: Future[int] = self.pool.submit(os.getpid)

    def _kill(self) -> None:
        with suppress(BrokenExecutor, CancelledError, ProcessLookupError):
            os.killpg(self.pid.result(), signal.SIGKILL)
        self.pool.shutdown(wait=False, cancel_futures=True)

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """The process is replaced after any exception, since after a kernel's fault its CUDA context is unusable."""
        try:
            self.pid.result()  # starting does not count towards the time
            return self.pool.submit(function, *arguments).result(seconds)
        except TimeoutError:
            reason = f"hung: no answer in {seconds:.0f} s"
        except BrokenExecutor:
            reason = "crashed: its process died"
        except Exception as error:
            reason = f"failed: {type(error).__name__}: {' '.join(str(error).split())[:400]}"
        self._kill()
        if not self.closed:
            self._start()
        raise Failure(reason)

    def close(self) -> None:
        self.closed = True
        self._kill()
