"""Inputs for the operator tests. They are drawn on the CPU, so every device gets the same ones."""

import mmap

import pytest
import torch

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def randn(device, *shape, dtype=F16, grad=False, scale=1.0):
    return (scale * torch.randn(shape)).to(device, dtype).requires_grad_(grad)


def integers(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def qkv(device, L=70, S=139, D=64, *, B=1, H=2, Hkv=None, Dv=None, dtype=F16, grad=True):
    shapes = (B, H, L, D), (B, Hkv or H, S, D), (B, Hkv or H, S, Dv or D)
    return [randn(device, *shape, dtype=dtype, grad=grad) for shape in shapes]


def seeded(operator, seed=7):
    def call(*inputs, **options):
        torch.manual_seed(seed)
        return operator(*inputs, **options)

    return call


def framed(x, margin=8):
    """The same values as a view with NaN on every side, which a read past an edge would bring into the result."""
    margins = [1] * (x.ndim - 1) + [margin]
    frame = x.new_full([size + 2 * extra for size, extra in zip(x.shape, margins, strict=True)], torch.nan)
    view = frame[tuple(slice(extra, extra + size) for size, extra in zip(x.shape, margins, strict=True))]
    return view.copy_(x.detach()).requires_grad_(x.requires_grad)


def shifted(x, elements):
    """The same values, contiguous, starting some elements into a buffer."""
    buffer = x.new_full((elements + x.numel(),), torch.nan)
    return buffer[elements:].view(x.shape).copy_(x.detach()).requires_grad_(x.requires_grad)


def transposed(x, first=-2, second=-1):
    """The same values, with two dimensions stored the other way round."""
    return x.detach().transpose(first, second).contiguous().transpose(first, second).requires_grad_(x.requires_grad)


def need_memory(device, gibibytes):
    if torch.cuda.get_device_properties(device).total_memory < gibibytes << 30:
        pytest.skip(f"needs a card with {gibibytes} GiB")


def far_apart(x, stride=2**30):
    """The same values with a huge stride in the first dimension. On the CPU the pages between are never touched."""
    size = (len(x) - 1) * stride + x[0].numel()
    if x.is_cuda:
        need_memory(x.device, 16)
        buffer = x.new_zeros(size)
    else:
        buffer = torch.frombuffer(mmap.mmap(-1, size * x.element_size()), dtype=x.dtype)
    return buffer.as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x.detach()).requires_grad_(x.requires_grad)
