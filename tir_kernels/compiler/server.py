"""The build server: a script that imports TVM once, and then forks the workers of one program (see `workers`).

It has no threads, so forking it is safe. It ends when the program does, and takes its workers with it.
"""

import gc
import importlib
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType
from typing import Any

CONTROL = 3  # the descriptor of the connection to the program
LOWEST_PRIORITY = 19
CORES_PER_BACKGROUND_JOB = 4
REAPING_SECONDS = 0.05  # between looks at whether a background job has ended, while others wait for its place


def _stand_in_for_package() -> None:
    """Makes the package's modules importable without its __init__.py, which imports PyTorch."""
    folder = Path(__file__).parents[1]

    def public_name(name: str) -> Any:
        """For a user's code that does want an operator. `from package import module` asks here first, too."""
        if name.startswith("_") or (folder / name).is_dir() or (folder / f"{name}.py").is_file():
            raise AttributeError(name)
        del package.__getattr__
        exec(compile((folder / "__init__.py").read_bytes(), folder / "__init__.py", "exec"), vars(package))
        return getattr(package, name)

    package = sys.modules["tir_kernels"] = ModuleType("tir_kernels")
    vars(package).update(__path__=[str(folder)], __getattr__=public_name)


def _preload() -> None:
    """Imports what every job needs. Two large packages that come along with it, and that none needs, are kept out."""
    gc.disable()  # importing makes little garbage, and much for a collection to look through
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.modules["tvm.relax"] = ModuleType("tvm.relax")
    for name in ("pickling", "stages", "emit"):
        with suppress(Exception):  # linking needs no TVM. A job that does need it meets the error again, and reports it
            importlib.import_module(f"tir_kernels.compiler.{name}")
    del sys.modules["torch"], sys.modules["tvm.relax"]
    gc.freeze()  # a collection in a worker would otherwise copy every page that it shares with the server
    gc.enable()


def _carry_out(request: tuple[dict[str, str], list[str], bytes]) -> object:
    """The job's result, or its `Failed`. It runs with the variables and the import path that the program has now."""
    from tir_kernels.compiler.pickling import loads
    from tir_kernels.compiler.toolkit import BuildError
    from tir_kernels.compiler.workers import Failed

    variables, sys.path[:], job = request
    os.environ.clear()
    os.environ.update(variables)
    try:
        Path(tempfile.gettempdir()).mkdir(mode=0o700, exist_ok=True)
        return loads(job)()
    except BuildError as error:
        cause = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
        return Failed(str(error), type(error), cause)
    except Exception as error:
        return Failed(f"{type(error).__name__}: {error}", BuildError, traceback.format_exc())


def _work(connection: Connection, output: int) -> None:
    """Job after job, until the program hangs up. That also ends a job which is under way, and its compilers."""

    def end_on_hang_up() -> None:
        watched = select.poll()
        watched.register(connection, select.POLLRDHUP)
        watched.poll()
        os.killpg(0, signal.SIGKILL)

    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    threading.Thread(target=end_on_hang_up, daemon=True).start()
    while True:
        connection.send(_carry_out(connection.recv()))


class Server:
    def __init__(self) -> None:
        self.control = Connection(CONTROL)
        self.children: set[int] = set()
        self.in_background: set[int] = set()
        self.waiting: deque[Any] = deque()  # background jobs
        self.most_in_background = max(1, len(os.sched_getaffinity(0)) // CORES_PER_BACKGROUND_JOB)

    def fork(self, task: Callable[[], object], niceness: int) -> int:
        """The child leads a process group, so that it can be ended together with the compilers that it runs."""
        if pid := os.fork():
            with suppress(ProcessLookupError):
                os.setpgid(pid, pid)
            self.children.add(pid)
            return pid
        try:
            os.setpgid(0, 0)
            self.control.close()
            os.nice(niceness)
            task()
        finally:
            os._exit(0)

    def reap(self) -> None:
        ended = {pid for pid in self.children if os.waitpid(pid, os.WNOHANG)[0]}
        self.children -= ended
        self.in_background -= ended

    def answer(self) -> None:
        match self.control.recv():
            case "worker", niceness:
                with Connection(recv_handle(self.control)) as connection:
                    output = recv_handle(self.control)
                    self.fork(partial(_work, connection, output), niceness)
                    os.close(output)
            case "later", requests:  # the latest go first: they belong to the call that is under way
                self.waiting.extendleft(reversed(requests))

    def serve(self) -> None:
        try:
            while True:
                while self.control.poll(REAPING_SECONDS if self.waiting or self.in_background else None):
                    self.answer()
                self.reap()
                while self.waiting and len(self.in_background) < self.most_in_background:
                    self.in_background.add(self.fork(partial(_carry_out, self.waiting.popleft()), LOWEST_PRIORITY))
        except (EOFError, ConnectionError):
            pass  # the program has ended
        finally:
            for pid in self.children:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main() -> None:
    os.closerange(CONTROL + 1, os.sysconf("SC_OPEN_MAX"))  # or it would hold the program's pipes open
    _stand_in_for_package()
    _preload()
    # One folder for all scratch files, since a worker that is killed cannot remove its own.
    tempfile.tempdir = tempfile.mkdtemp(prefix="tir-kernels-")
    try:
        Server().serve()
    finally:
        shutil.rmtree(tempfile.tempdir, ignore_errors=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # unloading TVM takes time, and has no use
