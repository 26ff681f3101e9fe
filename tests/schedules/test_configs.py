"""Every config that can be chosen runs right: a schedule can lose an edge's guard, and ptxas can miscompile one."""

import pytest
import torch

from tests.hopper import is_specialized
from tests.schedules.catalog import cards_for, every_config, kind, name, one_of_each, parameters, shape_of_code
from tests.schedules.problems import assert_kernel_is_right
from tests.simulator import simulated
from tir_kernels import runtime

KERNELS = every_config()
TYPICAL = one_of_each(KERNELS, shape_of_code)
ON_THE_GPU = [
    pytest.param(kernel, id=name(kernel), marks=[pytest.mark.sanitize] * (kernel in TYPICAL))
    for kernel in (KERNELS if torch.cuda.is_available() else KERNELS[:1])  # one skip says enough
]


@pytest.mark.parametrize("kernel", parameters(KERNELS, one_of_each(KERNELS, kind)))
def test_ragged_shape_on_the_simulator(kernel):
    roomiest = max(cards_for(kernel.arch), key=lambda card: card.shared_bytes)
    with simulated(roomiest, arch=kernel.arch, multiprocessors=2 if is_specialized(kernel) else None):
        assert_kernel_is_right(kernel, torch.device("cpu"))


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("kernel", ON_THE_GPU)
def test_ragged_shape_on_the_gpu(device, kernel):
    target = runtime.target_of(device)
    needs = kernel.config.shared_bytes(kernel.spec) if hasattr(kernel.config, "shared_bytes") else 0
    if kernel.arch != target.arch or needs > target.card.shared_bytes:
        pytest.skip("for another TIR_KERNELS_ARCH, or for a larger card")
    assert_kernel_is_right(kernel, device)
