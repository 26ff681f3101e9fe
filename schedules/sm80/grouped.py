"""The grouped quantized product takes the dense one's schedule, but starts its tiles in another order."""

from tvm.s_tir import Schedule

from tir_kernels.schedules.sm80 import quantized
from tir_kernels.specs import GemmConfig
from tir_kernels.specs.experts import GroupedQuantized


def schedule_quantized(sch: Schedule, spec: GroupedQuantized, config: GemmConfig) -> None:
    """Neighbouring slots often have one expert. Launched together, all but the first find its weights in L2."""
    quantized.schedule(sch, spec, config, config.group)
