"""Every config that an FP8, MXFP4 or NF4 weight can be given runs right, fits, and keeps its loop in registers."""

import re

import pytest
import torch

from tests.hopper import is_specialized
from tests.schedules.catalog import cards_for, chosen, is_twin, name
from tests.schedules.problems import assert_kernel_is_right
from tests.schedules.test_shared_memory import asked_for, promised
from tests.simulator import simulated, source_of
from tir_kernels import runtime
from tir_kernels.compiler.link import ARCHS, compile_kernel
from tir_kernels.specs import QuantizedMatmul
from tir_kernels.specs.formats import NAMED

pytestmark = pytest.mark.exhaustive


def usual_spec(form):
    scales = "uint8" if form.exponent_scales else "bfloat16"
    return QuantizedMatmul("bfloat16", None, None, form.bits, form.usual_group_size, False, scales, form.name)


SPECS = [usual_spec(form) for form in NAMED.values()]
KERNELS = [k for arch in ARCHS for k in chosen(SPECS, cards_for(arch)[:1], arch) if k.spec.operator != "gemm"]
DISTINCT = [kernel for kernel in KERNELS if not is_twin(kernel)]


@pytest.mark.parametrize("kernel", DISTINCT, ids=name)
def test_ragged_shape_on_the_simulator(kernel):
    with simulated(arch=kernel.arch, multiprocessors=2 if is_specialized(kernel) else None):
        assert_kernel_is_right(kernel, torch.device("cpu"))


@pytest.mark.parametrize("kernel", DISTINCT, ids=name)
def test_fits_and_spills_nothing(kernel):
    log = compile_kernel(source_of(kernel), kernel.arch).log
    assert "serialized" not in log and asked_for(kernel) <= promised(kernel)
    stack, stores = map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log).groups())
    assert (stack, stores) == (0, 0)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("kernel", KERNELS, ids=name)
def test_ragged_shape_on_the_gpu(device, kernel):
    target = runtime.target_of(device)
    if kernel.arch != target.arch or promised(kernel) > target.card.shared_bytes:
        pytest.skip("for another TIR_KERNELS_ARCH, or for a larger card")
    assert_kernel_is_right(kernel, device)
