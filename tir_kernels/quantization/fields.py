"""Codes side by side in wider integers, the first in the lowest bits."""

import torch
from torch import Tensor


def split_fields(packed: Tensor, bits: int) -> Tensor:
    """The codes in bytes or words, as uint8 along the last dimension. At 8 bits this may be a view."""
    octets = packed.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2)


def join_fields(codes: Tensor, bits: int) -> Tensor:
    """The bytes that hold the codes of the last dimension, which must fill them. At 8 bits: the codes themselves."""
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4
