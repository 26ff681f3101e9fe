"""Whether a config fits a multiprocessor."""

from dataclasses import replace
from typing import Any, TypeVar

from tir_kernels.kinds.kind import Block
from tir_kernels.specs import Card, GemmConfig, Spec
from tir_kernels.specs.cards import KIB

AnyConfig = TypeVar("AnyConfig", bound=Any)

EITHER = (False, True)
RESERVED = KIB  # of a multiprocessor's shared memory, by CUDA, for each thread block
# Under warp specialization, by the number of consumer threads: how many registers of each may hold accumulators. The
# more threads share the register file, the fewer each gets, and some of those go on addresses.
ACCUMULATOR_REGISTERS = {128: 208, 256: 208, 384: 128, 512: 80}


def cover(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return -(-size // tile)


def first_fit(spec: Spec, card: Card, *configs: AnyConfig, together: int = 1) -> AnyConfig:
    """The first config of which `together` thread blocks fit in a multiprocessor's shared memory.

    If there is none, the first of which a single thread block fits.
    """
    for count in dict.fromkeys((together, 1)):
        for config in configs:
            if count * (config.shared_bytes(spec) + RESERVED) <= card.shared_bytes + RESERVED:
                return config
    raise ValueError(f"no config of {spec} fits the shared memory of {card.name}")


def with_fewer_stages(spec: Spec, card: Card, config: GemmConfig) -> GemmConfig:
    """The config with as many of its stages as fit the shared memory, and at least two."""
    return first_fit(spec, card, *(replace(config, stages=n) for n in range(config.stages, 1, -1)))


def fits_warpgroups(block: Block) -> bool:
    return block.held <= ACCUMULATOR_REGISTERS.get(block.threads, 0)
