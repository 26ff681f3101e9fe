import os
import shlex
import signal
import time

import pytest
import torch

import tir_kernels as tk
from tests.programs import LINEAR, finish, python, start, watched_gcc, without_tvm
from tir_kernels.cli.tracing import trace
from tir_kernels.compiler import listing
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import Target, modules
from tir_kernels.specs import CPU, Gemm

X = torch.ones(3, 16, dtype=torch.float16)


def test_processes_share_a_cold_cache_though_its_first_builder_is_killed(cold, tmp_path):
    hung, log, record = tmp_path / "hung", tmp_path / "log", tmp_path / "list.json"
    hang = f"echo half > result; touch {shlex.quote(str(hung))}; sleep 600"
    victim = start("-c", LINEAR, PATH=watched_gcc(tmp_path / "hanging", hang))
    try:
        while not hung.exists():
            assert victim.poll() is None, victim.communicate()[0]
            time.sleep(0.05)
        counting = watched_gcc(tmp_path / "counting", f"echo linked >> {shlex.quote(str(log))}")
        others = [start("-c", LINEAR, PATH=counting, TIR_KERNELS_RECORD=record) for _ in range(3)]
        while not record.exists() and others[0].poll() is None:  # one of them has come as far as the lock
            time.sleep(0.05)
    finally:
        if victim.poll() is None:
            os.killpg(victim.pid, signal.SIGKILL)
    finish(victim, -signal.SIGKILL)
    for process in others:
        finish(process)

    assert log.read_text().split() == ["linked"] * len(list(cold.rglob("*.so")))
    assert listing.read_specs(record) == [Gemm("float16")]
    python("-c", LINEAR, TIR_KERNELS_JIT=0, **without_tvm(tmp_path))


def test_truncated_module_is_rebuilt_not_loaded(cold):
    kernel = trace(lambda: tk.linear(X, X), Target(CPU, "cpu"))[0]
    path = modules.obtain(kernel, CPU)
    path.write_bytes(path.read_bytes()[:4096])  # loading this would end the process with SIGBUS
    assert modules.find(kernel) is None
    assert tk.linear(X, X).eq(16).all()
    assert modules.find(kernel) == path


def test_cache_that_cannot_be_written_is_named(cold):
    cold.write_text("a file in the way")
    with pytest.raises(BuildError, match="TIR_KERNELS_CACHE moves it"):
        tk.linear(X, X)
