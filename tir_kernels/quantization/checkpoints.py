"""Other libraries' quantized layers, read into the plain form. Refusals use those libraries' names for the tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels.quantization.checks import (
    INDICES,
    check_choice,
    check_range,
    check_scales,
    check_tensor,
)
from tir_kernels.quantization.fields import split_fields
from tir_kernels.quantization.plain import Plain, ceil_div, group_count
from tir_kernels.specs.formats import BITS, GROUP_SIZES

_WORD = [torch.int32]


def read_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bits: int,
    group_size: int | None,
    version: int,
) -> Plain:
    check_choice("bits", bits, BITS)
    check_choice("version", version, (1, 2))
    per_word = 32 // bits
    check_tensor("qweight", qweight, _WORD, [f"K / {per_word}", "N"])
    in_features, out_features = qweight.shape[0] * per_word, qweight.shape[1]
    group_size = _read_group_size(group_size, in_features)
    groups = group_count(in_features, group_size)
    check_scales("scales", scales, [groups, out_features], qweight.device)
    check_tensor("qzeros", qzeros, _WORD, [groups, ceil_div(out_features, per_word)], qweight.device)

    if version == 1:
        # It stores each zero point less one, by one subtraction from the whole word. A zero point of 0 borrows from the
        # field above it, so only an addition to the whole word undoes that.
        one_in_each_field = 0x11111111 if bits == 4 else 0x01010101
        qzeros = (qzeros.long() + one_in_each_field).int()
    zeros = split_fields(qzeros, bits)[:, :out_features]
    plain = Plain(split_fields(qweight.T, bits), scales.T, zeros.T, None, bits, group_size)
    return fit_kernels(_sort_by_group(plain, "g_idx", g_idx))


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None) -> Plain:
    check_tensor("qweight", qweight, _WORD, ["K", "N / 8"])
    in_features, words = qweight.shape
    group_size = _read_group_size(group_size, in_features)
    groups = group_count(in_features, group_size)
    check_scales("scales", scales, [groups, 8 * words], qweight.device)
    check_tensor("qzeros", qzeros, _WORD, [groups, words], qweight.device)

    def by_output(packed: Tensor) -> Tensor:
        # A word holds the four even outputs of its eight, then the four odd ones.
        return split_fields(packed, 4).unflatten(1, (words, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)

    return fit_kernels(Plain(by_output(qweight), scales.T, by_output(qzeros), None, 4, group_size))


def read_compressed_tensors(
    packed: Tensor,
    scale: Tensor,
    shape: Tensor | Sequence[int],
    zero_point: Tensor | None,
    g_idx: Tensor | None,
    bits: int,
    group_size: int | None,
) -> Plain:
    check_choice("bits", bits, BITS)
    sizes = shape.tolist() if isinstance(shape, Tensor) else shape
    if not isinstance(sizes, Sequence) or len(sizes) != 2 or any(type(size) is not int or size < 0 for size in sizes):
        raise ValueError(f"weight_shape is {sizes!r}; it must be two sizes, (N, K)")
    (out_features, in_features), per_word = sizes, 32 // bits
    group_size = _read_group_size(group_size, in_features)
    groups = group_count(in_features, group_size)
    name = f"weight_packed, for a weight_shape of {list(sizes)},"
    check_tensor(name, packed, _WORD, [out_features, ceil_div(in_features, per_word)])
    check_scales("weight_scale", scale, [out_features, groups], packed.device)

    # Values and zero points are signed, and both are stored plus the midpoint, which cancels in their difference.
    zeros = None
    if zero_point is not None:
        check_tensor("weight_zero_point", zero_point, _WORD, [ceil_div(out_features, per_word), groups], packed.device)
        zeros = split_fields(zero_point.T, bits).T[:out_features]
    plain = Plain(split_fields(packed, bits)[:, :in_features], scale, zeros, None, bits, group_size)
    return fit_kernels(_sort_by_group(plain, "weight_g_idx", g_idx))


def member_shape(shape: Any) -> Any:
    """The (N, K) in the `weight_shape` of a stack. What is none of its forms is left for the reader to refuse."""
    sizes = shape.tolist() if isinstance(shape, Tensor) else shape
    if isinstance(sizes, Sequence) and sizes and all(isinstance(each, Sequence) and each == sizes[0] for each in sizes):
        return sizes[0]
    return sizes[1:] if isinstance(sizes, Sequence) and len(sizes) == 3 else sizes


def read_mixed_dtypes(weight: Tensor, scale: Tensor) -> Plain:
    check_tensor("weight", weight, [torch.uint8], ["K", "N or N / 2"])
    check_scales("scale", scale, ["N"], weight.device)
    (in_features, columns), out_features = weight.shape, scale.shape[0]
    if out_features not in (columns, 2 * columns):
        raise ValueError(
            f"scale has shape [{out_features}]; for a weight of shape {list(weight.shape)} it must be "
            f"[{columns}] (8 bits) or [{2 * columns}] (4 bits)"
        )
    if out_features % 64 or in_features % 64:
        raise ValueError(f"weight has N = {out_features} and K = {in_features}; both must be multiples of 64")
    bits = 8 if out_features == columns else 4

    # The shape is nominal. Each 128 bytes hold 64 inputs of `ways` outputs, and a word holds what one of four lanes
    # gives to mma: `ways` even inputs, 8 apart, then their odd neighbours.
    ways = 16 // bits
    stored = split_fields(weight, bits).reshape(out_features // ways, in_features // 64, ways, 8 // ways, 4, 2, ways)
    codes = stored.permute(0, 2, 1, 3, 6, 4, 5).reshape(out_features, in_features)
    return Plain(codes, scale[:, None], None, None, bits, None)


def _read_group_size(group_size: int | None, in_features: int) -> int | None:
    if group_size is None:
        return None
    if type(group_size) is int:
        if group_size == -1 or (group_size >= in_features > 0 and group_size not in GROUP_SIZES):
            return None
        if group_size > 0 and group_size % 32 == 0:
            return group_size
    raise ValueError(
        f"group_size is {group_size!r}; it must be a multiple of 32, or for one group -1, None or at least "
        f"K = {in_features}"
    )


def _sort_by_group(plain: Plain, name: str, g_idx: Tensor | None) -> Plain:
    """Act-order scatters a group's inputs. The kernels want them side by side."""
    if g_idx is None:
        return plain
    in_features = plain.codes.shape[1]
    check_tensor(name, g_idx, INDICES, [in_features], plain.codes.device)
    check_range(name, g_idx, plain.scales.shape[1])
    if plain.group_size is None or g_idx.is_meta:
        return plain
    in_order = torch.arange(in_features, dtype=g_idx.dtype, device=g_idx.device) // plain.group_size
    if torch.equal(g_idx, in_order):
        return plain
    groups, permutation = g_idx.sort(stable=True)
    if not torch.equal(groups, in_order):
        counts = g_idx.bincount(minlength=plain.scales.shape[1])
        group = int((counts != in_order.bincount()).nonzero()[0])
        raise ValueError(
            f"{name} puts {int(counts[group])} inputs in group {group}; every group but the last must have "
            f"group_size = {plain.group_size}"
        )
    return plain._replace(codes=plain.codes.index_select(1, permutation), permutation=permutation)


def fit_kernels(plain: Plain) -> Plain:
    """The same weight with no needless zero points, in groups of a size that the kernels have."""
    if plain.zeros is not None and not plain.zeros.is_meta and (plain.zeros == 2 ** (plain.bits - 1)).all():
        plain = plain._replace(zeros=None)
    if plain.group_size is None or plain.group_size in GROUP_SIZES:
        return plain
    size = math.gcd(plain.group_size, 256)
    source = torch.arange(0, plain.codes.shape[-1], size, device=plain.codes.device) // plain.group_size
    zeros = None if plain.zeros is None else plain.zeros[..., source]
    return plain._replace(scales=plain.scales[..., source], zeros=zeros, group_size=size)
