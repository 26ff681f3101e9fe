"""The `device` fixture runs a test through LLVM, on the simulator, and on the GPU where there is one."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import CACHE
from tests.hopper import small_hopper
from tests.simulator import simulated
from tir_kernels import runtime
from tir_kernels.bench import accuracy

DEVICES = ("cpu", "simulator", "hopper", "cuda")  # "hopper" is the simulator with the sm_90a schedules

collect_ignore = [] if find_spec("tvm") else ["definitions", "lowering", "tuning"]


def pytest_addoption(parser):
    parser.addoption("--no-cublas", action="store_true", help="multiply the references on the CPU, for racecheck")


def pytest_configure():
    os.environ["TIR_KERNELS_CACHE"] = str(CACHE / "modules")
    os.environ["TIR_KERNELS_BACKGROUND"] = "0"  # no test runs most of a spec's kernels
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker starts a process for each core
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores, and OpenMP's idle threads spin


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("devices")
        names = marker.args if marker else DEVICES
        assert set(names) <= set(DEVICES), f"devices are {DEVICES}, not {names}"
        marks = {"cuda": pytest.mark.cuda}
        present = [name for name in names if name != "cuda" or torch.cuda.is_available()]
        metafunc.parametrize("device", [pytest.param(n, marks=marks.get(n, ())) for n in present], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """compute-sanitizer has nothing to say about a test's runs on the CPU."""
    for item in items:
        if not item.get_closest_marker("cuda"):
            item.own_markers = [marker for marker in item.own_markers if marker.name != "sanitize"]


@pytest.fixture
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.memory_reserved() > 2**30:  # the workers share one card
            torch.cuda.empty_cache()
    elif request.param == "cpu":
        yield torch.device("cpu")
    else:
        with small_hopper() if request.param == "hopper" else simulated():
            yield torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class ProductsOnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm):
            return func(*args, **kwargs or {})
        return func(*(x.cpu() for x in args), **kwargs or {}).to(args[0].device)


@pytest.fixture(autouse=True)
def _no_cublas(request, monkeypatch):
    """Some of cuBLAS's kernels crash compute-sanitizer's racecheck."""

    def judge(*arguments):
        with ProductsOnTheCpu():
            return accuracy.judge(*arguments)

    if request.config.getoption("--no-cublas"):
        monkeypatch.setattr("tests.ops.tolerance.judge", judge)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, no background builds and no other variable, here and in child processes. Yields its root."""
    for name in [name for name in os.environ if name.startswith("TIR_KERNELS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TIR_KERNELS_BACKGROUND", "0")
    monkeypatch.setenv("TIR_KERNELS_CACHE", str(tmp_path / "cache"))
    runtime.forget()
    yield tmp_path / "cache"
    runtime.forget()
