"""Refusals that name the argument. Values are checked only where there are any: a meta tensor has none."""

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from tir_kernels.specs.formats import BITS, INTEGERS, NAMED, Format, format_of

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
USUAL_BITS = 4
# The default of these options is `...`, the format's usual value. None is taken: it means one group.
Bits = int | EllipsisType
GroupSize = int | EllipsisType | None


def check_choice(name: str, value: object, choices: Sequence[int | None]) -> None:
    if not (value is None or type(value) is int) or value not in choices:
        listed = ", ".join(map(str, choices))
        raise ValueError(f"{name} is {value!r}; it must be {'one of ' if len(choices) > 1 else ''}{listed}")


class Options(NamedTuple):
    """Those of `quantize`."""

    bits: int
    group_size: int | None
    symmetric: bool
    format: str | None

    @property
    def weight_format(self) -> Format:
        return format_of(self.format, self.bits)


def read_options(bits: Bits, group_size: GroupSize, symmetric: bool = True, format: str | None = None) -> Options:
    """Checks them, and fills in the format's usual `bits` and `group_size` where those were left out."""
    if format is not None and not (isinstance(format, str) and format in NAMED):
        raise ValueError(f"format is {format!r}; it must be {', '.join(map(repr, NAMED))}, or None for integers")
    form, whose = (INTEGERS[USUAL_BITS], "") if format is None else (NAMED[format], f", for format {format!r},")
    bits = form.bits if isinstance(bits, EllipsisType) else bits
    group_size = form.usual_group_size if isinstance(group_size, EllipsisType) else group_size
    check_choice(f"bits{whose}", bits, BITS if format is None else [form.bits])
    check_choice(f"group_size{whose}", group_size, form.group_sizes)
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric is {symmetric!r}; it must be True or False")
    if not (symmetric or form.allows_zero_points):
        raise ValueError(f"symmetric is False, but format {format!r} has no zero points")
    return Options(bits, group_size, symmetric, format)


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; it must be dense")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and size != wanted for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{', '.join(map(str, shape))}]")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}, with the codes")


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not (finite := tensor.isfinite()).all():
        raise ValueError(f"{name} holds {tensor[~finite][0].item()}; every value must be finite, not NaN or infinite")


def check_scales(name: str, scales: Tensor, shape: Sequence[int | str], device: torch.device) -> None:
    check_tensor(name, scales, FLOATS, shape, device)
    check_finite(name, scales)


def check_range(name: str, tensor: Tensor, limit: int) -> None:
    if tensor.numel() and not tensor.is_meta:
        for value in map(int, tensor.aminmax()):
            if not 0 <= value < limit:
                raise ValueError(f"{name} holds {value}; every value must be in the range 0 to {limit - 1}")
