import subprocess
import time
from contextlib import closing

from tir_kernels.compiler.parameters import with_parameters
from tir_kernels.compiler.store import Store
from tir_kernels.specs import CARDS, CPU, Gemm, GemmConfig, Kernel
from tir_kernels.tuning.builders import build
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.lab import Lab
from tir_kernels.tuning.tasks import Task

TASK = Task(CPU, "cpu", ((Gemm("float32"), (1, 8, 64, 64)),))
# Modules that stand in for a candidate's, and how its trial ends.
BODIES = {"wrong": "return 0;", "crashed": "__builtin_trap();", "hung": "for (;;);"}
SPILLING = """
extern "C" __global__ void __launch_bounds__(1024, 2) rotate(float* x, int n) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i + threadIdx.x];
  for (int step = 0; step < n; ++step)
    for (int i = 0; i < 64; ++i) held[i] = held[i] * held[(i + 1) % 64] + x[step];
  for (int i = 0; i < 64; ++i) x[i + threadIdx.x] = held[i];
}
#include <tvm/ffi/c_api.h>
"""


def plant(store, kernel, body, spills=0):
    source, path = f"int __tvm_ffi_main() {{ {body} }}", store.folder / "planted.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    store.write(kernel, ".so", with_parameters(path.read_bytes(), ["A", "B", "K", "C", "alpha"]))
    store.write(kernel, ".spills", str(spills).encode())


def test_bad_candidate_costs_only_itself(tmp_path):
    names = [*BODIES, "spills", "unbuilt", "good"]
    kernels = {
        name: TASK.kernel(GemmConfig(4 * n * (name != "unbuilt"), 16, 32, staged=True))
        for n, name in enumerate(names, 1)
    }
    with closing(Lab(Journal(tmp_path, [TASK]), CPU, jobs=1, timeout=3)) as lab:
        for name, body in BODIES.items():
            plant(lab.store, kernels[name], body)
        plant(lab.store, kernels["spills"], BODIES["crashed"], spills=8)
        for kernel in kernels.values():
            lab.submit(TASK, kernel)
        while lab.pending:
            lab.step(time.monotonic() + 1)
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write('{"version": 1, "ta')  # as a kill leaves it
    journal = Journal(tmp_path, [TASK])
    assert list(journal.times(TASK)) == [TASK.baseline, kernels.pop("good")]
    assert {name: journal.trials[TASK][k].partition(":")[0] for name, k in kernels.items()} == {n: n for n in kernels}
    assert journal.path.read_text().endswith("}\n")


def test_spills_are_read_from_ptxas(tmp_path):
    store, kernel = Store(tmp_path), Kernel(Gemm("float16"), GemmConfig(64, 64, 64), "sm_80")
    store.write(kernel, ".cu", SPILLING.encode())
    assert build(store, kernel, CARDS["A100"]) >= 4 * (64 - 32)  # a thread of that kernel has 32 registers
