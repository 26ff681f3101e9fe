"""Moved to `tir_kernels.kinds`."""

from tir_kernels.kinds.fitting import cover

__all__ = ["cover"]
