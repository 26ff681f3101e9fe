"""Attention's forward pass, and the kernel that merges the parts of split keys. Sizes are (B, H, Hkv, L, S)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tir_kernels.kinds.fitting import EITHER, cover, first_fit, fits_warpgroups
from tir_kernels.kinds.kind import (
    CPU_SCHEDULE,
    Backend,
    Block,
    Grid,
    Kind,
    Sizes,
    Space,
    Tuning,
    Workload,
    fixed,
    register,
)
from tir_kernels.specs import BYTES, Attention, AttentionConfig, Card, Merge, RowsConfig, Spec
from tir_kernels.specs.attention import AttentionFeatures

WIDEST = 256  # the widest head whose output stays in registers
SIZES = "B", "H", "Hkv", "L", "S"
PREFILL, SMALL_PREFILL, LARGE_PREFILL, DECODE = "prefill", "prefill, 64 rows", "prefill, 192 rows", "decode"


def mma_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    is_float32, widest = spec.dtype == "float32", spec.widest
    if widest > WIDEST:
        wide = AttentionConfig(64, 64, chunk=32 if is_float32 else 64)
        return {"any": first_fit(spec, card, wide, replace(wide, stream_q=True))}
    busy = is_float32 or spec.dropout or spec.softcap  # these need registers of their own
    if widest <= (64 if busy else 128) and not spec.dropout:
        rows, warps, together = 128, 4, 2
    elif widest <= 128:
        rows, warps, together = 64, 4, 2
    else:
        rows, warps, together = 128, 8, 1
    plain = not (busy or spec.mask)
    steps = [(32, 2), (32, 1), (16, 1)]  # keys a step and stages, the fastest first
    if not is_float32:
        steps = [(64, 2), (64, 1), *steps]
    if widest > 128 and plain:
        steps = [(128, 1), *steps]
    tiles = [AttentionConfig(rows, cols, warps, stages, hold_q=widest <= 64 and plain) for cols, stages in steps]
    tiles += [AttentionConfig(rows // 2, cols, warps // 2, stages) for cols, stages in steps]
    if together == 1:
        tiles.append(AttentionConfig(32, 16, 2, 1))
    configs = {PREFILL: first_fit(spec, card, *tiles, together=together)}
    if (configs[PREFILL].rows, warps) == (128, 4):
        configs[SMALL_PREFILL] = replace(configs[PREFILL], rows=64, stages=1, hold_q=plain)
    if not spec.dropout:  # its draws are tied to tiles of consecutive queries
        decode = (AttentionConfig(16, cols, 1, stages, split=True) for cols, stages in ((32, 3), (32, 2), (16, 2)))
        configs[DECODE] = first_fit(spec, card, *decode, together=2)
    return configs


def is_decoding(sizes: Sizes, card: Card) -> bool:
    """Whether there are so few queries that a key head's query heads should share a tile, and blocks share the keys."""
    B, H, _, L, S = sizes
    crowded = card.multiprocessors < B * H
    return (L <= 16 and (S > 256 or crowded)) or (L <= 64 and S > 1024 and not crowded)


def mma_regime(spec: Attention, sizes: Sizes, card: Card) -> str:
    """Tiles of 64 queries are an eighth slower than those of 128, unless these idle the card or pad much."""
    B, H, _, L, _ = sizes
    if is_decoding(sizes, card):
        return DECODE
    idles, pads = B * H * cover(L, 128) <= 1.5 * card.multiprocessors, 9 * cover(L, 64) < 16 * cover(L, 128)
    return SMALL_PREFILL if idles or pads else PREFILL


def key_parts(config: AttentionConfig, sizes: Sizes, card: Card) -> int:
    """Into how many parts the keys are split: enough for four blocks a multiprocessor, each with some steps to do."""
    B, H, Hkv, L, S = sizes
    tiles = B * Hkv * cover(L * (H // Hkv), config.rows)
    return max(1, min(4 * card.multiprocessors // tiles, cover(S, 256)))


def takes_wgmma(spec: AttentionFeatures) -> bool:
    return spec.dtype != "float32" and spec.widest <= WIDEST and spec.layout != "paged" and not spec.dropout


def hopper_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    if not takes_wgmma(spec):
        return {}
    tile, narrow = partial(AttentionConfig, specialized=True), spec.widest <= 64
    most = 64 if spec.value_dim > 128 else 96 if spec.mask_bytes and not narrow else 128  # for the registers' sake
    tiles = [
        tile(128, cols, 8, 3 if narrow else 2, outgoing=outgoing, ahead=ahead, turns=True)
        for cols in (128, 96, 64, 32)
        for ahead, outgoing in ((True, 2), (False, 2), (False, 1))
        if cols <= most
    ]
    configs = {PREFILL: first_fit(spec, card, *tiles), DECODE: mma_configs(spec, card)[DECODE]}
    if narrow and not (spec.mask or spec.softcap or spec.formula):
        # A third warpgroup has a product to run while two take exponentials.
        configs[LARGE_PREFILL] = tile(192, 128, 12, 3, ahead=True, turns=True)
    return configs


def hopper_regime(spec: Attention, sizes: Sizes, card: Card) -> str:
    B, H, _, L, _ = sizes
    if is_decoding(sizes, card):
        return DECODE
    # The rows that the busiest multiprocessor gets. Each takes a fifth less time in the larger tile.
    large, usual = (cover(B * H * cover(L, rows), card.multiprocessors) * rows for rows in (192, 128))
    return LARGE_PREFILL if large < 1.25 * usual else PREFILL


def companions(spec: Attention, configs: list[AttentionConfig], arch: str) -> list[Spec]:
    return [Merge(spec.dtype)] if any(config.split for config in configs) else []


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    return [Attention(dtype, dim, dim) for dim in head_dims]


def block(config: AttentionConfig, spec: Attention) -> Block:
    rows = config.rows / config.warps
    columns = config.cols + (config.chunk or spec.value_dim) + config.hold_q * spec.head_dim * BYTES[spec.dtype] / 4
    return Block(32 * config.warps, rows * columns / 32, rows, config.cols)


def grid(config: AttentionConfig, spec: Attention, sizes: Sizes, card: Card) -> Grid:
    B, H, Hkv, L, S = sizes
    parts = key_parts(config, sizes, card) if config.split else 1
    tiles = Hkv * cover(L * H // Hkv, config.rows) if config.split else H * cover(L, config.rows)
    blocks, steps = B * tiles * parts, cover(cover(S, config.cols), parts)
    return Grid(blocks, steps, B * H * L * S / (blocks * steps * config.rows * config.cols))


def mma_rule(config: AttentionConfig, spec: Attention) -> bool:
    _, held, warp_rows, _ = block(config, spec)
    return (
        warp_rows in (16, 32, 64)
        and held <= 192
        and (config.warps <= 4 and config.rows <= 64 and config.group == 8 if config.split else config.warps >= 2)
        and not (config.chunk and config.hold_q)
    )


def wgmma_rule(config: AttentionConfig, spec: Attention) -> bool:
    turns_are_possible = config.warps > 4 or not config.turns
    return config.rows == 16 * config.warps and fits_warpgroups(block(config, spec)) and turns_are_possible


def ragged(spec: AttentionFeatures) -> list[Workload]:
    """One has several tiles each way. The other has many keys, so that a split has parts."""
    return [Workload(spec, (2, 2, 1, 277, 341), causal=True), Workload(spec, (1, 6, 2, 3, 1099))]


def workloads(spec: AttentionFeatures, sizes: Sizes) -> list[Workload]:
    """Causality is a run-time argument, so one record has to serve attention with it and without."""
    matters = spec.layout in ("dense", "varlen") and sizes[3] > 16
    return [Workload(spec, sizes, causal) for causal in (EITHER if matters else (False,))]


def obstacle(spec: AttentionFeatures, sizes: Sizes) -> str | None:
    _, H, Hkv, _, _ = sizes
    if H % Hkv:
        raise ValueError(f"{spec} has {H} heads, which its {Hkv} key heads do not divide")
    if spec.dropout:
        return "no reference can check a kernel with dropout"
    return "only the program that defines a variant can build it" if spec.formula else None


def merge_configs(spec: Merge, card: Card) -> dict[str, RowsConfig]:
    """Split keys give many float32 parts of few rows, and `merge_attention` few parts of many."""
    return {"any": RowsConfig(1, 128, parts=16) if spec.part_dtype != spec.dtype else FEW_PARTS}


FEW_PARTS = RowsConfig(4, 128, parts=4)
CPU_SPACE = Space({"rows": (4, 8, 16, 32, 64), "cols": (16, 32, 64, 128)})
MMA_SPACE = Space(
    {
        "rows": (16, 32, 64, 128, 256),
        "cols": (16, 32, 64, 128),
        "warps": (1, 2, 4, 8),
        "stages": (1, 2, 3, 4),
        "hold_q": EITHER,
        "split": EITHER,
        "group": (8, 32),
    },
    mma_rule,
)
WGMMA_SPACE = Space(
    {
        "rows": (64, 128, 192),
        "cols": (64, 96, 128, 192),
        "warps": (4, 8, 12),
        "stages": (2, 3, 4),
        "ahead": EITHER,
        "turns": EITHER,
        "outgoing": (1, 2),
        "group": (8, 32),
    },
    wgmma_rule,
)
TUNING = Tuning(SIZES, block, grid, "tir_kernels.tuning.problems:attention", ragged, workloads, obstacle)

register(
    Kind(
        Attention,
        "tir_kernels.definitions.attention.forward:attention",
        cpu=Backend(CPU_SCHEDULE, fixed(AttentionConfig(32, 64, staged=True)), space=CPU_SPACE),
        sm_80=Backend("tir_kernels.schedules.sm80.attention:schedule", mma_configs, mma_regime, MMA_SPACE),
        sm_90a=Backend("tir_kernels.schedules.sm90.attention:schedule", hopper_configs, hopper_regime, WGMMA_SPACE),
        companions=companions,
        common=common,
        built_by_default=True,
        tuning=TUNING,
    )
)
register(
    Kind(
        Merge,
        "tir_kernels.definitions.attention.merge:merge",
        cpu=Backend(CPU_SCHEDULE, fixed(FEW_PARTS)),
        sm_80=Backend("tir_kernels.schedules.sm80.streams:schedule_in_rows", merge_configs),
        common=lambda dtype, head_dims, arch: [Merge(dtype, dtype)],
    )
)
