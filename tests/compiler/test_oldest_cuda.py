"""Kernels under the oldest supported NVRTC, which lacks some functions of later ones. scripts/test.sh installs it."""

import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch

import tir_kernels as tk
from tests.simulator import source_of
from tir_kernels.bench.checks import CHECKS, check_operator
from tir_kernels.cli.tracing import trace, with_backward
from tir_kernels.compiler import nvrtc
from tir_kernels.compiler.link import ARCHS, compile_kernel
from tir_kernels.compiler.toolkit import Toolkit
from tir_kernels.runtime import Target
from tir_kernels.specs import CARDS
from tir_kernels.specs.expression import MATHEMATICS
from tir_kernels.specs.formats import NAMED

WHEELS = Path(sys.prefix, "oldest-cuda", "nvidia")
pytestmark = pytest.mark.skipif(not WHEELS.is_dir(), reason="needs the NVRTC that scripts/test.sh installs")


@pytest.fixture(autouse=True)
def _oldest_nvrtc(monkeypatch):
    toolkit = Toolkit(WHEELS / "cuda_nvrtc/lib/libnvrtc.so.12", WHEELS / "cuda_runtime/include")
    monkeypatch.setattr(nvrtc, "find_toolkit", lambda: toolkit)
    monkeypatch.setattr(nvrtc, "_library", cache(nvrtc._library.__wrapped__))
    assert nvrtc.version() == nvrtc.OLDEST


def softcap_and_dropout():
    x = torch.zeros(1, 2, 256, 64, dtype=torch.bfloat16, requires_grad=True)
    with_backward(lambda: tk.attention(x, x, x, softcap=30.0, dropout_p=0.1))


def every_function(dtype):
    """16-bit inputs take the GPU's approximate instructions, and float32 ones its library."""
    x = torch.zeros(1, 2, 1, 64, dtype=dtype)
    tk.flex_attention(x, x, x, lambda score, b, h, i, j: sum(getattr(torch, name)(score) for name in MATHEMATICS))


def weight_format(name):
    weight = tk.quantize(torch.ones(128, 128, dtype=torch.bfloat16), format=name)
    tk.quantized_linear(torch.zeros(1, 128, dtype=torch.bfloat16), weight)


CALLS = {
    **{name: partial(check_operator, name, torch.device("cpu"), torch.float16) for name in CHECKS},
    **{name: partial(weight_format, name) for name in NAMED},
    "softcap and dropout": softcap_and_dropout,
    "rough functions": partial(every_function, torch.bfloat16),
    "exact functions": partial(every_function, torch.float32),
}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("call", CALLS)
def test_compiles_to_machine_code(call, arch):
    kernels = trace(CALLS[call], Target(CARDS["H200"], arch))
    assert kernels
    for kernel in set(kernels):
        assert compile_kernel(source_of(kernel), kernel.arch).cubin.startswith(b"\x7fELF")
