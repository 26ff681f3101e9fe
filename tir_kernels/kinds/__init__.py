"""One object for each kind of kernel: its definition, schedules, configs and search space. Plain Python.

The compiler, the runtime, the tuner and the commands ask this registry, and know no kind by name. Importing the
package registers the built-in kinds, through the same `register` that `tir_kernels.lang` calls for a user's.
"""

from tir_kernels.kinds import attention, attention_backward, experts, fp8_linear, gemm, quantized, scaled
from tir_kernels.kinds.choice import choose, kernels_for, space_of
from tir_kernels.kinds.kind import KINDS, Kind, kind_of

__all__ = [
    "KINDS",
    "Kind",
    "attention",
    "attention_backward",
    "choose",
    "experts",
    "fp8_linear",
    "gemm",
    "kernels_for",
    "kind_of",
    "quantized",
    "scaled",
    "space_of",
]
