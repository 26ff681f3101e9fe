"""The operators in a formula give what PyTorch's give."""

import pytest
import torch

from tir_kernels import lang

SHAPE = 16, 16
# Each runs on elements with `lang`, and on tensors with `torch`.
ON_FLOATS = [
    lambda on, a, b: a // b,
    lambda on, a, b: a % b,
    lambda on, a, b: (a == b) / 2 + (a != a) + 2 * ~(a < 1) + on.where(b != 0, 4, 0),
    lambda on, a, b: on.round(a + b) + 4 * on.floor(a) + 16 * on.ceil(b),
]
ON_INTEGERS = [
    lambda on, mask, n: on.where(~mask & (n != 7), n, 0),
    lambda on, mask, n: -100 // n + 100 % n,  # beyond the edges, n is 0
    lambda on, mask, n: on.round(n) + on.floor(n) + on.ceil(n),
]


@lang.kernel(
    "a[M, N], b[M, N], mask[M, N]: bool, n[M, N]: int64, like[F] "
    "-> floats[F, M, N], integers[F, M, N]: int64, flags[M]: bool",
    lang.row_tiling(*SHAPE),
)
def arithmetic(config, a, b, mask, n, like, floats, integers, flags):
    with lang.grid(1):
        a_tile, mask_tile = a.load((0, 0), SHAPE), mask.load((0, 0), SHAPE)
        for k, f in enumerate(ON_FLOATS):
            floats.store((k, 0, 0), SHAPE, lambda i, j, f=f: f(lang, a_tile[i, j], b[i, j]))
        for k, f in enumerate(ON_INTEGERS):
            integers.store((k, 0, 0), SHAPE, lambda i, j, f=f: f(lang, mask_tile[i, j], n[i, j]))
        integers.store((len(ON_INTEGERS), 0, 0), SHAPE, lambda i, j: -(n[i, j] > 0) + (n[i, j] < 0) + ~mask[i, j])
        flags.store((0,), SHAPE[:1], lambda i: a[i, 0])


@pytest.mark.devices("cpu", "simulator", "cuda")
def test_operators_have_pytorchs_meanings(device):
    values = torch.tensor([1.0, 0.1, -7.5, 2.0, -2.0, 0.0, 256.0, torch.nan, torch.inf])
    a, b = torch.meshgrid(values, values, indexing="ij")
    mask, n = b > 0.5, torch.tensor([2**40 + 1, 2**24 + 1, -3, 7, -1, 1, 3, -7, 9])[:, None].expand_as(a)
    inputs = a, b, mask, n, torch.empty(len(ON_FLOATS))
    floats, integers, flags = (each.cpu() for each in arithmetic(*(each.to(device) for each in inputs)))

    expected = torch.stack([f(torch, a, b).float() for f in ON_FLOATS])
    torch.testing.assert_close(floats, expected, rtol=0, atol=0, equal_nan=True)
    expected = torch.stack([*(f(torch, mask, n).long() for f in ON_INTEGERS), (~mask).long() - n.sign()])
    assert torch.equal(integers[: len(expected)], expected)
    assert torch.equal(flags.view(torch.uint8), values.bool().view(torch.uint8))


@lang.kernel("x[M, N] -> y[M, N]", lang.row_tiling(*SHAPE))
def waves(config, x, y):
    with lang.grid(1):
        y.store((0, 0), SHAPE, lambda i, j: lang.sin(x[i, j]) + 2 * lang.cos(x[i, j]) + lang.cos(i))


@pytest.mark.devices("cpu", "simulator", "cuda")
def test_sines_are_exact_at_the_large_angles_of_rotary_embeddings(device):
    x = torch.linspace(-1e5, 1e5, 256).view(SHAPE)
    expected = x.double().sin() + 2 * x.double().cos() + torch.arange(16).double().cos()[:, None]
    torch.testing.assert_close(waves(x.to(device)).cpu(), expected.float(), rtol=0, atol=1e-6)
