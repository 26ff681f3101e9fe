"""What NVRTC makes of the kernels that models use most: the tensor cores' instructions, and no spilled register."""

import re

import pytest

from tests.hopper import is_specialized
from tests.schedules.catalog import cards_for, chosen, is_twin, parameters
from tests.simulator import source_of
from tir_kernels.compiler.link import ARCHS, compile_kernel
from tir_kernels.kinds.attention import FEW_PARTS
from tir_kernels.specs import Attention, AttentionBackward, Gemm, Kernel, Merge, QuantizedMatmul
from tir_kernels.specs.scaled import SCALINGS, ScaledGemm

AMPERE, HOPPER = ["mma.sync", "ldmatrix", "cp.async"], ["wgmma.mma_async", "cp.async.bulk.tensor"]
SPECS = [
    Gemm("float16"),
    Gemm("bfloat16", b_transposed=True),
    *(ScaledGemm("bfloat16", scaling) for scaling in SCALINGS),
    QuantizedMatmul("float16"),
    QuantizedMatmul("bfloat16", bits=8, zero_points=True, scale_dtype="bfloat16"),
    *(
        kind(dtype, dim, dim)
        for dtype, dim in (("float16", 64), ("bfloat16", 128))
        for kind in (Attention, AttentionBackward)
    ),
]
OPERATORS = {spec.operator for spec in SPECS}
# A few registers of these spill in their sm_80 kernels, whose tiles still beat the smaller ones that do not spill.
# `pytest -rx` gives the bytes.
SPILLING = {Attention("bfloat16", 128, 128), AttentionBackward("float16"), AttentionBackward("bfloat16", 128, 128)}


def kernels(cards):
    found = (kernel for arch in ARCHS for kernel in chosen(SPECS, cards_for(arch)[cards], arch))
    return list(dict.fromkeys(kernel for kernel in found if kernel.spec.operator in OPERATORS))


def usual(kernel):
    return not is_twin(kernel) and (kernel.spec.dtype == "float16" or kernel.spec.operator.startswith("attention"))


@pytest.mark.parametrize(("arch", "is_early"), [("sm_80", False), ("sm_90a", True)])
def test_a_kernel_that_starts_early_takes_no_input_for_constant(arch, is_early):
    """Such a load may be moved above the wait for the kernel that writes the input."""
    ptx = compile_kernel(source_of(Kernel(Merge("float16"), FEW_PARTS, arch)), arch).ptx
    assert b"ld.global" in ptx
    assert (b"griddepcontrol.wait" in ptx, b"ld.global.nc" in ptx) == (is_early, not is_early)


@pytest.mark.parametrize("kernel", parameters(kernels(slice(None)), filter(usual, kernels(slice(1)))))
def test_uses_the_tensor_cores_and_spills_nothing(kernel):
    compiled, wanted = compile_kernel(source_of(kernel), kernel.arch), HOPPER if is_specialized(kernel) else AMPERE
    assert [instruction for instruction in wanted if instruction.encode() not in compiled.ptx] == []

    stack, stores = map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", compiled.log).groups())
    if 0 < stores <= 56 and kernel.spec in SPILLING and not is_specialized(kernel):
        pytest.xfail(f"spills {stores} bytes")
    assert (stack, stores) == (0, 0)
