"""Schedules for Hopper's instructions: TMA, mbarriers and wgmma. They run on compute capability 9.0 alone."""

from collections.abc import Callable
from typing import Any

from tvm.s_tir import Schedule

from tir_kernels.lowering import marks
from tir_kernels.schedules import sm80
from tir_kernels.schedules.sm90 import attention, gemm, quantized
from tir_kernels.specs import Config, Spec

SCHEDULES: dict[str, Callable[[Schedule, Any, Any], None]] = {
    "gemm": gemm.schedule,
    "quantized_matmul": quantized.schedule,
    "attention": attention.schedule,
    "attention_backward": attention.schedule_backward,
}


def schedule(sch: Schedule, spec: Spec, config: Config) -> None:
    """A kernel that only streams memory keeps its sm_80 schedule. Here it gains an early start."""
    if getattr(config, "specialized", False):
        SCHEDULES[spec.operator](sch, spec, config)
    else:
        sm80.schedule(sch, spec, config)
    sch.annotate(sch.get_loops("tile")[0], marks.EARLY, 1)
