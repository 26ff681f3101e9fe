"""Runs build jobs in other processes, so that neither TVM nor a compiler can harm the program that wants a kernel.

Workers are forks of one server (`server.py`), which the first job starts. This side starts no thread and registers
nothing for the exit, so it works in any thread at any time, and never delays the program's end.
"""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, TypeVar

from tir_kernels.compiler.server import CONTROL
from tir_kernels.compiler.toolkit import BuildError

Job = Callable[[], Any]
Key = TypeVar("Key")

KEPT_WORKERS = 2  # idle ones, which have warm caches but hold memory
REDRAWING_SECONDS = 0.1
# The server forks, which is safe only if no library has started threads or CUDA.
SERVER_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

# A fork waits for whoever holds this. It guards what a child must not inherit half done: a connection that it would
# not know to close, or an import, whose lock it would wait on for good. Nobody holds it for the length of a build.
no_fork = threading.RLock()


@dataclass(frozen=True)
class Failed:
    """In place of a job's result.

    It is not an exception. One that is kept in a variable forms a cycle with its traceback's frames, and those would
    keep the callers' tensors alive until the next garbage collection.
    """

    message: str
    error_type: type[BuildError] = BuildError
    traceback: str = ""

    def error(self) -> BuildError:
        error = self.error_type(self.message)
        if self.traceback:
            error.add_note(f"In the worker that built it:\n{self.traceback}")
        return error


def tell(text: str) -> None:
    """Writes to stderr, which a program may have closed."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _import_path() -> list[str]:
    return [str(Path(folder).absolute()) for folder in sys.path]


def _request(job: Job) -> tuple[dict[str, str], list[str], bytes]:
    with no_fork:
        try:
            from tir_kernels.compiler.pickling import dumps  # here, so that a built directory needs no cloudpickle

            return {**os.environ, **SERVER_VARIABLES}, _import_path(), dumps(job)
        except Exception as error:
            raise BuildError(f"cannot send the kernel to the process that builds it: {error}") from error


class _Process:
    """The program's end of a connection, and a file in memory that takes what the other process prints."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.output, self.printed = connection, os.memfd_create("tir-kernels"), 0
        _open.add(self)

    def has_ended(self) -> bool:
        """Between jobs it sends nothing, so all that there can be to read is the connection's end."""
        return self.connection.closed or self.connection.poll()

    def new_output(self) -> str:
        data = os.pread(self.output, os.fstat(self.output).st_size, self.printed)
        self.printed += len(data)
        return data.decode(errors="replace")

    def close(self) -> None:
        """The other process then ends, whatever it is doing."""
        with no_fork:
            if self in _open:
                _open.remove(self)
                self.connection.close()
                os.close(self.output)


class _Server(_Process):
    def __init__(self) -> None:
        ours, theirs = Pipe()
        super().__init__(ours)
        with theirs:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-u", str(Path(__file__).with_name("server.py"))],
                {**os.environ, **SERVER_VARIABLES, "PYTHONPATH": os.pathsep.join(_import_path())},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, self.output, 2),
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), CONTROL),
                    (os.POSIX_SPAWN_DUP2, 2, 1),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                ],
                setpgroup=0,  # a group of its own gets no Ctrl-C from the terminal: the program decides what that ends
                setsigdef=[signal.SIGCHLD],  # a program that ignores it would hide the compilers' exit codes
            )


_open: set[_Process] = set()
_idle: list["Worker"] = []
_server: _Server | None = None
_showing_progress = threading.Lock()  # one thread at a time shows its progress


@contextmanager
def _server_connection() -> Iterator[Connection]:
    global _server
    with no_fork:
        if _server is not None and _server.has_ended():
            _server.close()
            with suppress(ChildProcessError):
                os.waitpid(_server.pid, os.WNOHANG)
            _server = None
        _server = _server or _Server()
        try:
            yield _server.connection
        except BaseException:  # the server may have been sent half a message, so it cannot be used again
            _server.close()
            raise


def _forget_processes() -> None:
    """In a forked child. They are the parent's, and would outlive it if the child kept their connections open."""
    global _server, _showing_progress
    no_fork.release()
    for process in list(_open):
        process.close()
    _idle.clear()
    _server, _showing_progress = None, threading.Lock()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_forget_processes)


class Worker(_Process):
    """Does one job at a time."""

    def __init__(self, niceness: int = 0) -> None:
        with _server_connection() as server:
            ours, theirs = Pipe()
            super().__init__(ours)
            with theirs, suppress(ConnectionError):  # `result` reports that the server has died
                server.send(("worker", niceness))
                send_handle(server, theirs.fileno(), None)
                send_handle(server, self.output, None)

    def start(self, job: Job) -> None:
        request = _request(job)
        with suppress(ConnectionError):  # `result` reports that it has died
            self.connection.send(request)

    def result(self) -> Any:
        """Waits for what the job returns, or for its `Failed`."""
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            printed = self.new_output() or (_server.new_output() if _server in _open else "")
            self.close()
            cause = printed[-4000:].strip() or "It printed nothing: was it killed for lack of memory?"
            return Failed(f"the process that compiles has died. It writes its scratch files under TMPDIR.\n{cause}")
        tell(self.new_output())
        return result


def _take_worker() -> Worker:
    with no_fork:
        while _idle:
            if not (worker := _idle.pop()).has_ended():
                return worker
            worker.close()
        return Worker()


def _keep_worker(worker: Worker) -> None:
    with no_fork:
        if len(_idle) < KEPT_WORKERS:
            _idle.append(worker)
        else:
            worker.close()


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how many jobs are done, if stderr is a terminal."""
    terminal = False
    with suppress(AttributeError, ValueError):  # stderr is closed, or something else stands in for it
        terminal = sys.stderr.isatty()
    if not (terminal and total and _showing_progress.acquire(blocking=False)):
        yield lambda done: None
        return
    try:
        with no_fork:
            from rich import console, progress

        columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)
        with progress.Progress(
            *columns,
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            auto_refresh=False,  # which would take a thread
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display:
            task = display.add_task(label, total=total)
            yield lambda done: display.update(task, completed=done, refresh=True)
    finally:
        _showing_progress.release()


def run_all(
    jobs: Mapping[Key, Job],
    finished: Callable[[Key, Any], None],
    label: str,
    processes: int | None = None,
    later: Iterable[Job] = (),
) -> None:
    """Runs jobs side by side, by default one a core, and gives `finished` each one's result or `Failed`.

    An exception here, such as KeyboardInterrupt, ends those that are under way. The `later` jobs are not waited for:
    they run at the lowest priority for as long as the program lives, and nobody learns how they end.
    """
    waiting, most = deque(jobs), processes or len(os.sched_getaffinity(0))
    running: dict[Any, tuple[Worker, Key]] = {}  # by connection

    def start_some() -> None:
        while waiting and len(running) < most:
            worker, key = _take_worker(), waiting.popleft()
            running[worker.connection] = worker, key
            worker.start(jobs[key])

    try:
        start_some()
        if requests := [_request(job) for job in later]:
            with suppress(ConnectionError), _server_connection() as server:
                server.send(("later", requests))
        with _progress(label, len(jobs)) as show:
            while running:
                show(len(jobs) - len(waiting) - len(running))
                for connection in wait(list(running), REDRAWING_SECONDS):
                    worker, key = running[connection]
                    result = worker.result()
                    del running[connection]
                    _keep_worker(worker)
                    finished(key, result)
                start_some()
    finally:
        for worker, _ in running.values():
            worker.close()
