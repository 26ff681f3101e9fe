"""Refusals that name the argument. Values are checked only where there are any: a meta tensor has none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tir_kernels.specs.products import BITS, GROUP_SIZES

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)


def check_choice(name: str, value: object, choices: Sequence[int | None]) -> None:
    if not (value is None or type(value) is int) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(str, choices))}")


def check_scheme(bits: int, group_size: int | None) -> None:
    check_choice("bits", bits, BITS)
    check_choice("group_size", group_size, GROUP_SIZES)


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
