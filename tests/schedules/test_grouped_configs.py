"""Every config that a grouped product can be given runs right, on ragged groups and for more steps than stages."""

import re
from dataclasses import replace

import pytest
import torch

from tests.hopper import is_specialized
from tests.ops.tolerance import assert_matches
from tests.schedules.catalog import cards_for, chosen, is_twin, name
from tests.schedules.problems import Pinned, depth
from tests.simulator import simulated, source_of
from tir_kernels import runtime
from tir_kernels.compiler.link import ARCHS, compile_kernel
from tir_kernels.kinds.kind import Workload
from tir_kernels.specs.experts import GroupedGemm, GroupedOuter, GroupedQuantized
from tir_kernels.tuning.problems import problem

pytestmark = pytest.mark.exhaustive

FIRST = {"pairing": "halves", "activation": "silu", "gathered": True}
DENSE, CODES = GroupedGemm("bfloat16"), GroupedQuantized("bfloat16", scale_dtype="bfloat16")
SPECS = [
    *(replace(spec, **features) for spec in (DENSE, CODES) for features in ({}, FIRST)),
    replace(DENSE, **FIRST, b_transposed=True, bias=True),
    *(GroupedOuter("bfloat16", gathered) for gathered in (None, "A", "B")),
    GroupedGemm("float32", **FIRST),
    GroupedOuter("float32", "B"),
]
KERNELS = [kernel for arch in ARCHS for kernel in chosen(SPECS, cards_for(arch)[:1], arch)]
DISTINCT = [kernel for kernel in KERNELS if not is_twin(kernel)]


def assert_right(kernel, device):
    config, is_outer = kernel.config, isinstance(kernel.spec, GroupedOuter)
    length, width = depth(config) + 40, config.cols + 32
    sizes = (2, 2 * length, config.rows + 8, width) if is_outer else (2, 2 * config.rows + 13, width, length)
    inner = runtime.target_of(device)
    target = Pinned(inner.card, inner.arch, inner, kernel)
    with runtime.using(target, device.type):
        call = problem(Workload(kernel.spec, sizes), device)
        assert_matches(call.operator, call.formula, *call.inputs)
    assert kernel in target.launches


@pytest.mark.parametrize("kernel", DISTINCT, ids=name)
def test_ragged_groups_on_the_simulator(kernel):
    with simulated(arch=kernel.arch, multiprocessors=2 if is_specialized(kernel) else None):
        assert_right(kernel, torch.device("cpu"))


@pytest.mark.parametrize("kernel", [kernel for kernel in DISTINCT if kernel.spec.dtype != "float32"], ids=name)
def test_spills_nothing_and_keeps_wgmma_asynchronous(kernel):
    log = compile_kernel(source_of(kernel), kernel.arch).log
    assert "serialized" not in log
    stack, stores = map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log).groups())
    is_sliced = isinstance(kernel.spec, GroupedQuantized) and kernel.config.rows >= 32 and kernel.config.slices > 1
    is_wide = kernel.config.prescaled and kernel.config.cols == 256  # which still beats the tiles that spill nothing
    if 0 < stores <= 56 and (is_sliced or is_wide or kernel.spec == GroupedOuter("bfloat16")):
        pytest.xfail(f"spills {stores} bytes")
    assert (stack, stores) == (0, 0)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("kernel", KERNELS, ids=name)
def test_ragged_groups_on_the_gpu(device, kernel):
    target = runtime.target_of(device)
    if kernel.arch != target.arch or kernel.config.shared_bytes(kernel.spec) > target.card.shared_bytes:
        pytest.skip("for another TIR_KERNELS_ARCH, or for a larger card")
    assert_right(kernel, device)
