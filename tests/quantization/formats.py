"""The formats' values, worked out apart from the package, and packers that share no code with its importers."""

import torch

FORMATS = "fp8", "mxfp4", "nf4"


def normal_floats():
    """As the QLoRA paper makes them: evenly spaced quantiles on each side of 0, scaled to end at 1."""
    quantile, edge = torch.distributions.Normal(0, 1).icdf, 0.9677083
    below, above = (quantile(torch.linspace(edge, 0.5, count, dtype=torch.float64)[:-1]) for count in (8, 9))
    return torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]


VALUES = {
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double(),
    "mxfp4": torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float64),
    "nf4": normal_floats(),
}


def fp8(shape, block=(128, 128), dtype=torch.float32):
    """The weight, its blocks' scales, and what they stand for."""
    *stack, n, k = shape
    weight = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = ((torch.rand(*stack, -(-n // block[0]), -(-k // block[1])) + 0.5) / 1000).to(dtype)
    each = scale.double().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :n, :k]
    return weight, scale, weight.double() * each


def mxfp4(shape):
    codes = torch.randint(16, (*shape[:-1], shape[-1] // 32, 32))
    scales = torch.randint(120, 123, codes.shape[:-1])
    exact = (VALUES["mxfp4"][codes] * 2.0 ** (scales[..., None] - 127)).flatten(-2)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), scales.byte(), exact


def nf4(shape, block_size=64):
    count = torch.Size(shape).numel()
    codes, absmax = torch.randint(16, (count + count % 2,)), (torch.rand(-(-count // block_size)) + 0.5) / 5
    exact = VALUES["nf4"][codes[:count]] * absmax.repeat_interleave(block_size)[:count]
    return (16 * codes[0::2] + codes[1::2]).byte()[:, None], absmax, exact.view(shape)


def assert_exact(actual, exact):
    """But for the last places of float32, in which NF4's published values differ from the quantiles."""
    torch.testing.assert_close(actual.double().cpu(), exact.double(), rtol=1e-6, atol=0)
