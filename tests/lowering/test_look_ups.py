"""What a scan reads from tensors, such as a block mask's lists, stays out of the tensor cores' way."""

from dataclasses import replace

import pytest
import torch

from tests.simulator import source_of
from tir_kernels import lang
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


@lang.kernel("x[B, H, G, R, N], places[P]: int32, base: int -> y[B, H, G, N]", lang.row_tiling(16, 16))
def sum_of_rows(config, x, places, base, y):
    with lang.grid(*x.shape[:3]) as at:
        sums = lang.zeros((16,))
        with lang.scan(places.shape[0], sums) as step:
            sums.update(lambda i: sums[i] + x[(*at, (places[step] - base) * 16, i)])
        y.store((*at, 0), (16,), lambda i: sums[i])


def test_a_small_index_may_be_the_difference_of_large_numbers(device):
    """The read's leading indices are bound ahead of the scan. Bound with them, 16 times `base` would overflow."""
    x, base = torch.randn(2, 2, 2, 64, 16, device=device), 2**27 - 1
    places = torch.arange(4, dtype=torch.int32, device=device) + base
    torch.testing.assert_close(sum_of_rows(x, places, base), x[..., ::16, :].sum(3))
