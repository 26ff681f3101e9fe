"""Chooses a kernel, then finds, builds on a miss, and loads its module. It never imports TVM."""

from tir_kernels.runtime.dry_run import DryRun
from tir_kernels.runtime.launchers import Launcher, Module
from tir_kernels.runtime.plans import scratch, unplanned
from tir_kernels.runtime.selection import build_ahead, card_of, forget, select, target_of, using
from tir_kernels.runtime.targets import Target

__all__ = [
    "DryRun",
    "Launcher",
    "Module",
    "Target",
    "build_ahead",
    "card_of",
    "forget",
    "scratch",
    "select",
    "target_of",
    "unplanned",
    "using",
]
