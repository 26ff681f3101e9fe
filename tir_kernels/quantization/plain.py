"""A quantized weight as the mathematics has it, one code a byte. Every source and every saved form goes through it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.quantization.checks import check_range, check_scales, check_scheme, check_tensor


class Plain(NamedTuple):
    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]
    zeros: Tensor | None  # uint8 [N, G]; None stands for the midpoint, 2 ** (bits - 1)
    permutation: Tensor | None  # int32 [K]: column j of the codes multiplies input permutation[j]
    bits: int
    group_size: int | None


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def group_count(in_features: int, group_size: int | None) -> int:
    return 1 if group_size is None else ceil_div(in_features, group_size)


def split_groups(matrix: Tensor, group_size: int | None) -> Tensor:
    """[N, K] as [N, G, inputs of a group]. Zeros fill up a short group, and an empty one."""
    out_features, in_features = matrix.shape
    groups, length = group_count(in_features, group_size), group_size or max(in_features, 1)
    if missing := groups * length - in_features:
        matrix = F.pad(matrix, (0, missing))
    return matrix.reshape(out_features, groups, length)


def read_codes(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int | None) -> Plain:
    check_scheme(bits, group_size)
    check_tensor("codes", codes, [torch.uint8], ["N", "K"])
    check_range("codes", codes, 2**bits)
    shape = [codes.shape[0], group_count(codes.shape[1], group_size)]
    check_scales("scales", scales, shape, codes.device)
    if zeros is not None:
        check_tensor("zeros", zeros, [torch.uint8], shape, codes.device)
        check_range("zeros", zeros, 2**bits)
    return Plain(codes, scales, zeros, None, bits, group_size)


def dequantize(plain: Plain, dtype: torch.dtype) -> Tensor:
    # float32 holds the product of a code and a 16-bit scale exactly, so that result is rounded once.
    values = split_groups(plain.codes, plain.group_size).to(torch.promote_types(dtype, torch.float32))
    values -= 2 ** (plain.bits - 1) if plain.zeros is None else plain.zeros[..., None]
    values *= plain.scales[..., None]
    weight = values.flatten(1)[:, : plain.codes.shape[1]].to(dtype).contiguous()
    return weight if plain.permutation is None else weight.index_select(1, plain.permutation.argsort())
