"""The simulator would catch a fault of the lowering: each kernel passes as emitted, and fails with one planted."""

import re

import pytest
import torch

from tests.schedules.problems import assert_kernel_is_right
from tests.simulator import KernelFault, simulated
from tir_kernels.kinds import kernels_for
from tir_kernels.specs import CARDS, Attention, AttentionBackward, Gemm, QuantizedMatmul

SPECS = Gemm("float16"), QuantizedMatmul("float16"), Attention("float16"), AttentionBackward("float16")
KERNELS = {spec.operator: kernels_for(spec, CARDS["A100"], "sm_80")[0] for spec in SPECS}
each_kernel = pytest.mark.parametrize("operator", KERNELS)


def run(operator, pattern=None, replacement=None):
    def mutate(source):
        if pattern is None or f" {operator}_kernel(" not in source:
            return source
        mutant = re.sub(pattern, replacement, source)
        if mutant == source:
            pytest.fail(f"{pattern} matches nothing")
        return mutant

    with simulated(mutate=mutate):
        assert_kernel_is_right(KERNELS[operator], torch.device("cpu"))


@each_kernel
def test_kernel_passes_as_emitted(operator):
    run(operator)


@each_kernel
def test_wrong_index_of_a_fragment_gives_a_wrong_result(operator):
    with pytest.raises(AssertionError, match="over the tolerance"):
        run(operator, r"(ldmatrix\S+) \{%0, %1", r"\1 {%1, %0")


def test_index_one_past_the_edge_is_named():
    with pytest.raises(KernelFault, match="out of bounds"):
        run("gemm", r"\(\(int\)M\)", "((int)M + 1)")


@each_kernel
def test_missing_barrier_is_named(operator):
    """Only the barriers, of a block or of a warp, that follow a wait go."""
    with pytest.raises(KernelFault, match="missing barrier"):
        run(operator, r"(wait_group_\d+\(\);\s*)\w+_sync\(\);", r"\1")


@each_kernel
def test_wrong_wait_count_is_named(operator):
    with pytest.raises(KernelFault, match="missing wait"):
        run(operator, r"cp\.async\.wait_group (\d+)", lambda match: f"cp.async.wait_group {int(match[1]) + 1}")
