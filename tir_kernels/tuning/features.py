"""What the cost model sees of a candidate: its config, and what that asks of the card at the task's sizes."""

import math
from dataclasses import astuple
from typing import Any

from tir_kernels.kinds.kind import Sizes, tuning_of
from tir_kernels.specs import BYTES, Card, Kernel

REGISTERS = 65536  # of a multiprocessor, on every card since Kepler
OTHER_REGISTERS = 56  # registers of a thread that go on addresses and on operands in flight, roughly


def features(kernel: Kernel, sizes: Sizes, card: Card) -> list[float]:
    """One row for the cost model. Most of it is relative to the card and the sizes, so that shapes teach each other."""
    config: Any = kernel.config
    tuning = tuning_of(kernel.spec)
    block, grid = tuning.block(config, kernel.spec), tuning.grid(config, kernel.spec, sizes, card)
    shared, registers = config.shared_bytes(kernel.spec), block.held + OTHER_REGISTERS
    resident = max(min(card.shared_bytes // shared, REGISTERS // (block.threads * min(registers, 255))), 1)
    load = grid.blocks / card.multiprocessors
    balance, last_wave = load / math.ceil(load), load / resident / math.ceil(load / resident)
    active = min(resident, load)
    return [
        *(float(value) for value in astuple(config) if isinstance(value, int)),
        *block,
        *grid,
        shared,
        resident,
        load,
        balance * grid.useful,
        last_wave,
        active * block.threads / 32,  # warps that can hide each other's latency
        active * shared * (config.stages - 1) / config.stages,  # bytes on their way from memory
        1 / config.rows + 1 / config.cols,  # traffic from L2, for each multiplication
        1 / block.warp_rows + 1 / block.warp_cols,  # and from shared memory
        config.stages / grid.steps,  # the share of filling the pipeline
        BYTES[kernel.spec.dtype],
        getattr(kernel.spec, "head_dim", 0),
        *sizes,
    ]
