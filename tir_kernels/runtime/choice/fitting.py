"""What the choices of all operators share."""

from typing import Any, TypeVar

from tir_kernels.specs import Card, Spec

AnyConfig = TypeVar("AnyConfig", bound=Any)


def cover(size: int, tile: int) -> int:
    return -(-size // tile)


def first_fit(spec: Spec, card: Card, *configs: AnyConfig, together: int = 1) -> AnyConfig:
    """The first of which `together` blocks fit in a multiprocessor's shared memory, or else of which one does."""
    for count in dict.fromkeys((together, 1)):
        for config in configs:
            if count * (config.shared_bytes(spec) + 1024) <= card.shared_bytes + 1024:  # CUDA keeps 1 KiB a block
                return config
    raise ValueError(f"no config of {spec} fits the shared memory of {card.name}")
