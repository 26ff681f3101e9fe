"""Building a kernel on first use says so once, waits for nothing else, and never harms the program."""

import ctypes
import gc
import importlib
import os
import pty
import resource
import shlex
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

import tir_kernels as tk
from tests.programs import finish, python, start, watched_gcc
from tir_kernels import kinds, runtime
from tir_kernels.compiler import workers
from tir_kernels.compiler.cache import fill
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import modules, records, settings
from tir_kernels.specs import CPU, Kernel, Merge, RowsConfig

X = torch.ones(3, 16, dtype=torch.float16)
QUICK = Kernel(Merge("float16"), RowsConfig(4, 128), "cpu")  # builds in a fraction of a second
OTHER = replace(QUICK, config=RowsConfig(4, 64))
PROGRAM = """
import os, sys, threading, time, torch, tir_kernels as tk
x = torch.ones(3, 16, dtype=torch.float16)
"""


def until(condition):
    deadline = time.monotonic() + 600  # on a busy machine, the lowest priority gets a fiftieth of a core
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Gate:
    """A gcc that waits to be let through. With `condition`, a line of shell, only where that holds."""

    def __init__(self, folder, condition="true"):
        self.reached, self.opened = folder / "reached", folder / "opened"
        reached, opened = shlex.quote(str(self.reached)), shlex.quote(str(self.opened))
        wait = f"echo $$ > {reached}.part; mv {reached}.part {reached}; until [ -e {opened} ]; do sleep 0.02; done"
        self.path = watched_gcc(folder / "gate", f"if {condition}; then {wait}; fi")

    def compiler(self):
        until(self.reached.exists)
        return psutil.Process(int(self.reached.read_text()))


IN_BACKGROUND = '[ "$(nice)" = 19 ]'


def test_miss_returns_before_its_relatives_which_follow_at_the_lowest_priority(cold, tmp_path, monkeypatch):
    gate = Gate(tmp_path, IN_BACKGROUND)
    monkeypatch.setenv("PATH", gate.path)
    monkeypatch.delenv("TIR_KERNELS_BACKGROUND")
    assert modules.obtain(QUICK, CPU, [QUICK, OTHER]) == modules.find(QUICK)
    assert gate.compiler().nice() == 19 and modules.find(OTHER) is None
    gate.opened.touch()
    until(lambda: modules.find(OTHER))


def test_call_does_not_wait_for_a_background_build_of_its_kernel(cold, tmp_path, monkeypatch):
    gate = Gate(tmp_path, IN_BACKGROUND)
    monkeypatch.setenv("PATH", gate.path)
    monkeypatch.delenv("TIR_KERNELS_BACKGROUND")
    modules.obtain(QUICK, CPU, [OTHER])
    compiler = gate.compiler()
    assert modules.obtain(OTHER, CPU).exists() and is_alive(compiler)
    gate.opened.touch()


def test_build_ahead_returns_with_every_kernel_built(cold):
    runtime.build_ahead([QUICK.spec], torch.device("cpu"))
    assert all(map(modules.find, records.kernels_for(QUICK.spec, CPU, "cpu")))


def test_thread_that_outlives_main_builds_and_the_exit_waits_for_no_background_build(cold, tmp_path):
    gate, scratch = Gate(tmp_path, IN_BACKGROUND), tmp_path / "scratch"
    scratch.mkdir()
    program = f"""{PROGRAM}
def late():
    threading.main_thread().join()
    assert tk.linear(x, x).eq(16).all() and tk.linear(x, x, x[:, 0]).eq(17).all() and "tvm" not in sys.modules
    tk.runtime.modules.obtain(*eval(sys.argv[1], vars(tk.specs)))
    while not os.path.exists(sys.argv[2]):
        time.sleep(0.02)
    print("built")
threading.Thread(target=late).start()
"""
    variables = {"PATH": gate.path, "TIR_KERNELS_BACKGROUND": 1, "TMPDIR": scratch}
    process = start("-c", program, repr((QUICK, CPU, [OTHER])), gate.reached, **variables)
    notice, last = finish(process).splitlines()
    assert "compiling" in notice and str(cold) in notice and last == "built"
    until(lambda: not psutil.pid_exists(int(gate.reached.read_text())) or not is_alive(gate.compiler()))
    until(lambda: not list(scratch.glob("tir-kernels-*")))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_child_forked_during_a_build_can_build_the_same_kernel(cold, tmp_path, monkeypatch):
    gate = Gate(tmp_path)
    monkeypatch.setenv("PATH", gate.path)
    thread = threading.Thread(target=modules.obtain, args=(QUICK, CPU))
    thread.start()
    gate.compiler()
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(120)
            gate.opened.touch()
            os._exit(0 if modules.obtain(OTHER, CPU).exists() and modules.obtain(QUICK, CPU).exists() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    thread.join()
    assert modules.find(QUICK)


def test_ctrl_c_is_a_keyboard_interrupt_that_ends_the_compiler_and_spoils_nothing(cold, tmp_path):
    gate = Gate(tmp_path)
    program = f"""{PROGRAM}
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    tk.linear(x, x)
except KeyboardInterrupt:
    print("interrupted", tk.linear(x, x).eq(16).all().item())
"""
    process = start("-c", program, PATH=gate.path)
    compiler = gate.compiler()
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    until(lambda: not is_alive(compiler))
    gate.opened.touch()
    assert finish(process).splitlines()[-1] == "interrupted True"


def on_a_full_disk(job):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY))  # a longer file fails as it would there
    return job()


def test_full_disk_is_an_error_that_names_it_and_the_next_build_works(cold):
    cold.mkdir()
    worker = workers.Worker()
    worker.start(partial(on_a_full_disk, partial(fill, cold / "module.so", QUICK, 0)))
    failed = worker.result()
    worker.close()
    assert "File too large" in failed.message and "TMPDIR" in failed.message
    assert modules.obtain(QUICK, CPU).exists()


@pytest.mark.parametrize("compiles", [True, False])
def test_build_keeps_no_tensor_alive(compiles, cold, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", watched_gcc(tmp_path / "gcc", "" if compiles else "exit 1"))
    x = X.clone()
    reference = weakref.ref(x)
    gc.disable()
    try:
        with suppress(BuildError):
            assert tk.linear(x, x).eq(16).all() and compiles
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_terminal_shows_progress(cold, monkeypatch):
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        shown = []
        reader = threading.Thread(target=lambda: shown.extend(iter(partial(read, screen), b"")))
        reader.start()
        modules.obtain(QUICK, CPU)
        terminal.close()
        reader.join()
    assert b"Compiling Merge" in b"".join(shown)


def read(screen):
    with suppress(OSError):  # which is how a terminal ends
        return screen.read(4096)
    return b""


def test_second_user_builds_past_an_unreadable_directory_and_anothers_lock(cold, tmp_path):
    cold.mkdir()
    cold.chmod(0o1777)
    before = os.umask(0o077)
    try:
        first = modules.obtain(QUICK, CPU)
    finally:
        os.umask(before)
    assert (first.parent.stat().st_mode & 0o7777, first.stat().st_mode & 0o777) == (0o1777, 0o644)

    settings.cache().path(OTHER, ".lock").touch(0o000)
    (closed := tmp_path / "closed").mkdir(0o000)
    program = """
import sys
from tir_kernels import runtime, specs
print(runtime.modules.obtain(*eval(sys.argv[1], vars(specs))).exists())
"""
    folders = f"{closed}:{closed / 'inside'}"
    output = python("-c", program, repr((OTHER, CPU)), before=obey_permissions, TIR_KERNELS_PATH=folders)
    assert output.count("in TIR_KERNELS_PATH, cannot be read by this user") == 2 and output.endswith("True\n")


def obey_permissions():
    """Makes root do so too, in the program that this process is about to run."""
    drop_capability, override_permissions, read_everything = 24, 1, 2
    for capability in (override_permissions, read_everything):
        ctypes.CDLL(None).prctl(drop_capability, capability, 0, 0, 0)


def test_worker_is_kept_and_imports_neither_pytorch_nor_the_program():
    def report():
        return os.getpid(), {"torch", "pytest", __name__} & set(sys.modules)

    results = []
    for _ in range(2):
        workers.run_all({"job": report}, lambda _, result: results.append(result), "Asking")
    assert results[0] == results[1] and results[0][0] != os.getpid()
    worker = workers.Worker()  # a fresh one, as other tests' jobs may have imported what they like
    worker.start(report)
    assert worker.result()[1] == set()
    worker.close()


OWN_KIND = """
from dataclasses import dataclass, replace
from pathlib import Path
import torch
from tir_kernels import kinds, specs

with Path(__file__).with_name("imports").open("a") as log:
    log.write("imported")

@dataclass(frozen=True)
class Mine(specs.Merge):
    operator = "mine"

def definition(spec, config):
    return kinds.kind.resolve(MERGE.definition)(spec, config)

MERGE = kinds.KINDS["merge"]
KIND = replace(MERGE, spec_type=Mine, definition=definition, source_digest=lambda: "edition1")
"""


def test_users_kind_is_built_without_running_its_file_again_and_goes_stale_with_it(cold, tmp_path, monkeypatch):
    (tmp_path / "own_kind.py").write_text(OWN_KIND)
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module("own_kind")
    monkeypatch.setitem(kinds.KINDS, "mine", None)  # so that it is taken out again
    kinds.kind.register(own.KIND)
    kernel = replace(QUICK, spec=own.Mine("float16"))
    path = modules.obtain(kernel, CPU)
    assert path == modules.find(kernel) and (tmp_path / "imports").read_text() == "imported"

    kinds.kind.register(replace(own.KIND, source_digest=lambda: "edition2"))
    assert modules.find(kernel) is None and settings.cache().stale(kernel).count(path) == 1
