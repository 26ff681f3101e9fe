"""A product takes the tile whose waves of thread blocks end soonest. Sizes are (batches, M, N, K)."""

from collections.abc import Mapping
from typing import NamedTuple

from tir_kernels.kinds.fitting import cover
from tir_kernels.specs import Card, GemmConfig

PIECE = 512  # the least of K that is worth a thread block of its own
SUMMING = 2.5  # microseconds, for the kernel that adds a split product's parts
# Where rows straddle L2's sectors: a full wave's least time for each row that a block loads, by cp.async and by TMA.
STRADDLING = 0.21, 0.17


class Tile(NamedTuple):
    config: GemmConfig
    wave: float  # microseconds for one block on each multiprocessor of an H100, at K = 4096; only the ratios matter


def configs_of(tiles: Mapping[str, Tile]) -> dict[str, GemmConfig]:
    return {name: tile.config for name, tile in tiles.items()}


def gemm_parts(config: GemmConfig, sizes: tuple[int, ...], card: Card) -> int:
    """Into how many parts a split product cuts K: enough for two blocks a multiprocessor."""
    batches, M, N, K = sizes
    tiles = batches * cover(M, config.rows) * cover(N, config.cols)
    return max(1, min(2 * card.multiprocessors // max(tiles, 1), K // PIECE))


def soonest(tiles: Mapping[str, Tile], sizes: tuple[int, ...], card: Card, straddles: bool = False) -> str:
    batches, M, N, K = sizes

    def time(name: str) -> float:
        config, wave = tiles[name]
        parts = gemm_parts(config, sizes, card) if config.split else 1
        blocks = batches * cover(M, config.rows * config.cluster) * config.cluster * cover(N, config.cols) * parts
        loaded = (config.rows + config.cols / config.cluster) * blocks / card.multiprocessors
        loading = straddles * STRADDLING[config.specialized] * loaded
        return max(cover(blocks, card.multiprocessors) * wave, loading) * K / parts / 4096 + SUMMING * config.split

    return min(tiles, key=time)
