"""What a scan reads from tensors, such as a block mask's lists, stays out of the tensor cores' way."""

from dataclasses import replace

import pytest

from tests.simulator import source_of
from tir_kernels.specs import Attention, AttentionConfig, Kernel

SPARSE = Attention("float16", 32, 32, query_unit=64, key_unit=64)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_step_reads_a_block_masks_lists_once(stages):
    source = source_of(Kernel(SPARSE, AttentionConfig(32, 32, warps=2, stages=stages), "sm_80"))
    _, scan = source.split("for (int keys")
    assert [scan.count(f"{name}Indices_ptr[") for name in ("Partial", "Full")] == [1, 1]


def test_consumers_look_up_between_their_two_products():
    config = AttentionConfig(128, 64, warps=8, specialized=True, turns=True)
    source = source_of(Kernel(replace(SPARSE, query_unit=128, mask_bits=True), config, "sm_90a"))
    _, _, consumers_scan = source.split("for (int keys")
    first_product, rest, _ = consumers_scan.split("wgmma_commit_group", 2)
    assert "Indices_ptr[" not in first_product
    assert "FullIndices_ptr[" in rest and "MaskBits_ptr[" in rest
