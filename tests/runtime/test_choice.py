"""The heuristic, on the shapes of models: no choice leaves most of the card idle or spends most of it on padding."""

import math
from itertools import product

import pytest

from tir_kernels import kinds
from tir_kernels.kinds import gemm
from tir_kernels.specs import CARDS, Attention, Gemm, QuantizedMatmul

TARGETS = [("A100", "sm_80"), ("L4", "sm_80"), ("H100", "sm_80"), ("H100", "sm_90a")]
LAYERS = [(4096, 4096), (14336, 4096), (4096, 14336), (8192, 28672), (6144, 4096), (5120, 13824)]


def busy(spec, sizes, card):
    """The share of the card's time that goes on the call's own elements."""
    card = CARDS[card]
    grid = gemm.grid(kinds.choose(spec, sizes, card, "sm_80").config, spec, sizes, card)
    waves = grid.blocks / card.multiprocessors
    return grid.useful * waves / math.ceil(waves)


@pytest.mark.parametrize("card", ["A100", "L4", "H100"])
@pytest.mark.parametrize("spec", [Gemm("bfloat16"), QuantizedMatmul("float16")], ids=str)
def test_products_by_mma_use_half_of_the_card(spec, card):
    """On sm_90a most of these shapes are bound by memory instead."""
    shapes = [(1, m, *layer) for m, layer in product((32, 64, 96, 128, 192, 256, 384), LAYERS)]
    assert [sizes for sizes in shapes if busy(spec, sizes, card) < 0.5] == []


def test_rows_that_straddle_sectors_take_the_tile_that_loads_least():
    aligned, straddling = (
        kinds.choose(Gemm("float16"), (1, 3100, 3100, k), CARDS["H100"], "sm_80") for k in (3008, 3000)
    )
    assert aligned.config.cols < straddling.config.cols


@pytest.mark.parametrize(
    ("sizes", "rows"), [((1, 28, 4, 700, 700), 64), ((64, 12, 12, 64, 64), 64), ((4, 32, 8, 4096, 4096), 128)]
)
def test_attention_takes_smaller_tiles_for_few_queries(sizes, rows):
    assert kinds.choose(Attention("float16", 128, 128), sizes, CARDS["H100"], "sm_80").config.rows == rows


@pytest.mark.parametrize(("card", "arch"), TARGETS)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 0), (1, 0, 8, 8), (65536, 1, 1, 1), (1, 2**29, 2**29, 2**29)])
def test_any_sizes_take_one_of_the_specs_kernels(sizes, card, arch):
    for spec in (Gemm("float16"), Gemm("float32"), Gemm("float16", a_alignment=2), QuantizedMatmul("float16")):
        assert kinds.choose(spec, sizes, CARDS[card], arch) in kinds.kernels_for(spec, CARDS[card], arch)
