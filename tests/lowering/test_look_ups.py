"""A pipeline whose copies run ahead looks each step's block up once, however many steps it has under way."""

import pytest

from tests.simulator import source_of
from tir_kernels.specs import Attention, AttentionConfig, Kernel

SPARSE = Attention("float16", 32, 32, query_unit=64, key_unit=64)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_step_reads_a_block_masks_lists_once(stages):
    source = source_of(Kernel(SPARSE, AttentionConfig(32, 32, warps=2, stages=stages), "sm_80"))
    _, scan = source.split("for (int keys")
    assert [scan.count(f"{name}Indices_ptr[") for name in ("Partial", "Full")] == [1, 1]
