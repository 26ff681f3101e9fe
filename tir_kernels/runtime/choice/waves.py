"""Moved to `tir_kernels.kinds`."""

from tir_kernels.kinds.waves import gemm_parts

__all__ = ["gemm_parts"]
