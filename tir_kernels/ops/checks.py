"""Checks of arguments. Each message names the argument, its value and what is accepted."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

PLAIN = (Tensor, torch.nn.Parameter)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (*FLOATS, torch.bool)}
LARGEST = 1e30  # the largest scale or cap. The kernels hold it as a float32, and need room to multiply it.
LONGEST = 2**29  # of any one dimension: sums and differences of positions then fit 32 bits


def tensor(name: str, x: Any, dtypes: Collection[torch.dtype], beside: Tensor | None = None) -> None:
    """`beside` is the operator's first tensor, whose device all others must share."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
    if type(x) not in PLAIN:
        subclass(name, x)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {' or '.join(map(str, dict.fromkeys(dtypes)))}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is a {'nested' if x.is_nested else x.layout} tensor; it must be a plain strided one")
    if beside is not None and x.device != beside.device:
        raise ValueError(f"{name} is on {x.device}; it must be on {beside.device}, with the other tensors")


def subclass(name: str, x: Tensor) -> None:
    if not is_understood(type(x)):
        raise TypeError(
            f"{name} is a {type(x).__name__}, a tensor subclass that changes what PyTorch's functions do; it must be a "
            "plain tensor. If its memory holds its values, pass its as_subclass(torch.Tensor)"
        )


def is_understood(tensor_type: Any) -> bool:
    """Whether a subclass behaves as a plain tensor, or else handles operators in `__torch_dispatch__`, as DTensor does.

    One that only overrides `__torch_function__` may keep something other than its values in its memory, such as
    quantized codes. It would not know our operators, so the kernels would read that memory as if it held the values.
    """
    function = getattr(tensor_type.__torch_function__, "__func__", tensor_type.__torch_function__)
    inherited: Any = Tensor.__torch_function__
    keeps_functions = function in (inherited.__func__, torch._C._disabled_torch_function_impl)
    return keeps_functions or tensor_type.__torch_dispatch__ is not Tensor.__torch_dispatch__


is_understood._dynamo_marked_constant = True  # type: ignore[attr-defined]  # torch.compile runs it, and does not trace it


def shape(name: str, x: Tensor, right: Any, wanted: str) -> None:
    if not right:
        raise bad_shape(name, x, wanted)


def bad_shape(name: str, x: Tensor, wanted: str) -> ValueError:
    return ValueError(f"{name} has shape {list(x.shape)}; it must {wanted}")


def broadcasts(name: str, x: Tensor, target: Sequence[int]) -> None:
    pairs = zip(reversed(x.shape), reversed(target), strict=False)
    if x.ndim > len(target) or not all(size == wanted or size == 1 for size, wanted in pairs):
        raise bad_shape(name, x, f"broadcast to {list(target)}")


def common_shape(name: str, x: Tensor, leading: Sequence[int], others: Sequence[int]) -> tuple[int, ...]:
    """What `leading`, some of the dimensions of x, and `others` broadcast to."""
    rank = max(len(leading), len(others))
    pairs = list(zip(*((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (leading, others)), strict=True))
    if not all(a == b or a == 1 or b == 1 for a, b in pairs):
        raise bad_shape(name, x, f"have leading dimensions that broadcast with {list(others)}")
    return tuple(b if a == 1 else a for a, b in pairs)


def number(name: str, x: Any) -> None:
    if isinstance(x, bool) or not isinstance(x, int | float | torch.SymInt | torch.SymFloat | Real):
        raise TypeError(f"{name} is {x!r}; it must be a real number")


def finite(name: str, x: Any) -> None:
    number(name, x)
    if not -LARGEST <= x <= LARGEST:
        raise ValueError(f"{name} is {x}; it must be finite, and within {LARGEST} of 0")


def natural(name: str, x: Any) -> Any:
    if isinstance(x, bool) or not isinstance(x, int | torch.SymInt | Integral):
        raise TypeError(f"{name} is {x!r}; it must be an integer")
    if x < 0:
        raise ValueError(f"{name} is {x}; it must be 0 or more")
    return x if isinstance(x, int | torch.SymInt) else int(x)


def choice(name: str, x: Any, options: Sequence[str | None]) -> None:
    if not (x is None or isinstance(x, str)) or x not in options:
        raise ValueError(f"{name} is {x!r}; it must be one of {', '.join(map(repr, options))}")


def lengths(names: str, *sizes: int) -> None:
    if max(sizes) > LONGEST:
        raise ValueError(f"{names} are {', '.join(map(str, sizes))}; each must be at most {LONGEST}")
