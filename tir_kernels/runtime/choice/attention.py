"""Moved to `tir_kernels.kinds`."""

from tir_kernels.kinds.attention import key_parts

__all__ = ["key_parts"]
