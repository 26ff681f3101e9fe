"""The simulated Hopper that the `device` fixture uses."""

from dataclasses import dataclass, replace

from tests.simulator.target import Simulator
from tir_kernels import runtime
from tir_kernels.specs import CARDS


def is_specialized(kernel):
    """Whether it uses TMA and wgmma. The other sm_90a kernels are the sm_80 ones with an early start."""
    return getattr(kernel.config, "specialized", False)


@dataclass(frozen=True)
class Hopper(Simulator):
    def load(self, kernel, spec):
        """Most sm_80 kernels are built already. tests/schedules runs their sm_90a twins."""
        return super().load(kernel if is_specialized(kernel) else replace(kernel, arch="sm_80"), spec)


def small_hopper():
    """So few multiprocessors that small problems take the large tiles, and persistent loops wrap."""
    return runtime.using(Hopper(replace(CARDS["H200"], multiprocessors=2), "sm_90a"))
