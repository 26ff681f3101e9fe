"""The grouped products take the dense ones' schedules, but for what their tiles can share."""

from tvm.s_tir import Schedule

from tir_kernels.schedules.sm90 import gemm, quantized
from tir_kernels.specs import GemmConfig
from tir_kernels.specs.experts import GroupedGemm, GroupedQuantized


def schedule(sch: Schedule, spec: GroupedGemm, config: GemmConfig) -> None:
    """Tiles one below the other may have different experts. Those side by side always have the same rows."""
    gemm.schedule(sch, spec, config, cluster_across=True)


def schedule_quantized(sch: Schedule, spec: GroupedQuantized, config: GemmConfig) -> None:
    """Neighbouring slots often have one expert. Launched together, all but the first find its weights in L2."""
    quantized.schedule(sch, spec, config, config.group)
