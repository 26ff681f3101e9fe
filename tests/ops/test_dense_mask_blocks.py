"""A large boolean mask's empty and full blocks are found on the device, and attention then follows their lists."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import tir_kernels as tk
from tests.ops.inputs import qkv
from tests.ops.marks import native
from tests.ops.tolerance import assert_attention, assert_same
from tests.schedules.problems import following_lists
from tir_kernels import runtime
from tir_kernels.ops.attention import programs

BLOCK = 128


@pytest.fixture(autouse=True)
def at_any_size():
    runtime.forget()
    with following_lists():
        yield
    runtime.forget()


def patchwork(device, *shape):
    """Each block shows no key, one, all but one, or all."""
    *outer, L, S = shape
    generator = torch.Generator().manual_seed(L * S)
    mask = torch.zeros(*outer, L + -L % BLOCK, S + -S % BLOCK, dtype=torch.bool)
    tiles = [tile for plane in mask.flatten(0, -3) for line in plane.split(BLOCK) for tile in line.split(BLOCK, 1)]
    for tile, kind in zip(tiles, torch.randperm(len(tiles), generator=generator) % 4, strict=True):
        tile.fill_(kind >= 2)
        tile[tuple(torch.randint(min(L, BLOCK), (2,), generator=generator))] = kind % 2 == 1
    return mask.to(device)[..., :L, :S]


def visible_in_each_block(mask):
    L, S = mask.shape[2:]
    padded = F.pad(mask.int(), (0, -S % BLOCK, 0, -L % BLOCK))
    return padded.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).sum((3, 5))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "L", "options"),
    [
        ((2, 2, 256, 384), 256, {}),
        ((1, 2, 400, 395), 400, {"causal": "top_left"}),
        ((2, 1, 384, 512), 384, {"causal": "bottom_right", "window": (128, 0)}),
        ((1, 1, 384, 384), 384, {"window": (129, 1)}),
        ((2, 1, 1, 530), 200, {}),
    ],
)
def test_each_block_gets_its_kind(device, shape, L, options):
    """Blocks wholly outside the band are empty. Within it the mask alone decides, and a ragged block is never full."""
    mask, S = patchwork(device, *shape), shape[3]
    with patch.object(programs, "sort", wraps=programs.sort) as sort:
        tk.attention(*qkv(device, L, S, 16, B=2, grad=False), mask=mask, **options)
    partial, full = (call.args[0].bool() for call in sort.call_args_list[:2])

    before, after = options.get("window", (S, 0 if options else S))
    diagonal = S - L if options.get("causal") == "bottom_right" else 0
    band = mask.new_ones(1, 1, L, S).tril(diagonal + after).triu(diagonal - before)
    seen = visible_in_each_block(mask.expand(-1, -1, L, -1)) * (visible_in_each_block(band) > 0)
    assert torch.equal(full, seen == BLOCK**2)
    assert torch.equal(partial, (seen > 0) & (seen < BLOCK**2))
    assert partial.any() and full.any()


@native
@pytest.mark.parametrize("options", [{"causal": "bottom_right"}, {"window": (70, 9)}])
def test_the_band_still_holds_in_full_blocks(device, options):
    mask = torch.ones(256, 384, dtype=torch.bool, device=device)
    assert_attention(*qkv(device, 256, 384), mask=mask, **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("causal", [None, "bottom_right"])
def test_empty_blocks_are_never_read(device, causal):
    i, j = torch.arange(270, device=device)[:, None], torch.arange(400, device=device)
    mask = (j < 128) | ((j >= 256) & ((i + j) % 3 > 0))
    q, k, v = qkv(device, 270, 400)
    out, *_ = assert_attention(q, k, v, mask=mask, causal=causal)
    v = v.detach().index_fill(2, j[128:256], torch.nan)
    assert_same(tk.attention(q, k, v, mask=mask, causal=causal), out)
