"""Random sizes, strides and options against float64. A seed names its case, the same on every machine.

Whatever makes a new kernel comes from a short pool that other tests use too. All else is free.
"""

import random

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, framed, qkv, randn, shifted, transposed
from tests.ops.marks import native
from tests.ops.tolerance import assert_attention, assert_matches, assert_quantized
from tir_kernels.bench.cases import WeightFormat

# dtype, head dimensions, mask
ATTENTION = [(F16, (33, 64), None), (BF16, (97, 128), None), (F16, (33, 64), torch.bool), (F16, (33, 64), F16)]
# dtype, layout, and the remainder by 8 of the stored rows' length
PRODUCTS = [*((F16, layout, 0) for layout in ("NT", "NN", "TN", "TT")), (F16, "NT", 3), (BF16, "NT", 0)]
FORMATS = [WeightFormat(), WeightFormat(group_size=32), WeightFormat(group_size=None), WeightFormat(8, 128, True, BF16)]


def size(rng, largest):
    """Often within one of a multiple of 16, where tiles end."""
    return rng.choice([rng.randint(1, largest), 16 * rng.randint(1, largest // 16) + rng.randint(-1, 1)])


def attention(device, rng, largest):
    dtype, dims, mask_dtype = rng.choice(ATTENTION)
    B, Hkv, L, S = rng.randint(1, 2), rng.randint(1, 2), size(rng, largest), size(rng, largest)
    H, D = Hkv * rng.randint(1, 3 if largest > 100 else 1), rng.choice([dims[1], rng.randint(*dims)])
    inputs = qkv(device, L, S, D, B=B, H=H, Hkv=Hkv, Dv=rng.choice([D, rng.randint(*dims)]), dtype=dtype)
    layouts = [lambda x: x, framed, lambda x: transposed(x, 1, 2), lambda x: shifted(x, 3)]
    options = {
        "causal": rng.choice([None, "top_left", "bottom_right"]),
        "window": rng.choice([None, tuple(rng.choice([None, rng.randint(0, largest)]) for _ in range(2))]),
        "scale": rng.choice([None, rng.uniform(-0.2, 0.2)]),
    }
    if mask_dtype:
        mask = randn(device, *(rng.choice([1, extent]) for extent in (B, H, L)), S)
        options["mask"] = mask > -0.5 if mask_dtype == torch.bool else mask.requires_grad_(rng.random() < 0.5)
    assert_attention(*(rng.choice(layouts)(x) for x in inputs), **options)


def product(device, rng, largest):
    dtype, layout, remainder = rng.choice(PRODUCTS)
    batch = rng.choice([(), (), (2,), (2, 3)])
    m, n, k = size(rng, largest) + 1, size(rng, largest) + 1, 8 * size(rng, largest // 2) + remainder
    m, n = (-(-m // 8) * 8 if layout[0] == "T" else m), (-(-n // 8) * 8 if layout[1] == "N" else n)

    def operand(rows, columns, letter):
        stored = randn(
            device, *rng.choice([batch, ()]), *((rows, columns) if letter == "N" else (columns, rows)), dtype=dtype
        )
        stored = rng.choice([lambda x: x, framed])(stored)
        return stored if letter == "N" else stored.mT

    assert_matches(tk.matmul, torch.matmul, operand(m, k, layout[0]), operand(k, n, layout[1]))


def quantized(device, rng, largest):
    form = rng.choice(FORMATS)
    m, n, k = rng.choice([rng.randint(1, 16), size(rng, largest)]), size(rng, largest) + 15, size(rng, 8 * largest)
    x = rng.choice([lambda x: x, framed, transposed])(randn(device, m, k, dtype=form.dtype))
    assert_quantized(form, form.draw(n, k, device), x)


def run(case, device, seed, largest):
    torch.manual_seed(seed)
    case(device, random.Random(seed), largest)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("case", [attention, product, quantized])
def test_small_random_case_matches_float64(device, case, seed):
    run(case, device, seed, 96)


@native
@pytest.mark.parametrize("seed", range(100, 140))
@pytest.mark.parametrize("case", [attention, product, quantized])
def test_random_case_matches_float64(device, case, seed):
    run(case, device, seed, 320)


@native
@pytest.mark.parametrize("seed", range(8))
def test_random_float32_case_matches_float64(device, seed):
    """Larger, since the errors of ours and of plain float32 are alike, and only their maxima over many are steady."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    L, S = (64 + size(rng, 256) for _ in range(2))
    causal = rng.choice([None, "top_left", "bottom_right"])
    assert_attention(*qkv(device, L, S, rng.randint(33, 64), H=4, Hkv=2, dtype=F32), causal=causal)
    x, weight = (randn(device, rows, 8 * L, dtype=F32) for rows in (L, S))
    assert_matches(tk.matmul, torch.matmul, x, weight.T)
