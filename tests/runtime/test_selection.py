import pytest
import torch

import tir_kernels as tk
from tests.programs import python
from tests.simulator import forced, simulated
from tir_kernels import kinds, runtime
from tir_kernels.compiler.store import Store
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import settings
from tir_kernels.runtime.targets import arch_for
from tir_kernels.specs import CARDS, CPU, Attention, Card, Gemm, GemmConfig


def test_warm_call_neither_chooses_nor_loads(device, monkeypatch):
    x = torch.ones(3, 16, dtype=torch.float16, device=device)
    tk.linear(x, x)
    for name in ("choose", "load"):
        monkeypatch.setattr(type(runtime.target_of(x.device)), name, None)
    assert tk.linear(x, x).eq(16).all()


def test_replaced_target_is_restored():
    cpu = torch.device("cpu")
    with simulated(CARDS["A10"]):
        with simulated():
            assert runtime.card_of(cpu) == CARDS["A100"]
        assert runtime.card_of(cpu) == CARDS["A10"]
    assert runtime.card_of(cpu) == CPU


def test_forced_config_is_the_one_that_runs():
    x, config = torch.ones(3, 16, dtype=torch.float16), GemmConfig(32, 32, 32)
    with simulated(), forced(config) as kernels:
        assert tk.linear(x, x).eq(16).all()
    assert [kernel.config for kernel in kernels] == [config]


def test_other_device_is_refused():
    with pytest.raises(ValueError, match="on meta, but"):
        runtime.card_of(torch.device("meta"))


def test_card_before_ampere_is_refused(cold):
    with pytest.raises(ValueError, match=r"Tesla T4 has compute capability 7\.5, but the sm_80 kernels need 8\.0"):
        arch_for(Card("Tesla T4", 75, 40))


def test_arch_variable_is_checked(monkeypatch):
    monkeypatch.setenv("TIR_KERNELS_ARCH", "sm_80")
    assert arch_for(CARDS["H100"]) == "sm_80"
    monkeypatch.setenv("TIR_KERNELS_ARCH", "ampere")
    with pytest.raises(ValueError, match=r"'ampere'.*sm_80"):
        arch_for(CARDS["H100"])


def test_jit_variable_is_checked(monkeypatch):
    monkeypatch.setenv("TIR_KERNELS_JIT", "off")
    with pytest.raises(ValueError, match="'off', but must be 0 or 1"):
        settings.may_compile()


@pytest.mark.devices("cuda")
def test_first_call_of_a_process_can_be_captured(device):
    program = """
import torch, tir_kernels as tk
x, graph = torch.zeros(3, 16, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = tk.linear(x, x)
x.fill_(2)
graph.replay()
print(y.unique().tolist())
"""
    assert python("-c", program).splitlines()[-1] == "[64.0]"


def test_hopper_takes_its_own_kernels_only_where_it_has_them():
    def chosen(spec, *sizes):
        kernel = kinds.choose(spec, sizes, CARDS["H100"], "sm_90a")
        return kernel.arch, kernel.config.specialized

    assert chosen(Gemm("float16"), 1, 4096, 4096, 4096) == ("sm_90a", True)
    assert chosen(Gemm("float16", a_alignment=2), 1, 4097, 4097, 4097) == ("sm_90a", True)
    assert chosen(Gemm("float16"), 1, 16, 4096, 4096) == ("sm_90a", False)
    assert chosen(Gemm("float32"), 1, 4096, 4096, 4096) == ("sm_80", False)
    assert chosen(Attention("bfloat16", mask="bool"), 4, 16, 16, 4096, 4096) == ("sm_90a", True)
    assert chosen(Attention("bfloat16", dropout=True), 4, 16, 16, 4096, 4096) == ("sm_90a", True)
    assert chosen(Attention("float32"), 4, 16, 16, 4096, 4096) == ("sm_80", False)


def test_hopper_that_cannot_compile_runs_the_built_sm_80_kernel(cold, tmp_path, monkeypatch, caplog):
    spec, sizes, cpu = Gemm("float16"), (1, 4096, 4096, 4096), torch.device("cpu")
    older = kinds.choose(spec, sizes, CARDS["H200"], "sm_80")
    monkeypatch.setenv("TIR_KERNELS_PATH", str(tmp_path))
    monkeypatch.setenv("TIR_KERNELS_JIT", "0")
    monkeypatch.setattr("tvm_ffi.load_module", lambda path: {"main": path})
    with runtime.using(runtime.Target(CARDS["H200"], "sm_90a")):
        with pytest.raises(BuildError, match="--arch sm_90a"):
            runtime.select(spec, sizes, cpu)
        Store(tmp_path).write(older, ".so", b"")
        assert {runtime.select(spec, (n, *sizes[1:]), cpu).kernel for n in (1, 2)} == {older}
    assert len(caplog.records) == 1 and "Using sm_80 kernels" in caplog.text and "--arch sm_90a" in caplog.text
