"""Configs of the dense and the quantized products. Sizes are (batches, M, N, K)."""

from dataclasses import fields, replace

from tir_kernels.runtime.choice.fitting import cover, first_fit
from tir_kernels.specs import BYTES, CPU, Card, Dequantize, Gemm, GemmConfig, QuantizedMatmul

PIECE = 512  # the least of K that is worth a thread block of its own


def aligned(spec: Gemm) -> Gemm:
    return replace(spec, a_dtype=None, b_dtype=None, a_alignment=16, b_alignment=16)


def needs_registers(spec: Gemm) -> bool:
    """cp.async neither casts nor moves fewer than 4 bytes."""
    return bool(spec.a_dtype or spec.b_dtype) or min(spec.a_alignment, spec.b_alignment) < 4


def is_worth_copying(sizes: tuple[int, ...], card: Card) -> bool:
    """An operand that is read this many times is better padded or cast once, ahead of the product."""
    return card != CPU and min(sizes[1:3]) >= 512


def gemm_configs(spec: Gemm, card: Card) -> dict[str, GemmConfig]:
    if card == CPU:
        return {"any": GemmConfig(32, 64, 128, staged=True)}
    line = 128 // BYTES[spec.dtype]  # so many of K fill a line of memory
    if needs_registers(spec):
        medium = GemmConfig(64, 128, line // 2, 2, 4, stages=2, through_registers=True)
        return {"medium": medium, "deep": replace(medium, split=True)}
    return {
        "medium": GemmConfig(64, 128 if line == 64 else 64, line, 2, 2, stages=4),
        "large": GemmConfig(128, 128, line // 2, 2, 2, stages=4),
        "skinny": first_fit(spec, card, *(GemmConfig(16, 32, line, slices=4, stages=n) for n in (4, 3))),
        "deep": GemmConfig(64, 64, line, 2, 2, stages=4, split=True),
    }


def gemm_regime(spec: Gemm, sizes: tuple[int, ...], card: Card) -> str:
    batches, M, N, K = sizes

    def blocks(rows: int, cols: int) -> float:
        """For each multiprocessor."""
        return batches * cover(M, rows) * cover(N, cols) / card.multiprocessors

    if M <= 32 and spec == aligned(spec) and (blocks(16, 32) >= 0.5 or K < 4 * PIECE):
        return "skinny"
    if blocks(64, 128) < 0.5 and K >= 2 * PIECE:
        return "deep"
    return "large" if M > 64 and blocks(128, 128) >= 0.9 else "medium"


def gemm_parts(config: GemmConfig, sizes: tuple[int, ...], card: Card) -> int:
    """Into how many parts a split product cuts K: enough for two blocks a multiprocessor."""
    batches, M, N, K = sizes
    tiles = batches * cover(M, config.rows) * cover(N, config.cols)
    return max(1, min(2 * card.multiprocessors // tiles, K // PIECE))


def dequantizer(spec: QuantizedMatmul) -> Dequantize:
    return Dequantize(**{field.name: getattr(spec, field.name) for field in fields(Dequantize)})


def is_worth_dequantizing(sizes: tuple[int, ...]) -> bool:
    return sizes[1] > 384


def quantized_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    if card == CPU:
        return {"any": GemmConfig(16, 32, 128)}

    def fit(rows: int, cols: int, warps: int, slices: int, stages: int) -> GemmConfig:
        shrunk = ((slices, stages), (slices, 2), (slices // 2, stages), (slices // 2, 2), (slices // 4, 2))
        return first_fit(spec, card, *(GemmConfig(rows, cols, 128, 1, warps, s, n) for s, n in shrunk if s))

    return {
        "8 rows, narrow": fit(8, 32, 1, 8, 3),
        "8 rows, wide": fit(8, 32, 1, 4, 3),
        "16 rows, narrow": fit(16, 32, 1, 8, 3),
        "16 rows, wide": fit(16, 64, 1, 4, 3),
        "64 rows, narrow": fit(32, 64, 2, 4, 4),
        "64 rows, wide": fit(64, 128, 4, 2, 4),
    }


def quantized_regime(spec: QuantizedMatmul, sizes: tuple[int, ...], card: Card) -> str:
    _, M, N, _ = sizes
    rows = 8 if M <= 8 else 16 if M <= 16 else 64
    return f"{rows} rows, {'narrow' if N * cover(M, 64) <= 40 * card.multiprocessors else 'wide'}"
