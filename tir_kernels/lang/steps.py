"""The steps from which a schedule is written. Each takes TVM's `Schedule`, on which any primitive may be used too."""

from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import Blocks, place_buffers
from tir_kernels.schedules.sm80.steps import elementwise, multiply
from tir_kernels.schedules.sm90.steps import elementwise as elementwise_by_tma
from tir_kernels.schedules.sm90.steps import load_by_tma
from tir_kernels.schedules.sm90.steps import multiply as multiply_by_wgmma
from tir_kernels.schedules.threads import Warps, launch

__all__ = [
    "Blocks",
    "Warps",
    "copy_in",
    "elementwise",
    "elementwise_by_tma",
    "launch",
    "load_by_tma",
    "multiply",
    "multiply_by_wgmma",
    "pipeline",
    "place_buffers",
]
