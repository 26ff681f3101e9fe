"""A quantized weight as the mathematics has it, one code a byte. Every source and every saved form goes through it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.quantization.checks import check_range, check_tensor, read_options
from tir_kernels.quantization.values import check_codes, check_stored_scales, code_values, scale_values
from tir_kernels.specs.formats import Format, format_of


class Plain(NamedTuple):
    """For a stack of weights, such as a layer's experts, each tensor has a leading axis [E]."""

    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]
    zeros: Tensor | None  # uint8 [N, G]; None stands for the midpoint, 2 ** (bits - 1)
    permutation: Tensor | None  # int32 [K]: column j of the codes multiplies input permutation[j]
    bits: int
    group_size: int | None
    format: str | None = None
    # K, if there are more columns than that. The permutation then names an input several times, and its weight is the
    # sum of those columns. That is how a weight is held whose groups start at other inputs in each row.
    inputs: int | None = None

    @property
    def weight_format(self) -> Format:
        return format_of(self.format, self.bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs or self.codes.shape[-1]


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def group_count(in_features: int, group_size: int | None) -> int:
    return 1 if group_size is None else ceil_div(in_features, group_size)


def split_groups(matrix: Tensor, group_size: int | None) -> Tensor:
    """[N, K] as [N, G, inputs of a group]. Zeros fill up a short group, and an empty one."""
    *outputs, in_features = matrix.shape
    groups, length = group_count(in_features, group_size), group_size or max(in_features, 1)
    if missing := groups * length - in_features:
        matrix = F.pad(matrix, (0, missing))
    return matrix.reshape(*outputs, groups, length)


def matrix_axes(*tensors: object) -> list[str]:
    """What `check_tensor` should ask of a weight, or of a stack if all these tensors are one."""
    return ["E", "N", "K"] if all(isinstance(x, Tensor) and x.ndim == 3 for x in tensors) else ["N", "K"]


def stacked(members: Sequence[Plain]) -> Plain:
    """One stack of these weights."""
    codes, scales, zeros = (None if x is None else torch.stack(x) for x in alike(members))
    assert codes is not None and scales is not None
    orders, in_order = [each.permutation for each in members], torch.arange(codes.shape[-1], device=codes.device)
    is_reordered = any(order is not None for order in orders)
    permutation = torch.stack([in_order if x is None else x.long() for x in orders]) if is_reordered else None
    return members[0]._replace(codes=codes, scales=scales, zeros=zeros, permutation=permutation)


def concatenated(parts: Sequence[Plain]) -> Plain:
    """One weight with the outputs of all these."""
    first = parts[0].permutation
    for order in (each.permutation for each in parts):
        if (order is None) != (first is None) or not (order is None or first is None or torch.equal(order, first)):
            raise ValueError("g_idx differs between projections that are multiplied as one; it must be the same")
    codes, scales, zeros = (None if x is None else torch.cat(x) for x in alike(parts))
    assert codes is not None and scales is not None
    return parts[0]._replace(codes=codes, scales=scales, zeros=zeros)


def alike(weights: Sequence[Plain]) -> tuple[list[Tensor], list[Tensor], list[Tensor] | None]:
    """The codes, scales and zero points of weights that are to become one. If any has zero points, all get them."""
    schemes = {(each.format or each.bits, each.group_size, each.shape, each.scales.dtype) for each in weights}
    if len(schemes) != 1:
        found = " and ".join(sorted(map(str, schemes))) or "no weight at all"
        raise ValueError(f"bits, group size, shape and dtype must be the same for all experts, but there is {found}")
    codes, scales = [each.codes for each in weights], [each.scales for each in weights]
    if all(each.zeros is None for each in weights):
        return codes, scales, None
    midpoints = torch.full_like(scales[0], 2 ** (weights[0].bits - 1), dtype=torch.uint8)
    return codes, scales, [midpoints if each.zeros is None else each.zeros for each in weights]


def read_codes(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int | None, format: str | None = None
) -> Plain:
    form = read_options(bits, group_size, format=format).weight_format
    check_tensor("codes", codes, [torch.uint8], matrix_axes(codes, scales))
    check_codes("codes", codes, form)
    shape = [*codes.shape[:-1], group_count(codes.shape[-1], group_size)]
    check_stored_scales("scales", scales, form, shape, codes.device)
    if zeros is not None:
        if not form.allows_zero_points:
            raise ValueError(f"zeros is given, but format {format!r} has no zero points")
        check_tensor("zeros", zeros, [torch.uint8], shape, codes.device)
        check_range("zeros", zeros, 2**bits)
    return Plain(codes, scales, zeros, None, bits, group_size, format)


def dequantize(plain: Plain, dtype: torch.dtype) -> Tensor:
    # float32 holds the product of an integer or small float and a 16-bit scale exactly, so that result is rounded once.
    form, wide = plain.weight_format, torch.promote_types(dtype, torch.float32)
    codes = split_groups(plain.codes, plain.group_size)
    if form.allows_zero_points:
        values = codes.to(wide)
        values -= 2 ** (plain.bits - 1) if plain.zeros is None else plain.zeros[..., None]
    else:
        values = code_values(form, codes, wide)
    values *= scale_values(form, plain.scales)[..., None]
    weight = values.flatten(-2)[..., : plain.codes.shape[-1]].to(dtype).contiguous()
    if plain.permutation is None:
        return weight
    if plain.inputs:
        inputs = plain.permutation.long().unsqueeze(-2).expand_as(weight)
        return weight.new_zeros(plain.shape).scatter_add(-1, inputs, weight)
    return weight.gather(-1, plain.permutation.argsort().unsqueeze(-2).expand_as(weight))
