"""The numbers that a format's stored codes and scales stand for."""

import math

import torch
from torch import Tensor

from tir_kernels.quantization.checks import check_range, check_scales, check_tensor
from tir_kernels.specs.formats import EXPONENT_BIAS, FLOAT32_MANTISSA_BITS, Format

NAN_EXPONENT = 255


def code_values(form: Format, codes: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.tensor(form.values, dtype=dtype, device=codes.device)[codes.int()]


def scale_values(form: Format, scales: Tensor) -> Tensor:
    if not form.exponent_scales:
        return scales
    return (scales.int() << FLOAT32_MANTISSA_BITS).view(torch.float32).clamp(min=2.0**-EXPONENT_BIAS)


def exponents_above(scales: Tensor) -> Tensor:
    """The least powers of two that are no less, as they are stored."""
    fraction, exponent = torch.frexp(scales.clamp(min=2.0**-EXPONENT_BIAS))  # the fraction is from 0.5 up to 1
    return (exponent - (fraction == 0.5).int() + EXPONENT_BIAS).clamp(max=NAN_EXPONENT - 1).to(torch.uint8)


def scales_dtype(form: Format, weight: torch.dtype) -> torch.dtype:
    """That of the scales which a weight of this dtype is given."""
    return torch.uint8 if form.exponent_scales else weight


def check_codes(name: str, codes: Tensor, form: Format) -> None:
    check_range(name, codes, 2**form.bits)
    for code, value in enumerate(form.values):
        if math.isnan(value) and not codes.is_meta and (codes == code).any():
            raise ValueError(f"{name} holds NaN (the code {code}); every value must be finite")


def check_stored_scales(name: str, scales: Tensor, form: Format, shape: list[int], device: torch.device) -> None:
    if not form.exponent_scales:
        return check_scales(name, scales, shape, device)
    check_tensor(name, scales, [torch.uint8], shape, device)
    if not scales.is_meta and (scales == NAN_EXPONENT).any():
        raise ValueError(f"{name} holds {NAN_EXPONENT}, which stands for NaN; every scale must be finite")
