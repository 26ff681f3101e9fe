"""Moved to `tir_kernels.kinds`."""

from tir_kernels.kinds import choose
from tir_kernels.kinds import kernels_for as family

__all__ = ["choose", "family"]
