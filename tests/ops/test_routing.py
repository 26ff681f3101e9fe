"""The counting sort that takes a layer's choices to their experts."""

import pytest
import torch

from tir_kernels.ops.moe import route

EXPERTS = 5


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("tokens", "choices"), [(1, 1), (233, 3), (1024, 4), (1199, 7)])
def test_choices_are_sorted_by_expert_and_those_with_none_go_last(device, dtype, tokens, choices):
    """From one thread's worth of ids to a whole step of the kernel's, and two steps and a part of a third."""
    limits = torch.iinfo(dtype)
    strays = [-1, EXPERTS, limits.min, limits.max, limits.max // 2 + 2]  # as int64, the last has 1 in its low half
    values = torch.tensor([*range(EXPERTS)] * 3 + strays, dtype=dtype)
    drawn = torch.randint(len(values), (tokens, choices), generator=torch.Generator().manual_seed(0))
    ids = values[drawn].flatten()
    groups = torch.where((ids >= 0) & (ids < EXPERTS), ids, EXPERTS).long()

    offsets, token_of_row, rows = (x.cpu().long() for x in route(ids.view(tokens, choices).to(device), EXPERTS))
    assert torch.equal(offsets, groups.bincount(minlength=EXPERTS).cumsum(0)[:EXPERTS])
    assert torch.equal(rows.sort().values, torch.arange(len(ids)))
    assert torch.equal(torch.bucketize(rows, offsets, right=True), groups)
    assert torch.equal(token_of_row[rows], torch.arange(len(ids)) // choices)
