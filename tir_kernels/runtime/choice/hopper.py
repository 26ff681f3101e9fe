"""Configs for sm_90a. A spec that has none here takes its sm_80 kernels."""

from dataclasses import replace
from functools import partial

from tir_kernels.runtime.choice import attention, products
from tir_kernels.runtime.choice.fitting import cover, first_fit
from tir_kernels.runtime.choice.waves import Tile, configs_of, soonest
from tir_kernels.specs import (
    Attention,
    AttentionBackward,
    AttentionConfig,
    BackwardConfig,
    Card,
    Gemm,
    GemmConfig,
    QuantizedMatmul,
)

Sizes = tuple[int, ...]
wgmma = partial(GemmConfig, specialized=True)

GEMM_TILES = {
    "large": Tile(wgmma(128, 256, 64, 8, stages=4, outgoing=2, cluster=2), 36.5),
    "wide": Tile(wgmma(128, 192, 64, 8, stages=5), 28),
    "medium": Tile(wgmma(128, 128, 64, 8, stages=6, outgoing=2), 19.5),
    "small": Tile(wgmma(64, 128, 64, 4, stages=8, outgoing=2), 11),
    "tiny": Tile(wgmma(64, 32, 128, 4, stages=8), 6.5),
}
QUANTIZED_TILES = {
    "128 rows": Tile(wgmma(128, 128, 128, 1, 8, stages=4), 24.5),
    "64 rows": Tile(wgmma(64, 128, 128, 1, 8, slices=2), 15.5),
    "32 rows": Tile(wgmma(32, 64, 128, 1, 4, slices=4), 6.3),
    "16 rows": Tile(wgmma(16, 64, 128, 1, 4, slices=4, stages=4), 5.6),
}


def gemm_tiles(spec: Gemm, card: Card) -> dict[str, Tile]:
    return GEMM_TILES | {name: products.gemm_tiles(spec, card)[name] for name in ("skinny", "deep")}


def gemm_configs(spec: Gemm, card: Card) -> dict[str, GemmConfig]:
    return {} if spec.dtype == "float32" or spec != products.aligned(spec) else configs_of(gemm_tiles(spec, card))


def gemm_regime(spec: Gemm, sizes: Sizes, card: Card) -> str:
    if sizes[1] <= 32 and products.gemm_regime(spec, sizes, card) == "skinny":  # TMA pads rows slowly
        return "skinny"
    return soonest(gemm_tiles(spec, card), sizes, card, products.straddles(spec, sizes))


def quantized_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    streaming = products.quantized_configs(spec, card)
    configs = {name: streaming[name] for name in ("8 rows, narrow", "8 rows, wide", "16 rows, narrow")}
    for name, (tile, _) in QUANTIZED_TILES.items():
        configs[name] = first_fit(spec, card, *(replace(tile, stages=n) for n in range(tile.stages, 1, -1)))
    return configs


def quantized_regime(spec: QuantizedMatmul, sizes: Sizes, card: Card) -> str:
    older = products.quantized_regime(spec, sizes, card)
    return older if sizes[1] <= 8 or older == "16 rows, narrow" else soonest(QUANTIZED_TILES, sizes, card)


def takes_wgmma(spec: Attention | AttentionBackward) -> bool:
    widest = max(spec.head_dim, spec.value_dim)
    return spec.dtype != "float32" and widest <= attention.WIDEST and spec.layout != "paged" and not spec.dropout


def forward_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    if not takes_wgmma(spec):
        return {}
    tile, narrow = partial(AttentionConfig, specialized=True), max(spec.head_dim, spec.value_dim) <= 64
    most = 64 if spec.value_dim > 128 else 96 if spec.mask_bytes and not narrow else 128  # for the registers' sake
    tiles = [
        tile(128, cols, 8, 2 + narrow, outgoing=outgoing, ahead=ahead, turns=True)
        for cols in (128, 96, 64, 32)
        for ahead, outgoing in ((True, 2), (False, 2), (False, 1))
        if cols <= most
    ]
    configs = {"long": first_fit(spec, card, *tiles), "short": attention.forward_configs(spec, card)["short"]}
    if narrow and not (spec.mask or spec.softcap or spec.formula):  # a third group has work while two take exponentials
        configs["tall"] = tile(192, 128, 12, 3, ahead=True, turns=True)
    return configs


def forward_regime(spec: Attention, sizes: Sizes, card: Card) -> str:
    B, H, _, L, _ = sizes
    tall, long = (cover(B * H * cover(L, rows), card.multiprocessors) * rows for rows in (192, 128))
    return "short" if attention.is_short(sizes, card) else "tall" if tall < 1.25 * long else "long"


def backward_configs(spec: AttentionBackward, card: Card) -> dict[str, BackwardConfig]:
    if not takes_wgmma(spec) or spec.gradients == "mask" or spec.head_dim != spec.value_dim:
        return {}
    tile = partial(BackwardConfig, specialized=True)
    tiles = {
        64: [tile(128, 64, 8, stages=3, ahead=True), tile(128, 64, 8)],
        128: [tile(128, 64, 8, outgoing=2), tile(128, 64, 8)],
        256: [tile(64, 64, 4, 2)],
    }
    fitting = [each for each in tiles.get(spec.head_dim, []) if each.shared_bytes(spec) <= card.shared_bytes]
    return {"any": fitting[0]} if fitting else {}
