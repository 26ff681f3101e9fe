"""Attention's backward pass, and the small kernels before and after it. Sizes are (B, H, Hkv, L, S)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tir_kernels.kinds import attention, block_sparse
from tir_kernels.kinds.fitting import EITHER, cover, first_fit, fits_warpgroups
from tir_kernels.kinds.kind import CPU_SCHEDULE, Backend, Block, Grid, Kind, Sizes, Space, fixed, helper, register
from tir_kernels.specs import (
    BYTES,
    AttentionBackward,
    BackwardConfig,
    Card,
    QueryGradient,
    RowsConfig,
    RowStatistics,
    Spec,
)
from tir_kernels.specs.attention import WIDEST_IN_ONE_WARP

BY_KEY_HEAD, BY_QUERY_HEAD = "by key head", "by query head"


def mma_configs(spec: AttentionBackward, card: Card) -> dict[str, BackwardConfig]:
    is_float32, widest = spec.dtype == "float32", spec.widest
    chunk = 32 if is_float32 else 64
    wide = [BackwardConfig(64, 32, 4, 2, chunk=chunk, columns=columns) for columns in (256, 128, 64)]
    wide += [BackwardConfig(32, 32, 2, 2, chunk=chunk, columns=64)]
    if spec.gradients == "mask":
        tiles = [BackwardConfig(64, 64), BackwardConfig(64, 32), BackwardConfig(64, 32, chunk=chunk)]
    elif widest > WIDEST_IN_ONE_WARP:
        tiles = wide
    elif spec.gradients == "q":
        tiles = [BackwardConfig(rows, cols, rows // 16) for rows, cols in ((128, 64), (64, 64), (64, 32))] + wide
        tiles = [tile for tile in tiles if tile.cols == 32 or not (is_float32 or widest > 128)]
    elif widest > 128:
        tiles = [BackwardConfig(64, 64, 2, 4), BackwardConfig(64, 32, 4, 2), *wide]
    else:
        tiles = [BackwardConfig(128, 32, 8), BackwardConfig(64, 32, 4), *wide]
        if not (is_float32 or spec.dropout or spec.softcap):  # these need registers of their own
            tiles.insert(0, BackwardConfig(128, 64, 8))
        if widest <= 64 and not (spec.dropout or spec.softcap or spec.mask):
            tiles.insert(0, BackwardConfig(128, 32, 4, 2 if is_float32 else 1))
        elif not (is_float32 or spec.dropout or spec.softcap or spec.mask):
            tiles.insert(0, BackwardConfig(128, 64, 4, 2))
    return by_heads(spec, first_fit(spec, card, *(tile for tile in tiles if divides(tile, spec))))


def divides(config: BackwardConfig, spec: AttentionBackward) -> bool:
    """Whether every product's tile can be shared evenly among the warps."""
    widths = config.width(spec.head_dim), config.width(spec.value_dim)
    pieces = config.cols // 16 * (widths[0] // 16)
    shares_dq = not spec.adds_dq or pieces % (config.warp_rows * config.warp_cols) == 0
    return shares_dq and all(width % (16 * config.warp_cols) == 0 for width in widths)


def by_heads(spec: AttentionBackward, config: BackwardConfig) -> dict[str, BackwardConfig]:
    """A kernel that adds to dq in no fixed order may as well do so for dk and dv."""
    return {BY_KEY_HEAD: config} | ({BY_QUERY_HEAD: replace(config, split=True, group=4)} if spec.adds_dq else {})


def regime(spec: AttentionBackward, sizes: Sizes, card: Card) -> str:
    """Grouped heads are taken apart if the key heads alone would idle the card, or a group would not stay in L2."""
    B, H, Hkv, L, S = sizes
    idles, is_long = B * Hkv * cover(S, 128) < 2 * card.multiprocessors, min(L, S) > 4096
    return BY_QUERY_HEAD if Hkv < H and (idles or is_long) else BY_KEY_HEAD


def is_split_up(spec: AttentionBackward) -> bool:
    """Heads of 192 are too wide for a warpgroup to hold dk, dv and its share of dq, but not for it to hold two.

    Tiles of 64 keys would hold all three, but pass P and dS through shared memory. Two kernels are faster.
    """
    is_plain = spec.dtype != "float32" and not (spec.mask or spec.softcap or spec.dropout or spec.formula)
    is_plain = is_plain and not (spec.score_mod or spec.is_sparse)
    return is_plain and spec.head_dim == 192 and spec.value_dim in (128, 192)


def passes(spec: AttentionBackward, arch: str) -> tuple[str, ...]:
    """The gradients of each kernel, where all three are wanted."""
    if arch != "sm_90a" or not is_split_up(spec):
        return ("qkv",)
    return ("q", "kv") if spec.value_dim == 128 else ("qk", "v")


def hopper_configs(spec: AttentionBackward, card: Card) -> dict[str, BackwardConfig]:
    if spec.dtype == "float32" or spec.widest > WIDEST_IN_ONE_WARP or spec.gradients == "mask":
        return {}
    # Two warpgroups share dq's columns, and each needs at least 32.
    tile = partial(BackwardConfig, specialized=True, padded=spec.head_dim == 32)
    if spec.widest <= 96:
        tiles = [tile(128, 64, 8, stages=3, ahead=True), tile(128, 64, 8)]
    elif spec.widest <= 128 or (is_split_up(spec) and spec.gradients in ("qk", "v")):
        tiles = [tile(128, 64, 8, outgoing=2), tile(128, 64, 8)]
    elif is_split_up(spec) and spec.gradients in passes(spec, "sm_90a"):
        tiles = [tile(128, 96, 8) if spec.gradients == "q" else tile(128, 48, 8, stages=3)]
    else:
        tiles = [tile(64, 64, 4, 2)]
    fitting = [each for each in tiles if each.shared_bytes(spec) <= card.shared_bytes]
    return by_heads(spec, fitting[0]) if fitting else {}


def companions(spec: AttentionBackward, configs: list[BackwardConfig], arch: str) -> list[Spec]:
    in_its_place = [replace(spec, gradients=names) for names in passes(spec, arch) if spec.gradients == "qkv" != names]
    return ([*in_its_place, QueryGradient(spec.dtype)] if spec.adds_dq else []) + block_sparse.companions(spec, arch)


def on_gpu(spec: AttentionBackward, listed: Sequence[Spec]) -> list[Spec]:
    """Where the device that made the list took two kernels for all three gradients, another may take one."""
    if spec.gradients == "qk" or (spec.gradients == "kv" and replace(spec, gradients="q") in listed):
        return [replace(spec, gradients="qkv")]
    return []


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    """All that a training step launches, the forward pass included."""
    gradients = ("q", "kv") if arch == "cpu" else ("qkv",)
    backward = [AttentionBackward(dtype, dim, dim, gradients=names) for dim in head_dims for names in gradients]
    return [*attention.common(dtype, head_dims, arch), *backward, RowStatistics(dtype)]


def block(config: BackwardConfig, spec: AttentionBackward) -> Block:
    threads, width = 32 * config.warp_rows * config.warp_cols, config.width(spec.head_dim)
    gradients = {"qkv": 2, "qk": 1, "mask": 0}.get(spec.gradients, len(spec.gradients))  # that are summed in registers
    operands = config.hold * config.warp_cols * (1 if spec.gradients in ("qkv", "v") else 2) * BYTES[spec.dtype] / 4
    held = config.rows * (2 * config.cols + (gradients + operands) * width) / threads
    return Block(threads, held, config.rows / config.warp_rows, config.cols / config.warp_cols)


def grid(config: BackwardConfig, spec: AttentionBackward, sizes: Sizes, card: Card) -> Grid:
    B, H, Hkv, L, S = sizes
    if spec.gradients in ("q", "mask"):
        blocks, steps = B * H * cover(L, config.rows), cover(S, config.cols)
    elif config.split:
        blocks, steps = B * H * cover(S, config.rows), cover(L, config.cols)
    else:
        blocks, steps = B * Hkv * cover(S, config.rows), H // Hkv * cover(L, config.cols)
    return Grid(blocks, steps, B * H * L * S / (blocks * steps * config.rows * config.cols))


def mma_rule(config: BackwardConfig, spec: AttentionBackward) -> bool:
    threads, held, warp_rows, warp_cols = block(config, spec)
    return (
        threads in (128, 256)
        and warp_rows in (16, 32, 64)
        and warp_cols % 16 == 0
        and held <= 208
        and divides(config, spec)
        and not (config.chunk and config.hold)
    )


def wgmma_rule(config: BackwardConfig, spec: AttentionBackward) -> bool:
    return config.rows == 16 * config.warp_rows and fits_warpgroups(block(config, spec)) and divides(config, spec)


CPU_SPACE = Space({"rows": (16, 32, 64), "cols": (16, 32, 64)})
MMA_SPACE = Space(
    {
        "rows": (32, 64, 128, 256),
        "cols": (16, 32, 64, 128),
        "warp_rows": (2, 4, 8),
        "warp_cols": (1, 2, 4),
        "stages": (2, 3),
        "hold": EITHER,
        "group": (8, 32),
    },
    mma_rule,
)
WGMMA_SPACE = Space(
    {"cols": (64, 128), "stages": (2, 3, 4), "ahead": EITHER, "outgoing": (1, 2), "group": (8, 32)}, wgmma_rule
)
programmable = partial(block_sparse.with_formulas, fit=block_sparse.fit_backward)
IN_FRAGMENTS = "tir_kernels.schedules.sm80.streams:schedule_in_fragments"

register(
    Kind(
        AttentionBackward,
        "tir_kernels.definitions.attention.backward:attention_backward",
        cpu=Backend(CPU_SCHEDULE, fixed(BackwardConfig(32, 32, staged=True)), space=CPU_SPACE),
        sm_80=Backend(
            "tir_kernels.schedules.sm80.attention:schedule_backward", programmable(mma_configs), regime, MMA_SPACE
        ),
        sm_90a=Backend(
            "tir_kernels.schedules.sm90.attention:schedule_backward", programmable(hopper_configs), regime, WGMMA_SPACE
        ),
        detour=block_sparse.detour,
        companions=companions,
        is_seldom=block_sparse.is_seldom,
        on_gpu=on_gpu,
        successors=attention.successors,
        common=common,
        tuning=replace(attention.TUNING, block=block, grid=grid),
    )
)
register(
    helper(
        RowStatistics, "tir_kernels.definitions.attention.statistics:row_statistics", IN_FRAGMENTS, RowsConfig(64, 64)
    )
)
register(
    helper(
        QueryGradient, "tir_kernels.definitions.attention.statistics:query_gradient", IN_FRAGMENTS, RowsConfig(64, 64)
    )
)
