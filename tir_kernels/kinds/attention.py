"""Attention's forward pass, and the kernel that merges the parts of split keys. Sizes are (B, H, Hkv, L, S)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from tir_kernels.kinds import block_sparse
from tir_kernels.kinds.fitting import EITHER, RESERVED, cover, first_fit, fits_warpgroups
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
    helper,
    register,
)
from tir_kernels.specs import BYTES, Attention, AttentionConfig, Card, DivideKeys, Kernel, Merge, RowsConfig, Spec
from tir_kernels.specs.attention import SHORTEST_PART, WIDEST_IN_ONE_WARP, AttentionFeatures

WIDEST_IN_REGISTERS = 576  # of a 16-bit head. A wider one's output makes a round trip through memory at each step.
SIZES = "B", "H", "Hkv", "L", "S"
PREFILL, FEW_KEYS = "prefill", "prefill, 80 keys"
TINY_PREFILL, SMALL_PREFILL, LARGE_PREFILL, LARGEST_PREFILL = (f"prefill, {rows} rows" for rows in (16, 64, 192, 256))
# By a wgmma tile's rows: the time for a score on an H100, with narrow heads. There the exponentials take as long as the
# products, and a third warpgroup has a product to run while two take them. A fourth leaves registers for only 64 keys.
SCORE_TIME = {128: 1.28, 192: 1.0, 256: 1.08}
DECODE = {rows: f"decode, {rows} rows" for rows in (16, 32, 64)}
KEYS_FOR_A_ROW = 4  # the fewest in a part, for each row of its float32 result
PARTS_IN_A_STEP = 16  # the most that the merge reads at once
MOST_RESIDENT = 4  # decoding blocks on a multiprocessor: so many keep enough loads under way to fill the memory's pipe


def fitting(spec: Attention, card: Card, tiles: list[AttentionConfig], together: int = 1) -> list[AttentionConfig]:
    """The first that fits, as a list of one or none."""
    # One stage loads the keys while it uses the values, which a tile that is both does not allow.
    usable = [tile for tile in tiles if tile.stages > 1 or not tile.shares_tile(spec)]
    usable = [tile for tile in usable if spec.value_dim % (16 * tile.warp_cols) == 0]
    usable = [tile for tile in usable if tile.shared_bytes(spec) <= card.shared_bytes]
    return [first_fit(spec, card, *usable, together=together)] if usable else []


def wide_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    """Several warps share the output's columns, so that it stays in registers."""
    in_chunks = AttentionConfig(64, 64, chunk=32 if spec.dtype == "float32" else 64)
    configs = {PREFILL: first_fit(spec, card, in_chunks, replace(in_chunks, stream_q=True))}
    if spec.dtype == "float32" or spec.widest > WIDEST_IN_REGISTERS:
        return configs

    def tiles(rows: int, warp_cols: int, *steps: tuple[int, int], split: bool = False) -> list[AttentionConfig]:
        return [AttentionConfig(rows, cols, rows // 16, n, split=split, warp_cols=warp_cols) for cols, n in steps]

    prefill = [*tiles(64, 2, (64, 1), (32, 2), (32, 1)), *tiles(32, 2, (32, 2), (32, 1))]
    candidates = {PREFILL: fitting(spec, card, prefill)}
    if not spec.dropout:
        steps = (32, 2), (32, 1)
        for rows in (16, 32):
            by_columns = [tile for warp_cols in (4, 2) for tile in tiles(rows, warp_cols, *steps, split=True)]
            candidates[DECODE[rows]] = fitting(spec, card, by_columns, together=2)
        candidates[DECODE[64]] = fitting(spec, card, tiles(64, 2, (32, 3), *steps, split=True))
    return configs | {name: found[0] for name, found in candidates.items() if found}


@cache
def mma_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    is_float32, widest = spec.dtype == "float32", spec.widest
    if widest > WIDEST_IN_ONE_WARP:
        return wide_configs(spec, card)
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
        configs[DECODE[16]] = first_fit(spec, card, *decode, together=2)
    if widest <= 96 and not is_float32 and spec.layout in ("dense", "varlen"):
        configs[TINY_PREFILL] = AttentionConfig(16, 32, warps=1, stages=1)
    return configs


def short_regime(configs: dict[str, AttentionConfig], sizes: Sizes, card: Card) -> str | None:
    """For many short sequences, such as an image's windows: mma tiles that they fill, of which many run at once."""
    B, H, _, L, S = sizes
    regime = TINY_PREFILL if L <= 32 else SMALL_PREFILL
    return regime if max(L, S) <= 64 and 8 * card.multiprocessors <= B * H and regime in configs else None


def is_decoding(sizes: Sizes, card: Card) -> bool:
    """Whether there are so few queries that a key head's query heads should share a tile, and blocks share the keys."""
    B, H, _, L, S = sizes
    crowded = card.multiprocessors < B * H
    return (L <= 16 and (S > 256 or crowded)) or (L <= 64 and S > 1024 and not crowded)


def most_decoded(sizes: Sizes) -> int:
    """In a batch that mixes prefill and decoding, the most queries of a sequence that the decoding kernel takes."""
    _, H, Hkv, _, _ = sizes
    return max(16 * Hkv // H, 1)


def decoding_regime(spec: Attention, sizes: Sizes, card: Card) -> str:
    """The smallest tile that holds all of a key head's rows, so that its keys are read once."""
    _, H, Hkv, L, _ = sizes
    available = [rows for rows, name in DECODE.items() if name in mma_configs(spec, card)]
    return DECODE[next((rows for rows in available if rows * Hkv >= L * H), max(available, default=16))]


def mma_regime(spec: Attention, sizes: Sizes, card: Card) -> str:
    """Tiles of 64 queries are an eighth slower than those of 128, unless these idle the card or pad much."""
    B, H, _, L, _ = sizes
    if short := short_regime(mma_configs(spec, card), sizes, card):
        return short
    if is_decoding(sizes, card):
        return decoding_regime(spec, sizes, card)
    idles, pads = B * H * cover(L, 128) <= 1.5 * card.multiprocessors, 9 * cover(L, 64) < 16 * cover(L, 128)
    return SMALL_PREFILL if idles or pads else PREFILL


class Division(NamedTuple):
    on_device: bool  # by the sequences' lengths. Otherwise each has the same number of slots.
    slots: int  # see `definitions.attention.split`


def division(spec: Attention, config: AttentionConfig, sizes: Sizes, card: Card) -> Division:
    """How decoding splits the keys: into as many parts as the card can run at once, each with some steps to do."""
    B, H, Hkv, L, S = sizes
    resident = min(max((card.shared_bytes + RESERVED) // (config.shared_bytes(spec) + RESERVED), 1), MOST_RESIDENT)
    at_once = max(resident * card.multiprocessors // (Hkv * cover(L * (H // Hkv), config.rows)), 1)
    # Where the card would idle, a short cache's time is the latency of its steps, one after another. So parts may be as
    # short as one step, while the merge reads them all at once and their results stay small beside their keys.
    shortest = max(config.cols, KEYS_FOR_A_ROW * min(L * (H // Hkv), config.rows))
    most = max(cover(S, SHORTEST_PART), min(cover(S, shortest), PARTS_IN_A_STEP))
    even_parts = max(min(at_once // B, most), 1)
    # Dividing on the device takes a launch, which is wasted where even a full sequence's parts would be short.
    can_gain = spec.layout != "dense" and B > 1 and cover(S, even_parts) > 2 * SHORTEST_PART
    if can_gain or spec.has_packed_queries:  # the tables also say where a packed sequence's results go
        return Division(True, B + min(at_once, B * most))
    return Division(False, B * even_parts)


@cache
def hopper_configs(spec: Attention, card: Card) -> dict[str, AttentionConfig]:
    if spec.dtype == "float32" or spec.widest > WIDEST_IN_REGISTERS:
        return {}
    by_mma = mma_configs(spec, card)
    decode = {name: config for name, config in by_mma.items() if config.split}
    tile, narrow = partial(AttentionConfig, specialized=True, turns=True), spec.widest <= 64
    if spec.widest > WIDEST_IN_ONE_WARP:
        wide = [tile(64, cols, 4, stages, warp_cols=2) for cols, stages in ((32, 2), (32, 1))]
        found = fitting(spec, card, wide) if spec.value_dim in (128, 256, 512) else []
        return {PREFILL: found[0] if found else by_mma[PREFILL]} | decode
    padded = 96 in (spec.head_dim, spec.value_dim) and 32 not in (spec.head_dim, spec.value_dim)
    most = 64 if spec.value_dim > 128 else 96 if spec.mask_bytes and not narrow else 128  # for the registers' sake
    tiles = [
        tile(128, cols, 8, 3 if narrow else 2, outgoing=outgoing, ahead=ahead, padded=padded)
        for cols in (128, 96, 64, 32)
        for ahead, outgoing in ((True, 2), (False, 2), (False, 1))
        if cols <= most
    ]
    configs = {PREFILL: first_fit(spec, card, *tiles)} | decode
    if TINY_PREFILL in by_mma:
        configs |= {TINY_PREFILL: by_mma[TINY_PREFILL], SMALL_PREFILL: by_mma.get(SMALL_PREFILL, by_mma[PREFILL])}
    if spec.mask or spec.softcap or spec.formula or spec.dropout or spec.layout == "paged":
        return configs  # these need the registers that more warpgroups would take
    if narrow:
        configs[LARGE_PREFILL] = tile(192, 128, 12, 3, ahead=True)
    elif spec.widest == 96:
        configs[LARGE_PREFILL] = tile(192, 96, 12, 2, outgoing=2, padded=padded)
    if narrow and spec.layout == "dense":
        configs[LARGEST_PREFILL] = tile(256, 64, 16, 4, outgoing=2, ahead=True)
        configs[FEW_KEYS] = tile(192, 80, 12, 3, ahead=True)  # a diffusion model's prompt has 77
    return configs


def hopper_regime(spec: Attention, sizes: Sizes, card: Card) -> str:
    (B, H, _, L, S), configs = sizes, hopper_configs(spec, card)
    if short := short_regime(configs, sizes, card):
        return short
    if is_decoding(sizes, card):
        return decoding_regime(spec, sizes, card)
    if LARGE_PREFILL not in configs:
        return PREFILL

    def time(regime: str) -> float:
        """Of the busiest multiprocessor, padding included."""
        rows, cols = configs[regime].rows, configs[regime].cols
        waves = cover(B * H * cover(L, rows), card.multiprocessors)
        return waves * rows * cover(S, cols) * cols * SCORE_TIME[rows]

    regimes = [PREFILL, LARGE_PREFILL, *([FEW_KEYS] if S <= 80 else [LARGEST_PREFILL])]
    return min((regime for regime in regimes if regime in configs), key=time)


def companions(spec: Attention, configs: list[AttentionConfig], arch: str) -> list[Spec]:
    if not any(config.split for config in configs):
        return block_sparse.companions(spec, arch)
    divide = [DivideKeys("float32", spec.has_packed_queries, spec.layout == "varlen")] if spec.layout != "dense" else []
    return [*divide, Merge(spec.dtype, sinks=spec.sinks), *block_sparse.companions(spec, arch)]


def is_seldom(spec: Attention, kernel: Kernel) -> bool:
    """A server's caches soon hold a large batch. A plain `generate` seldom does, or a thousand short sequences."""
    config: Any = kernel.config
    if merges_large_batch(kernel):
        return spec.layout == "dense"
    prefills_by_mma = isinstance(config, AttentionConfig) and not (config.split or config.specialized)
    has_wgmma = kernel.arch == "sm_90a" and spec.widest <= WIDEST_IN_ONE_WARP
    is_for_short_sequences = prefills_by_mma and (config.rows == 16 or has_wgmma)
    return is_for_short_sequences or block_sparse.is_seldom(spec, kernel)


def successors(spec: AttentionFeatures, listed: Sequence[Spec]) -> list[Spec]:
    """0.1.0 had no kernels for heads of 576, which took those of 1024, and none for values that are a view of keys."""
    widths = ((576, dim) if dim == 1024 else (dim,) for dim in (spec.head_dim, spec.value_dim))
    specs = [replace(spec, head_dim=head_dim, value_dim=value_dim) for head_dim, value_dim in product(*widths)]
    wide = [each for each in specs if each.value_dim <= each.head_dim > WIDEST_IN_ONE_WARP]
    return [*specs, *(replace(each, shared_values=True) for each in wide if isinstance(each, Attention))]


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    return [Attention(dtype, dim, dim) for dim in head_dims]


def block(config: AttentionConfig, spec: Attention) -> Block:
    rows = config.rows / config.warps
    columns = (
        config.cols
        + (config.chunk or spec.value_dim) / config.warp_cols
        + config.hold_q * spec.head_dim * BYTES[spec.dtype] / 4
    )
    return Block(32 * config.warps * config.warp_cols, rows * columns / 32, rows, config.cols)


def grid(config: AttentionConfig, spec: Attention, sizes: Sizes, card: Card) -> Grid:
    B, H, Hkv, L, S = sizes
    on_device, slots = division(spec, config, sizes, card) if config.split else (False, B)
    parts = max(slots // B - on_device, 1)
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
    if spec.score_mod or spec.is_sparse:
        return "its speed depends on its formulas' values and on its block mask, which a list does not hold"
    return "only the program that defines a variant can build it" if spec.formula else None


def merge_configs(spec: Merge, card: Card) -> dict[str, RowsConfig]:
    """Split keys give float32 parts, and the more of them the fewer the rows. `merge_attention` gives few parts.

    A thread works out the weights of all the parts that it reads at once, whether they are there or not.
    """
    split = {"some rows": RowsConfig(2, 64, parts=8), "few rows": MANY_PARTS} if spec.part_dtype != spec.dtype else {}
    return {"many rows": FEW_PARTS} | split


def merge_regime(spec: Merge, sizes: Sizes, card: Card) -> str:
    """The one size is the elements of the result. With a thread for each, they should all be under way at once."""
    share = sum(sizes) / card.multiprocessors
    return "few rows" if share <= 128 else "some rows" if share <= 2048 else "many rows"


def merges_large_batch(kernel: Kernel) -> bool:
    spec = kernel.spec
    return isinstance(spec, Merge) and spec.part_dtype != spec.dtype and kernel.config != MANY_PARTS


FEW_PARTS, MANY_PARTS = RowsConfig(4, 128, parts=4), RowsConfig(1, 128, parts=PARTS_IN_A_STEP)
IN_ROWS = "tir_kernels.schedules.sm80.streams:schedule_in_rows"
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
programmable = partial(block_sparse.with_formulas, fit=block_sparse.fit_forward)
TUNING = Tuning(SIZES, block, grid, "tir_kernels.tuning.problems:attention", ragged, workloads, obstacle)

register(
    Kind(
        Attention,
        "tir_kernels.definitions.attention.forward:attention",
        cpu=Backend(CPU_SCHEDULE, fixed(AttentionConfig(32, 64, staged=True)), space=CPU_SPACE),
        sm_80=Backend(
            "tir_kernels.schedules.sm80.attention:schedule", programmable(mma_configs), mma_regime, MMA_SPACE
        ),
        sm_90a=Backend(
            "tir_kernels.schedules.sm90.attention:schedule", programmable(hopper_configs), hopper_regime, WGMMA_SPACE
        ),
        detour=block_sparse.detour,
        companions=companions,
        is_seldom=is_seldom,
        successors=successors,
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
        sm_80=Backend(IN_ROWS, merge_configs, merge_regime),
        is_seldom=lambda spec, kernel: merges_large_batch(kernel),
        common=lambda dtype, head_dims, arch: [Merge(dtype, dtype)],
    )
)
register(helper(DivideKeys, "tir_kernels.definitions.attention.split:divide_keys", IN_ROWS, RowsConfig(1, 32, warps=1)))
