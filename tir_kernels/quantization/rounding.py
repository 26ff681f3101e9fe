"""Round-to-nearest quantization."""

import torch
from torch import Tensor

from tir_kernels.quantization.checks import FLOATS, check_finite, check_scheme, check_tensor
from tir_kernels.quantization.plain import Plain, matrix_axes, split_groups

ROUNDED_AT_ONCE = 2**26  # elements of a stack


def check_options(bits: int, group_size: int | None, symmetric: bool) -> None:
    check_scheme(bits, group_size)
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric is {symmetric!r}; it must be True or False")


def round_to_nearest(weight: Tensor, bits: int, group_size: int | None, symmetric: bool) -> Plain:
    check_options(bits, group_size, symmetric)
    check_tensor("weight", weight, FLOATS, matrix_axes(weight))
    if weight.ndim == 2:
        return _round(weight, bits, group_size, symmetric)
    # A few experts at a time, since rounding takes several float32 copies of what it works on.
    pieces = weight.split(max(ROUNDED_AT_ONCE // max(weight.shape[1] * weight.shape[2], 1), 1))
    parts = [_round(piece, bits, group_size, symmetric) for piece in pieces]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return Plain(codes, scales, torch.cat(zeros) if zeros else None, None, bits, group_size)


def _round(weight: Tensor, bits: int, group_size: int | None, symmetric: bool) -> Plain:
    groups = split_groups(weight.detach(), group_size)
    top, middle = 2**bits - 1, 2 ** (bits - 1)

    # A zero point is a code, so a group's range always includes 0. In float64 its width cannot overflow.
    below = groups.amin(-1, keepdim=True).double().clamp(max=0)
    above = groups.amax(-1, keepdim=True).double().clamp(min=0)
    check_finite("weight", below + above)
    below = below.abs()
    ideal = torch.maximum(below / middle, above / (top - middle)) if symmetric else (below + above) / top
    scales = _storable(ideal, torch.maximum(below, above), top, weight.dtype)

    # From here on only the stored scale counts. That of an all-zero group is 0.
    step = scales.double().masked_fill(scales == 0, 1)
    zeros = torch.full_like(step, middle) if symmetric else (below / step).round().clamp(max=top)
    finite = (torch.finfo(weight.dtype).max / step).floor()  # more steps from 0 would dequantize to infinity
    lowest, highest = -torch.minimum(zeros, finite), torch.minimum(top - zeros, finite)
    codes = (groups / step.float()).round_().clamp_(lowest.float(), highest.float()).add_(zeros.float())

    codes = codes.to(torch.uint8).flatten(-2)[..., : weight.shape[-1]]
    return Plain(codes, scales[..., 0], None if symmetric else zeros[..., 0].to(torch.uint8), None, bits, group_size)


def _storable(ideal: Tensor, peak: Tensor, top: int, dtype: torch.dtype) -> Tensor:
    """Scales in `dtype`, rounded up so that nothing is clipped.

    Where that would make the peak overflow they are rounded down, if that clips less than half a step.
    """
    nearest = ideal.to(dtype)
    up = torch.where(nearest < ideal, nearest.nextafter(torch.full_like(nearest, torch.inf)), nearest)
    down = up.nextafter(torch.zeros_like(up))
    overflows = up / ideal * peak > torch.finfo(dtype).max
    return torch.where(overflows & ((ideal - down) * top < down / 2), down, up)
