"""FP8, MXFP4 and NF4 weights as other libraries store them, read into the plain form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tir_kernels.quantization.checkpoints import fit_kernels
from tir_kernels.quantization.checks import FLOATS, check_finite, check_tensor
from tir_kernels.quantization.fields import split_fields
from tir_kernels.quantization.plain import Plain, ceil_div, matrix_axes, split_groups
from tir_kernels.quantization.values import check_codes, check_stored_scales
from tir_kernels.specs.formats import FP8, GROUP_SIZES, MXFP4, NF4

SMALLEST_GROUP, LARGEST_GROUP = min(filter(None, GROUP_SIZES)), max(filter(None, GROUP_SIZES))


def read_fp8(weight: Tensor, scale: Tensor, block: Sequence[int] | None) -> Plain:
    check_tensor("weight", weight, [torch.float8_e4m3fn], matrix_axes(weight))
    codes, (*stack, N, K) = weight.detach().view(torch.uint8), weight.shape
    check_codes("weight", codes, FP8)
    if isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
        scale = scale.float()
    check_tensor("scale", scale, FLOATS, ["any"] * getattr(scale, "ndim", 0), weight.device)
    check_finite("scale", scale)

    if block is None:
        by_weight = [stack, [*stack, 1], [*stack, 1, 1]]
        if scale.numel() == 1:
            scale = scale.reshape(())
        elif list(scale.shape) in (*by_weight, [*stack, N], [*stack, N, 1]):
            scale = scale.reshape(*stack, 1 if list(scale.shape) in by_weight else N, 1)
        else:
            raise ValueError(
                f"scale has shape {list(scale.shape)}; without `block` it must be one number for a weight, or one for "
                f"each row, as {[*stack, N, 1]}"
            )
        return Plain(codes, scale.expand(*stack, N, 1), None, None, FP8.bits, None, FP8.name)

    rows, columns = _sizes("block", block, "two positive sizes, such as (128, 128)", lengths=[2], least=1)
    if columns % SMALLEST_GROUP and columns < K:
        raise ValueError(f"block is {block!r}; its width must be a multiple of {SMALLEST_GROUP}, or at least K = {K}")
    name = f"scale, for blocks of {rows} x {columns},"
    check_tensor(name, scale, FLOATS, [*stack, ceil_div(N, rows), ceil_div(K, columns)])
    by_row = scale[..., torch.arange(N, device=scale.device) // rows, :]
    group_size = None if columns >= K > 0 and columns not in GROUP_SIZES else columns
    return fit_kernels(Plain(codes, by_row, None, None, FP8.bits, group_size, FP8.name))


def read_mxfp4(blocks: Tensor, scales: Tensor) -> Plain:
    size, stack = MXFP4.usual_group_size, ["E"] if getattr(blocks, "ndim", 0) > 3 else []
    check_tensor("blocks", blocks, [torch.uint8], [*stack, "N", f"K / {size}", size // 2])
    if isinstance(scales, Tensor) and scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    check_stored_scales("scales", scales, MXFP4, list(blocks.shape[:-1]), blocks.device)
    return Plain(split_fields(blocks.flatten(-2), MXFP4.bits), scales, None, None, MXFP4.bits, size, MXFP4.name)


def read_nf4(packed: Tensor, absmax: Tensor, shape: Tensor | Sequence[int], block_size: int) -> Plain:
    """bitsandbytes takes the weight as one long row, so a block may run on from one of our rows into the next."""
    *stack, N, K = _sizes("shape", shape, "(N, K), or (E, N, K) for a stack of experts", lengths=[2, 3], least=0)
    if type(block_size) is not int or block_size < 1 or block_size % SMALLEST_GROUP:
        raise ValueError(f"block_size is {block_size!r}; it must be a multiple of {SMALLEST_GROUP}")
    check_tensor("packed", packed, [torch.uint8], ["any"] * getattr(packed, "ndim", 0))
    rows = math.prod(stack) * N
    if packed.numel() != (wanted := ceil_div(rows * K, 2)):
        raise ValueError(f"packed has {packed.numel()} bytes; for a shape of {[*stack, N, K]} it must have {wanted}")
    if isinstance(absmax, Tensor) and [*absmax.shape[:-1]] == stack and N * K % block_size == 0:
        absmax = absmax.flatten()  # experts that were quantized one by one
    check_stored_scales("absmax", absmax, NF4, [ceil_div(rows * K, block_size)], packed.device)

    octets = packed.flatten()
    codes = torch.stack((octets >> 4, octets & 15), dim=-1).flatten()[: rows * K].view(*stack, N, K)
    size = math.gcd(block_size, K, LARGEST_GROUP)
    groups_are_whole = size >= SMALLEST_GROUP
    size = size if groups_are_whole else math.gcd(block_size, LARGEST_GROUP)
    row_starts = torch.arange(rows, device=packed.device).view(*stack, N, 1) * K
    starts = row_starts + torch.arange(0, K, size, device=packed.device)
    scales = absmax[starts // block_size]
    if groups_are_whole:
        return Plain(codes, scales, None, None, NF4.bits, size, NF4.name)

    # A group now lies in two blocks, and meets the second at another input in each row. It is held twice, once with
    # each block's scale, and with zeros in place of the other block's codes.
    groups, zero = split_groups(codes, size), NF4.values.index(0)
    offsets = torch.arange(size, device=packed.device)
    columns = torch.arange(0, K, size, device=packed.device)[:, None] + offsets
    in_first = offsets < (block_size - starts % block_size)[..., None]
    parts = [groups.masked_fill(~(inside & (columns < K)), zero).flatten(-2) for inside in (in_first, ~in_first)]
    both = torch.cat([scales, absmax[(starts // block_size + 1).clamp(max=len(absmax) - 1)]], -1)
    inputs = columns.flatten().clamp(max=K - 1).repeat(*stack, 2)
    return Plain(torch.cat(parts, -1), both, None, inputs, NF4.bits, size, NF4.name, inputs=K)


def _sizes(name: str, given: object, wanted: str, lengths: Sequence[int], least: int) -> Sequence[int]:
    sizes = given.tolist() if isinstance(given, Tensor) else given
    if not (
        isinstance(sizes, Sequence) and len(sizes) in lengths and all(type(x) is int and x >= least for x in sizes)
    ):
        raise ValueError(f"{name} is {sizes!r}; it must be {wanted}")
    return sizes
