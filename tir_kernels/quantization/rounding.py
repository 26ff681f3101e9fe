"""Round-to-nearest quantization."""

import math

import torch
from torch import Tensor

from tir_kernels.quantization.checks import FLOATS, Options, check_finite, check_tensor
from tir_kernels.quantization.plain import Plain, matrix_axes, split_groups
from tir_kernels.quantization.values import exponents_above, scale_values
from tir_kernels.specs.formats import Integers

ROUNDED_AT_ONCE = 2**26  # elements of a stack


def round_to_nearest(weight: Tensor, options: Options) -> Plain:
    check_tensor("weight", weight, FLOATS, matrix_axes(weight))
    rounded = _to_integers if isinstance(options.weight_format, Integers) else _to_values
    if weight.ndim == 2:
        return rounded(weight, options)
    # A few experts at a time, since rounding takes several float32 copies of what it works on.
    pieces = weight.split(max(ROUNDED_AT_ONCE // max(weight.shape[1] * weight.shape[2], 1), 1))
    parts = [rounded(piece, options) for piece in pieces]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return parts[0]._replace(codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)


def _to_integers(weight: Tensor, options: Options) -> Plain:
    bits, group_size, symmetric, _ = options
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


def _to_values(weight: Tensor, options: Options) -> Plain:
    """To a format's unevenly spaced values, the greatest of which is at or just above each group's peak."""
    form, groups = options.weight_format, split_groups(weight.detach(), options.group_size)
    peak = groups.abs().amax(-1, keepdim=True).double()
    check_finite("weight", peak)
    code_of = {value: code for code, value in reversed(list(enumerate(form.values))) if not math.isnan(value)}
    ideal = peak / max(code_of)
    scales = exponents_above(ideal) if form.exponent_scales else _rounded_up(ideal, weight.dtype)

    values = torch.tensor(sorted(code_of), dtype=torch.float32, device=weight.device)
    codes = torch.tensor([code_of[value] for value in sorted(code_of)], dtype=torch.uint8, device=weight.device)
    # A weight on a boundary goes to the value below it. So where the one above has the even code, the boundary moves.
    boundaries = (values[:-1] + values[1:]) / 2
    boundaries = torch.where(codes[1:] % 2 == 0, boundaries.nextafter(values[:-1]), boundaries)

    step = scale_values(form, scales).double()
    step = step.masked_fill(step == 0, 1)
    # A value further from 0 than this would dequantize to infinity.
    finite = values[torch.bucketize(torch.finfo(weight.dtype).max / step, values.double(), right=True) - 1]
    nearest = torch.bucketize((groups / step.float()).clamp_(-finite, finite).contiguous(), boundaries, out_int32=True)
    codes = codes[nearest].flatten(-2)[..., : weight.shape[-1]]
    return Plain(codes, scales[..., 0], None, None, form.bits, options.group_size, form.name)


def _rounded_up(ideal: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = ideal.to(dtype)
    return torch.where(nearest < ideal, nearest.nextafter(torch.full_like(nearest, torch.inf)), nearest)


def _storable(ideal: Tensor, peak: Tensor, top: int, dtype: torch.dtype) -> Tensor:
    """Scales in `dtype`, rounded up so that nothing is clipped.

    Where that would make the peak overflow they are rounded down, if that clips less than half a step.
    """
    up = _rounded_up(ideal, dtype)
    down = up.nextafter(torch.zeros_like(up))
    overflows = up / ideal * peak > torch.finfo(dtype).max
    return torch.where(overflows & ((ideal - down) * top < down / 2), down, up)
