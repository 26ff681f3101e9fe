"""Schedules for Ampere's instructions: cp.async, ldmatrix and mma. They run on every later card."""

from collections.abc import Callable
from typing import Any

from tvm.s_tir import Schedule

from tir_kernels.schedules.sm80 import attention, gemm, quantized, streams
from tir_kernels.specs import Config, Spec

SCHEDULES: dict[str, Callable[[Schedule, Any, Any], None]] = {
    "gemm": gemm.schedule,
    "quantized_matmul": quantized.schedule,
    "dequantize": quantized.schedule_dequantize,
    "attention": attention.schedule,
    "attention_backward": attention.schedule_backward,
    "row_statistics": streams.schedule_in_fragments,
    "query_gradient": streams.schedule_in_fragments,
    "merge": streams.schedule_in_rows,
    "sum_parts": streams.schedule_in_rows,
}


def schedule(sch: Schedule, spec: Spec, config: Config) -> None:
    if getattr(config, "specialized", False):
        raise ValueError("specialized warps need sm_90a")
    SCHEDULES[spec.operator](sch, spec, config)
