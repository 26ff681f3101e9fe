"""Moved to `tir_kernels.kinds`."""

from tir_kernels.kinds.quantized import dequantizer

__all__ = ["dequantizer"]
