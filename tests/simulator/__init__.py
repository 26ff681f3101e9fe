"""Runs the scheduled GPU kernels on CPU tensors, and names a missing barrier or wait, or an access out of bounds.

with simulated(card=CARDS["A10"]): ...          # the `device` fixture does this, for an A100
with simulated(arch="sm_90a", multiprocessors=2): ...  # an H200 so small that persistent loops wrap
with simulated(mutate=lambda source: ...): ...  # a planted fault
with forced(GemmConfig(64, 64, 32)): ...        # on the simulator or a GPU
"""

from tests.simulator.emulator import Emulated, KernelFault
from tests.simulator.target import forced, simulated, source_of

__all__ = ["Emulated", "KernelFault", "forced", "simulated", "source_of"]
