"""Processes share a cold cache while some are killed mid-build; then many calls, with memory watched."""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch
from filelock import FileLock

import tir_kernels as tk

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def check(rows: int) -> None:
    """Small whole numbers, so that the product is exact."""
    x = torch.arange(rows * 64).view(rows, 64).remainder(5).double()
    held = x.to(DEVICE, torch.float16)
    if not torch.equal(tk.linear(held, held).cpu().double(), x @ x.T):
        raise SystemExit(f"wrong product for {rows} rows")


def work(rows: int) -> None:
    os.setsid()  # so that its compilers die with it
    check(rows)


def is_compiling(pid: int | None) -> bool:
    """Whether it is at `work` and has started a worker, and is not still importing libraries that run programs."""
    try:
        process = psutil.Process(pid)
        return os.getpgid(process.pid) == pid and bool(process.children())
    except (ProcessLookupError, psutil.NoSuchProcess):
        return False


def contend(cache: Path, count: int, victims: int) -> None:
    start, killed = time.perf_counter(), []
    processes = [multiprocessing.get_context("spawn").Process(target=work, args=(3 + 40 * n,)) for n in range(count)]
    for process in processes:
        process.start()
    while len(killed) < victims and (alive := [x for x in processes if x.is_alive()]):
        if victim := next((x for x in alive if is_compiling(x.pid)), None):
            os.killpg(victim.pid, signal.SIGKILL)
            victim.join()
            killed.append(victim)
        time.sleep(0.005)
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes if process not in killed):
        raise SystemExit("a process that was not killed failed")
    for lock in cache.rglob("*.lock"):
        with FileLock(lock, timeout=0):
            pass
    print(
        f"{count} processes, {len(killed)} killed mid-build: the others were right and no lock is held; "
        f"{len(list(cache.rglob('*.so')))} kernels, {time.perf_counter() - start:.1f} s",
        flush=True,
    )


def endure(calls: int) -> None:
    """Every tenth call has a length that was not seen lately, so that all that is remembered turns over."""
    x, weight = torch.randn(2, 8, 64, dtype=torch.float16, device=DEVICE)
    keys = torch.randn(1, 1, 3000, 64, dtype=torch.float16, device=DEVICE)
    query = keys[:, :, :1].clone()

    def run(count: int) -> tuple[float, float]:
        for n in range(count):
            if n % 2:
                tk.linear(x, weight)
            else:
                seen = keys[:, :, : 1 + n // 10 % 3000]
                tk.scaled_dot_product_attention(query, seen, seen)
        on_device = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
        return psutil.Process().memory_info().rss / 2**20, on_device / 2**20

    before, after = run(calls // 2), run(calls)
    check(50)
    print(f"{calls} calls: host memory {after[0] - before[0]:+.1f} MiB, device memory {after[1] - before[1]:+.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--processes", type=int, default=8, help="that share the cache")
    parser.add_argument("--kill", type=int, default=3, help="so many of them, each while its compiler runs")
    parser.add_argument("--calls", type=int, default=100_000, help="after half as many to warm up")
    options = parser.parse_args()
    if options.processes:
        usual = dict(os.environ)
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TIR_KERNELS_CACHE=f"{folder}/cache", TIR_KERNELS_PATH="", TMPDIR=folder)
            contend(Path(folder, "cache"), options.processes, options.kill)
        os.environ.clear()
        os.environ.update(usual)
    if options.calls:
        endure(options.calls)


if __name__ == "__main__":
    main()
