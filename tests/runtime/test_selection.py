import pytest
import torch

import tir_kernels as tk
from tests.programs import python
from tests.simulator import forced, simulated
from tir_kernels import runtime
from tir_kernels.runtime import settings
from tir_kernels.runtime.targets import arch_for
from tir_kernels.specs import CARDS, CPU, Card, GemmConfig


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
