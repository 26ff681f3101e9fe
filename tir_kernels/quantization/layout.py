"""To and from the kernels' layout.

`specs.packing.locate` only reorders the digits of n and k, so it is one permutation of a view, with no index tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.quantization.fields import join_fields, split_fields
from tir_kernels.quantization.plain import Plain, ceil_div, group_count
from tir_kernels.quantization.values import scales_dtype
from tir_kernels.specs.formats import Format, format_of
from tir_kernels.specs.packing import TILE_OUTPUTS, TILE_WORDS, tile_depth

# The digits of n, then those of k, most significant first; and the same digits in the order of the stored address.
_PLAIN = ("n_tile", "n_half", "n_lane", "k_tile", "k_half", "k_field", "k_lane", "k_odd")
_STORED = ("k_tile", "n_tile", "n_lane", "k_lane", "k_half", "n_half", "k_odd", "k_field")
_STORED_IN_ORDER = (*_STORED[:-2], "k_field", "k_odd")

TENSORS = ("words", "scales", "zeros", "permutation")


class Packed(NamedTuple):
    """For a stack of weights, each tensor has a leading axis [E]."""

    words: Tensor  # int32, as `specs.packing` says
    scales: Tensor  # [G, N padded to whole tiles]
    zeros: Tensor | None  # uint8, as the scales
    permutation: Tensor | None  # as in `Plain`
    out_features: int
    in_features: int
    bits: int
    group_size: int | None
    format: str | None = None

    @property
    def weight_format(self) -> Format:
        return format_of(self.format, self.bits)

    def tensors(self) -> dict[str, Any]:
        """Those of `TENSORS` that this weight has."""
        return {name: getattr(self, name) for name in TENSORS if getattr(self, name) is not None}

    def map(self, function: Callable[[Any], Any]) -> "Packed":
        return self._replace(**{name: function(tensor) for name, tensor in self.tensors().items()})

    def to(self, device: torch.device | str | int, copy: bool = False) -> "Packed":
        return self.map(lambda tensor: tensor.to(device, copy=copy))


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class would slow the start of every program."""
    return hasattr(tensor, "device_mesh")


def blank(
    out_features: int,
    in_features: int,
    form: Format,
    group_size: int | None,
    device: torch.device | str | int | None,
    dtype: torch.dtype,
    stack: Sequence[int] = (),
) -> Packed:
    """A weight of zeros."""
    n_tiles, k_tiles = ceil_div(out_features, TILE_OUTPUTS), ceil_div(in_features, tile_depth(form.bits))
    words = torch.zeros(*stack, k_tiles, n_tiles * TILE_WORDS, dtype=torch.int32, device=device)
    groups = group_count(in_features, group_size)
    scales = words.new_zeros(*stack, groups, n_tiles * TILE_OUTPUTS, dtype=scales_dtype(form, dtype))
    return Packed(words, scales, None, None, out_features, in_features, form.bits, group_size, form.name)


def pack(plain: Plain) -> Packed:
    """The result shares no memory with `plain`."""
    codes, bits = _swap_codes(plain.codes, plain.weight_format), plain.bits
    *stack, out_features, columns = codes.shape
    packed = blank(
        out_features, columns, plain.weight_format, plain.group_size, codes.device, plain.scales.dtype, stack
    )

    padding = (0, -columns % tile_depth(bits), 0, -out_features % TILE_OUTPUTS)
    digits = _reorder(F.pad(codes, padding) if any(padding) else codes, _PLAIN, _stored(packed), packed)
    octets = join_fields(digits, bits)
    packed.words.unsqueeze(-1).view(torch.uint8).view(octets.shape).copy_(octets)
    if places := _scattered_places(packed):
        packed = packed._replace(words=_move_bits(packed.words, range(16), places))

    packed.scales[..., :out_features] = plain.scales.detach().mT
    if plain.zeros is not None:
        zeros = torch.zeros_like(packed.scales, dtype=torch.uint8)
        zeros[..., :out_features] = plain.zeros.mT
        packed = packed._replace(zeros=zeros)
    if plain.permutation is not None:
        packed = packed._replace(permutation=plain.permutation.to(torch.int32, copy=True))
    return packed._replace(in_features=plain.shape[-1])


def unpack(packed: Packed) -> Plain:
    """The result may hold views of `packed`. A sharded weight is gathered, so all its ranks must make this call."""
    packed = packed.map(lambda tensor: tensor.full_tensor() if is_distributed(tensor) else tensor)
    outputs = slice(packed.out_features)
    places = _scattered_places(packed)
    words = _move_bits(packed.words, places, range(16)) if places else packed.words
    digits = _reorder(split_fields(words, packed.bits), _stored(packed), _PLAIN, packed)
    columns = packed.in_features if packed.permutation is None else packed.permutation.shape[-1]
    codes = digits.flatten(_PLAIN.index("k_tile") - len(_PLAIN)).flatten(packed.words.ndim - 2, -2)[
        ..., outputs, :columns
    ]
    codes = _swap_codes(codes, packed.weight_format)
    zeros = None if packed.zeros is None else packed.zeros.mT[..., outputs, :]
    scales, inputs = packed.scales.mT[..., outputs, :], None if columns == packed.in_features else packed.in_features
    return Plain(codes, scales, zeros, packed.permutation, packed.bits, packed.group_size, packed.format, inputs)


def _swap_codes(codes: Tensor, form: Format) -> Tensor:
    """Its own inverse."""
    for one, other in form.swapped_codes:
        codes = torch.where((codes == one) | (codes == other), codes ^ (one ^ other), codes)
    return codes


def _scattered_places(packed: Packed) -> list[int]:
    return [place for code in packed.weight_format.scattered_bits or () for place in code]


def _move_bits(words: Tensor, sources: Sequence[int], targets: Sequence[int]) -> Tensor:
    """Within each half of every word. The bits that go equally far move together."""
    masks: dict[int, int] = defaultdict(int)
    for source, target in zip(sources, targets, strict=True):
        masks[target - source] |= 0x10001 << target
    moved = torch.zeros_like(words)
    for distance, mask in masks.items():
        shifted = words << distance if distance >= 0 else words >> -distance
        moved |= shifted.bitwise_and_(mask - 2**32 if mask >= 2**31 else mask)  # as a signed word
    return moved


def _stored(packed: Packed) -> tuple[str, ...]:
    return _STORED_IN_ORDER if packed.weight_format.codes_in_order else _STORED


def _reorder(codes: Tensor, source: tuple[str, ...], target: tuple[str, ...], packed: Packed) -> Tensor:
    sizes = {
        "n_tile": packed.words.shape[-1] // TILE_WORDS,
        "n_half": 2,
        "n_lane": 8,
        "k_tile": packed.words.shape[-2],
        "k_half": 2,
        "k_field": 16 // packed.bits,
        "k_lane": 4,
        "k_odd": 2,
    }
    stack = packed.words.shape[:-2]
    digits = codes.reshape([*stack, *(sizes[digit] for digit in source)])
    return digits.permute([*range(len(stack)), *(len(stack) + source.index(digit) for digit in target)]).contiguous()
