"""Kernels of your own: define one, give it a schedule, and call it as a PyTorch operator. docs/tutorial.md shows how.

The names that a definition or a schedule uses import TVM when they are first looked up. So write `lang.zeros`, inside
the function, and a program whose kernels are built already runs without TVM.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tir_kernels.lang.tilings import Tiling, gemm_tiling, row_tiling

if TYPE_CHECKING:
    from tir_kernels.lang import steps
    from tir_kernels.lang.formulas import (
        ceil,
        cos,
        erf,
        exp,
        floor,
        gelu,
        log,
        maximum,
        minimum,
        relu,
        round,
        rsqrt,
        sigmoid,
        silu,
        sin,
        sqrt,
        tanh,
        where,
    )
    from tir_kernels.lang.operators import kernel
    from tir_kernels.lang.tiles import compute, count, grid, product, scan, zeros

__all__ = [
    "Tiling",
    "ceil",
    "compute",
    "cos",
    "count",
    "erf",
    "exp",
    "floor",
    "gelu",
    "gemm_tiling",
    "grid",
    "kernel",
    "log",
    "maximum",
    "minimum",
    "product",
    "relu",
    "round",
    "row_tiling",
    "rsqrt",
    "scan",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "steps",
    "tanh",
    "where",
    "zeros",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"tir_kernels.lang has no {name!r}; it has {', '.join(__all__)}")
    if name == "steps":
        return importlib.import_module("tir_kernels.lang.steps")
    if name == "kernel":  # it needs PyTorch, which a worker that only builds has not imported
        return importlib.import_module("tir_kernels.lang.operators").kernel
    modules = (importlib.import_module(f"tir_kernels.lang.{module}") for module in ("tiles", "formulas"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
