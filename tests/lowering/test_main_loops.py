"""GEMM's two main loops come from one pipeline pass, and the one through registers can transform an operand."""

from dataclasses import replace

import pytest
import torch
import tvm_ffi

from tests.ops.inputs import F16, randn
from tests.ops.tolerance import assert_matches
from tests.simulator import Emulated, source_of
from tir_kernels.compiler.emit import emit
from tir_kernels.compiler.link import link_cuda
from tir_kernels.definitions.gemm import gemm
from tir_kernels.specs import Gemm, GemmConfig, Kernel

pytestmark = pytest.mark.devices("simulator", "cuda")

ASYNC = Kernel(Gemm("float16"), GemmConfig(32, 32, 32, 2, 1, stages=3), "sm_80")
REGISTERS = replace(ASYNC, config=replace(ASYNC.config, stages=2, through_registers=True))
DEPTHS = 8, 32, 40, 64, 96, 104, 200  # from less than one step to more steps than stages


@pytest.fixture
def load(device, tmp_path):
    """From source to a function of A and B. On a card after Ampere, the driver compiles the module's PTX."""

    def product(source):
        if device.type == "cuda":
            path = tmp_path / f"{abs(hash(source))}.so"
            path.write_bytes(link_cuda(source))
            function = tvm_ffi.load_module(path)["main"]
        else:
            function = Emulated(source)["main"]

        def call(a, b):
            out = torch.full((len(a), len(b)), torch.nan, dtype=F16, device=device)
            function(a[None, None], b[None, None], a.shape[1], out[None, None], 1.0)
            return out

        return call

    return product


def test_both_loops_give_the_same_bits(device, load):
    sources = source_of(ASYNC), source_of(REGISTERS)
    assert ["cp.async.cg" in source for source in sources] == [True, False]
    loops = [load(source) for source in sources]
    for k in DEPTHS:
        a, b = randn(device, 37, k), randn(device, 43, k)
        first, second = (assert_matches(loop, lambda a, b: a @ b.T, a, b) for loop in loops)
        assert torch.equal(first[0], second[0])


def test_transform_applies_to_a_and_not_to_the_padding(device, load):
    """It takes 0 to infinity. Beyond K that would meet a 0 of B, and give NaN."""
    product = load(emit(REGISTERS, gemm(REGISTERS.spec, REGISTERS.config, lambda x: 1 / x)))
    for k in DEPTHS:
        powers_of_two = randn(device, 37, k).round().exp2()
        assert_matches(product, lambda a, b: (1 / a) @ b.T, powers_of_two, randn(device, 43, k))
