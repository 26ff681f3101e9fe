"""The choice of a product's tile, by wave quantization. Sizes are (batches, M, N, K).

The card runs thread blocks in waves of one a multiprocessor, and a last wave that is nearly empty takes as long as a
full one. So large tiles, though more efficient, lose where they leave much of the card idle.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tir_kernels.kinds.fitting import cover
from tir_kernels.specs import Card, GemmConfig

TIMED_K = 4096  # the K at which the times here and in each `Tile` were measured
SHORTEST_PART = 512  # the least of K that is worth a thread block of its own
SUMMING_MICROSECONDS = 2.5  # microseconds, for the kernel that adds a split product's parts
# Rows that start in the middle of one of L2's sectors load slowly enough to bound a wave's time. These are the
# microseconds, at TIMED_K, for each row that a multiprocessor loads.
STRADDLING_BY_CP_ASYNC, STRADDLING_BY_TMA = 0.21, 0.145


class Tile(NamedTuple):
    config: GemmConfig
    wave: float  # microseconds for one block on each multiprocessor of an H100, at TIMED_K; only the ratios matter


def configs_of(tiles: Mapping[str, Tile]) -> dict[str, GemmConfig]:
    return {name: tile.config for name, tile in tiles.items()}


def gemm_parts(config: GemmConfig, sizes: tuple[int, ...], card: Card) -> int:
    """Into how many parts split-K cuts K: enough for two thread blocks on each multiprocessor."""
    batches, M, N, K = sizes
    tiles = batches * cover(M, config.rows) * cover(N, config.cols)
    return max(1, min(2 * card.multiprocessors // max(tiles, 1), K // SHORTEST_PART))


def soonest(tiles: Mapping[str, Tile], sizes: tuple[int, ...], card: Card, straddles: bool = False) -> str:
    """The name of the tile with the least estimated time. For `straddles`, see `gemm.straddles`."""
    batches, M, N, K = sizes

    def time(name: str) -> float:
        config, wave = tiles[name]
        parts = gemm_parts(config, sizes, card) if config.split else 1
        blocks = batches * cover(M, config.rows * config.cluster) * config.cluster * cover(N, config.cols) * parts
        at_timed_k = cover(blocks, card.multiprocessors) * wave
        if straddles:
            rows_loaded = (config.rows + config.cols / config.cluster) * blocks / card.multiprocessors
            per_row = STRADDLING_BY_TMA if config.specialized else STRADDLING_BY_CP_ASYNC
            at_timed_k = max(at_timed_k, per_row * rows_loaded)
        return at_timed_k * K / parts / TIMED_K + (SUMMING_MICROSECONDS if config.split else 0)

    return min(tiles, key=time)
