"""Configs of attention. Sizes are (B, H, Hkv, L, S)."""

from dataclasses import replace

from tir_kernels.runtime.choice.fitting import cover, first_fit
from tir_kernels.specs import (
    CPU,
    Attention,
    AttentionBackward,
    AttentionConfig,
    BackwardConfig,
    Card,
    Merge,
    RowsConfig,
)

WIDEST = 256  # the widest head whose output stays in registers


def forward_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    if card == CPU:
        return {"any": AttentionConfig(32, 64, staged=True)}
    single, widest = spec.dtype == "float32", max(spec.head_dim, spec.value_dim)
    if widest > WIDEST:
        wide = AttentionConfig(64, 64, chunk=32 if single else 64)
        streamed = replace(wide, stream_q=True)
        return {"any": first_fit(spec, card, wide, streamed)}
    busy = single or spec.dropout or spec.softcap  # these need registers of their own
    if widest <= (64 if busy else 128) and not spec.dropout:
        rows, warps, together = 128, 4, 2
    elif widest <= 128:
        rows, warps, together = 64, 4, 2
    else:
        rows, warps, together = 128, 8, 1
    steps = [(64, 2), (64, 1), (32, 2), (32, 1), (16, 1)][2 * single :]
    plain = not (busy or spec.mask)
    hold_q = widest <= 64 and plain
    steps = [(128, 1)] * (widest > 128 and plain) + steps
    tiles = [AttentionConfig(rows, cols, warps, stages, hold_q) for cols, stages in steps]
    tiles += [AttentionConfig(rows // 2, cols, warps // 2, stages) for cols, stages in steps]
    tiles += [AttentionConfig(32, 16, 2, 1)] * (together == 1)
    configs = {"long": first_fit(spec, card, *tiles, together=together)}
    if (configs["long"].rows, warps) == (128, 4):
        configs["few"] = replace(configs["long"], rows=64, stages=1, hold_q=plain)
    if not spec.dropout:  # its draws are tied to tiles of consecutive queries
        short = (AttentionConfig(16, cols, 1, stages, split=True) for cols, stages in ((32, 3), (32, 2), (16, 2)))
        configs["short"] = first_fit(spec, card, *short, together=2)
    return configs


def is_short(sizes: tuple[int, ...], card: Card) -> bool:
    B, H, _, L, S = sizes
    crowded = card.multiprocessors < B * H
    return (L <= 16 and (S > 256 or crowded)) or (L <= 64 and S > 1024 and not crowded)


def forward_regime(spec: Attention, sizes: tuple[int, ...], card: Card) -> str:
    """Tiles of 64 queries are an eighth slower than those of 128, unless these idle the card or pad much."""
    B, H, _, L, _ = sizes
    few = B * H * cover(L, 128) <= 1.5 * card.multiprocessors or 9 * cover(L, 64) < 16 * cover(L, 128)
    return "short" if is_short(sizes, card) else "few" if few else "long"


def key_parts(config: AttentionConfig, sizes: tuple[int, ...], card: Card) -> int:
    """Into how many parts the keys are split: enough for four blocks a multiprocessor, each with some steps to do."""
    B, H, Hkv, L, S = sizes
    tiles = B * Hkv * cover(L * (H // Hkv), config.rows)
    return max(1, min(4 * card.multiprocessors // tiles, cover(S, 256)))


def backward_configs(spec: AttentionBackward, card: Card) -> dict[str, BackwardConfig]:
    if card == CPU:
        return {"any": BackwardConfig(32, 32, staged=True)}
    single, widest = spec.dtype == "float32", max(spec.head_dim, spec.value_dim)
    chunk = 32 if single else 64
    wide = [BackwardConfig(64, 32, 4, 2, chunk=chunk, columns=columns) for columns in (256, 128, 64)]
    wide += [BackwardConfig(32, 32, 2, 2, chunk=chunk, columns=64)]
    if spec.gradients == "mask":
        tiles = [BackwardConfig(64, 64), BackwardConfig(64, 32), BackwardConfig(64, 32, chunk=chunk)]
    elif widest > WIDEST:
        tiles = wide
    elif spec.gradients == "q":
        tiles = [BackwardConfig(rows, cols, rows // 16) for rows, cols in ((128, 64), (64, 64), (64, 32))] + wide
        tiles = [tile for tile in tiles if tile.cols == 32 or not (single or widest > 128)]
    elif widest > 128:
        tiles = [BackwardConfig(64, 64, 2, 4), BackwardConfig(64, 32, 4, 2), *wide]
    else:
        tiles = [BackwardConfig(rows, cols, rows // 16) for rows, cols in ((128, 64), (128, 32), (64, 32))] + wide
        tiles = tiles[single or spec.dropout or spec.softcap :]
        if widest <= 64 and not (spec.dropout or spec.softcap or spec.mask):
            tiles.insert(0, BackwardConfig(128, 32, 4, 1 + single))
        elif not (single or spec.dropout or spec.softcap or spec.mask):
            tiles.insert(0, BackwardConfig(128, 64, 4, 2))
    return {"any": first_fit(spec, card, *(tile for tile in tiles if divides(tile, spec)))}


def divides(config: BackwardConfig, spec: AttentionBackward) -> bool:
    """Whether every product's tile can be shared evenly among the warps."""
    widths = config.width(spec.head_dim), config.width(spec.value_dim)
    pieces = config.cols // 16 * (widths[0] // 16)
    shares_dq = spec.gradients != "qkv" or pieces % (config.warp_rows * config.warp_cols) == 0
    return shares_dq and all(width % (16 * config.warp_cols) == 0 for width in widths)


def merge_configs(spec: Merge, card: Card) -> dict[str, RowsConfig]:
    """Split keys give many float32 parts of few rows, and `merge_attention` few parts of many."""
    split = card != CPU and spec.part_dtype != spec.dtype
    return {"any": RowsConfig(1, 128, parts=16) if split else RowsConfig(4, 128, parts=4)}
