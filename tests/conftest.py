"""The `device` fixture runs a test three ways: through LLVM, on the simulator, and on the GPU where there is one."""

import os
from contextlib import nullcontext

import pytest
import torch

from tests import CACHE
from tests.simulator import simulated
from tir_kernels import runtime

DEVICES = ("cpu", "simulator", "cuda")


def pytest_configure():
    os.environ["TIR_KERNELS_CACHE"] = str(CACHE / "modules")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores, and OpenMP's idle threads spin


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("devices")
        names = marker.args if marker else DEVICES
        assert set(names) <= set(DEVICES), f"devices are {DEVICES}, not {names}"
        present = [name for name in names if name != "cuda" or torch.cuda.is_available()]
        marks = {"cuda": pytest.mark.cuda}
        metafunc.parametrize("device", [pytest.param(n, marks=marks.get(n, ())) for n in present], indirect=True)


@pytest.fixture
def device(request):
    with simulated() if request.param == "simulator" else nullcontext():
        yield torch.device("cuda", torch.cuda.current_device()) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache and none of the other variables, here and in child processes. Yields the cache's root."""
    for name in [name for name in os.environ if name.startswith("TIR_KERNELS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TIR_KERNELS_CACHE", str(tmp_path / "cache"))
    runtime.forget()
    yield tmp_path / "cache"
    runtime.forget()
