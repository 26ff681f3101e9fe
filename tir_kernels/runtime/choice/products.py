"""Configs of the dense and the quantized products. Sizes are (batches, M, N, K)."""

from dataclasses import fields, replace
from functools import cache, partial

from tir_kernels.runtime.choice.fitting import first_fit
from tir_kernels.runtime.choice.waves import Tile, configs_of, soonest
from tir_kernels.specs import BYTES, CPU, Card, Dequantize, Gemm, GemmConfig, QuantizedMatmul


def aligned(spec: Gemm) -> Gemm:
    return replace(spec, a_dtype=None, b_dtype=None, a_alignment=16, b_alignment=16)


def needs_registers(spec: Gemm) -> bool:
    """cp.async neither casts nor moves fewer than 4 bytes."""
    return bool(spec.a_dtype or spec.b_dtype) or min(spec.a_alignment, spec.b_alignment) < 4


def is_worth_copying(sizes: tuple[int, ...], card: Card) -> bool:
    """An operand that is read this many times is better padded or cast once, ahead of the product."""
    return card != CPU and min(sizes[1:3]) >= 512


def straddles(spec: Gemm, sizes: tuple[int, ...]) -> bool:
    """Whether every other row of a compact 16-bit operand starts in the middle of 32 bytes."""
    _, M, N, K = sizes
    lengths = M if spec.a_transposed else K, N if spec.b_transposed else K
    return spec.dtype != "float32" and any(length % 16 == 8 for length in lengths)


@cache
def gemm_tiles(spec: Gemm, card: Card) -> dict[str, Tile]:
    line = 128 // BYTES[spec.dtype]  # so many of K fill a line of memory
    if needs_registers(spec):
        medium = GemmConfig(64, 128, line // 2, 2, 4, stages=2, through_registers=True)
        return {"medium": Tile(medium, 35), "deep": Tile(replace(medium, split=True), 40)}

    def fit(config: GemmConfig, wave: float) -> Tile:
        return Tile(first_fit(spec, card, config, replace(config, stages=config.stages - 1)), wave)

    single, square = spec.dtype == "float32", GemmConfig(64, 64, line, 2, 2, stages=4)
    tiles = {
        "medium": Tile(square, 15.3) if single else Tile(replace(square, cols=128), 22),
        "large": Tile(GemmConfig(128, 128, line // 2, 2, 2, stages=4 - single), 38),  # float32 spills less so
        "deep": Tile(replace(square, split=True), 22),
    }
    if spec == aligned(spec):
        tiles["skinny"] = fit(GemmConfig(16, 32, line, slices=4, stages=4), 4.4)
        tiles["huge"] = Tile(GemmConfig(128, 256, line, 2, 4), 71)
    if spec == aligned(spec) and not single:
        tiles["small"] = fit(GemmConfig(32, 64, line, 1, 2, slices=2, stages=4), 9.4)
        tiles["square"] = fit(GemmConfig(64, 64, line, 1, 2, slices=2, stages=4), 13.5)
    return {name: tile for name, tile in tiles.items() if tile.config.shared_bytes(spec) <= card.shared_bytes}


def gemm_configs(spec: Gemm, card: Card) -> dict[str, GemmConfig]:
    return {"any": GemmConfig(32, 64, 128, staged=True)} if card == CPU else configs_of(gemm_tiles(spec, card))


def gemm_regime(spec: Gemm, sizes: tuple[int, ...], card: Card) -> str:
    return soonest(gemm_tiles(spec, card), sizes, card, straddles(spec, sizes))


def dequantizer(spec: QuantizedMatmul) -> Dequantize:
    return Dequantize(**{field.name: getattr(spec, field.name) for field in fields(Dequantize)})


def is_worth_dequantizing(sizes: tuple[int, ...]) -> bool:
    return sizes[1] > 384


def quantized_config(
    spec: QuantizedMatmul, card: Card, rows: int, cols: int, warps: int, slices: int, stages: int
) -> GemmConfig:
    """With fewer slices or stages, if those asked for do not fit."""
    shrunk = ((slices, stages), (slices, 2), (slices // 2, stages), (slices // 2, 2), (slices // 4, 2))
    return first_fit(spec, card, *(GemmConfig(rows, cols, 128, 1, warps, s, n) for s, n in shrunk if s))


@cache
def quantized_tiles(spec: QuantizedMatmul, card: Card) -> dict[str, Tile]:
    fit = partial(quantized_config, spec, card)
    return {
        "16 rows, narrow": Tile(fit(16, 32, 1, 8, 3), 3.1),
        "16 rows, wide": Tile(fit(16, 64, 1, 4, 3), 4.5),
        "32 rows, narrow": Tile(fit(32, 64, 2, 4, 4), 7.3),
        "32 rows, wide": Tile(fit(32, 128, 2, 4, 3), 12.8),
        "48 rows": Tile(fit(48, 128, 4, 2, 4), 18),
        "64 rows": Tile(fit(64, 128, 4, 1, 4), 22.8),
    }


def quantized_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    if card == CPU:
        return {"any": GemmConfig(16, 32, 128)}
    fit = partial(quantized_config, spec, card)
    streaming = {"8 rows, narrow": fit(8, 32, 1, 8, 3), "8 rows, wide": fit(8, 32, 1, 4, 3)}
    return streaming | configs_of(quantized_tiles(spec, card))


def quantized_regime(spec: QuantizedMatmul, sizes: tuple[int, ...], card: Card) -> str:
    _, M, N, _ = sizes
    if M <= 8:
        return f"8 rows, {'narrow' if 40 * card.multiprocessors >= N else 'wide'}"
    return soonest(quantized_tiles(spec, card), sizes, card)
