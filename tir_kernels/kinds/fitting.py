"""Whether a config fits a multiprocessor."""

from typing import Any, TypeVar

from tir_kernels.kinds.kind import Block
from tir_kernels.specs import Card, Spec
from tir_kernels.specs.cards import KIB

AnyConfig = TypeVar("AnyConfig", bound=Any)

EITHER = (False, True)
RESERVED = KIB  # of a multiprocessor's shared memory, by CUDA, for each thread block
# By the consumers' threads: how many registers of each may hold sums, of those that the producer leaves to them.
HOPPER_SUMS = {128: 208, 256: 208, 384: 128, 512: 80}


def cover(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return -(-size // tile)


def first_fit(spec: Spec, card: Card, *configs: AnyConfig, together: int = 1) -> AnyConfig:
    """The first of which `together` blocks fit in a multiprocessor's shared memory, or else of which one does."""
    for count in dict.fromkeys((together, 1)):
        for config in configs:
            if count * (config.shared_bytes(spec) + RESERVED) <= card.shared_bytes + RESERVED:
                return config
    raise ValueError(f"no config of {spec} fits the shared memory of {card.name}")


def fits_warpgroups(block: Block) -> bool:
    return block.held <= HOPPER_SUMS.get(block.threads, 0)
