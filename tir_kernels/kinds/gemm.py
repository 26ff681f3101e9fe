"""The dense product, and the kernel that ends its split-K form. Sizes are (batches, M, N, K)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from tir_kernels.kinds.fitting import EITHER, cover, first_fit, fits_warpgroups, with_fewer_stages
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
from tir_kernels.kinds.waves import Tile, configs_of, gemm_parts, soonest
from tir_kernels.specs import BYTES, Card, Gemm, GemmConfig, RowsConfig, Spec, SumParts
from tir_kernels.specs.kernel import LINE, VECTOR
from tir_kernels.specs.products import Product, Transpose

SKINNY, SPLIT_K = "16 x 32", "split-K"
MANY_TILES = 512  # the M and N from which a copy of an operand costs little beside the product
wgmma = partial(GemmConfig, specialized=True)

WGMMA_TILES = {
    "128 x 256": Tile(wgmma(128, 256, 64, warp_rows=8, stages=4, outgoing=2, cluster=2), wave=36.5),
    "128 x 192": Tile(wgmma(128, 192, 64, warp_rows=8, stages=5), wave=28),
    "128 x 128": Tile(wgmma(128, 128, 64, warp_rows=8, stages=6, outgoing=2), wave=19.5),
    "64 x 128": Tile(wgmma(64, 128, 64, warp_rows=4, stages=8, outgoing=2), wave=11),
    "64 x 32": Tile(wgmma(64, 32, 128, warp_rows=4, stages=8), wave=6.5),
}


def aligned(spec: Gemm) -> Gemm:
    """The same product, of operands that need no cast and whose rows are whole vectors."""
    return replace(spec, a_dtype=None, b_dtype=None, a_alignment=VECTOR, b_alignment=VECTOR)


def needs_registers(spec: Gemm) -> bool:
    """Whether the loads have to go through registers, since cp.async neither casts nor moves fewer than 4 bytes."""
    return bool(spec.a_dtype or spec.b_dtype) or min(spec.a_alignment, spec.b_alignment) < 4


def straddles(spec: Gemm, sizes: Sizes) -> bool:
    """Whether every other row of a compact 16-bit operand starts in the middle of one of L2's 32-byte sectors."""
    _, M, N, K = sizes
    lengths = M if spec.a_transposed else K, N if spec.b_transposed else K
    return spec.dtype != "float32" and any(length % 16 == 8 for length in lengths)


@cache
def mma_tiles(spec: Gemm, card: Card) -> dict[str, Tile]:
    line = LINE // BYTES[spec.dtype]  # the elements that fill a line of L2
    if needs_registers(spec):
        medium = GemmConfig(64, 128, line // 2, 2, 4, stages=2, through_registers=True)
        return {"medium": Tile(medium, 35), SPLIT_K: Tile(replace(medium, split=True), 40)}

    def fit(config: GemmConfig, wave: float) -> Tile:
        return Tile(with_fewer_stages(spec, card, config), wave)

    is_float32, square = spec.dtype == "float32", GemmConfig(64, 64, line, 2, 2, stages=4)
    tiles = {
        "medium": Tile(square, 15.3) if is_float32 else Tile(replace(square, cols=128), 22),
        # float32 spills fewer registers with three stages.
        "128 x 128": Tile(GemmConfig(128, 128, line // 2, 2, 2, stages=3 if is_float32 else 4), 38),
        SPLIT_K: Tile(replace(square, split=True), 22),
    }
    if spec == aligned(spec):
        tiles[SKINNY] = fit(GemmConfig(16, 32, line, slices=4, stages=4), 4.4)
        tiles["128 x 256"] = Tile(GemmConfig(128, 256, line, 2, 4), 71)
    if spec == aligned(spec) and is_float32 and not (spec.tf32 or spec.a_transposed):
        # Three passes leave few registers. In these layouts the largest tile spills them, and is slower than this one.
        tiles["128 x 128"] = Tile(GemmConfig(128, 128, line // 2, 2, 2, stages=4), 35)
        del tiles["128 x 256"]
    if spec == aligned(spec) and not is_float32:
        tiles["32 x 64"] = fit(GemmConfig(32, 64, line, 1, 2, slices=2, stages=4), 9.4)
        tiles["64 x 64"] = fit(GemmConfig(64, 64, line, 1, 2, slices=2, stages=4), 13.5)
        # With one warp for each tensor core, nothing hides a step's barrier, so steps of two lines are faster.
        tiles["medium"] = Tile(first_fit(spec, card, GemmConfig(64, 128, 2 * line, 2, 2), tiles["medium"].config), 20.5)
        if not (spec.a_transposed or spec.b_transposed):  # which would spill. It serves as `odd_wgmma_tiles` do.
            tiles["192 x 192"] = Tile(GemmConfig(192, 192, line, 2, 4), 85)
    return {name: tile for name, tile in tiles.items() if tile.config.shared_bytes(spec) <= card.shared_bytes}


def mma_regime(spec: Gemm, sizes: Sizes, card: Card) -> str:
    return soonest(mma_tiles(spec, card), sizes, card, straddles(spec, sizes))


def odd_wgmma_tiles(spec: Gemm) -> dict[str, Tile]:
    """For sizes at which the usual tiles leave a last wave nearly empty, as they do just above a power of two.

    Their times are 3% more than measured, so that they are taken only for a clear gain: under the card's power limit a
    wave that is partly empty runs at a higher clock. A transposed B loads fast only in whole panels of 64 columns.
    """
    if spec.dtype == "float32":
        return {}
    if spec.b_transposed:
        return {"192 x 192": Tile(wgmma(192, 192, 64, warp_rows=12, stages=4, cluster=2), wave=42)}
    return {
        "192 x 176": Tile(wgmma(192, 176, 64, warp_rows=12, stages=4, cluster=2), wave=39.3),
        "128 x 224": Tile(wgmma(128, 224, 64, warp_rows=8, stages=4, cluster=2), wave=33.2),
    }


def for_wgmma(spec: Gemm) -> Gemm:
    """The same product, of operands as wgmma takes them. It can transpose only those of 16 bits."""
    return replace(aligned(spec), a_transposed=False, b_transposed=False) if spec.tf32 else aligned(spec)


@cache
def hopper_tiles(spec: Gemm, card: Card) -> dict[str, Tile]:
    """wgmma cannot split float32 into the parts that three TF32 passes need, since it reads them from shared memory."""
    if spec != for_wgmma(spec) or (spec.dtype == "float32" and not spec.tf32):
        return {}
    tiles = {  # a stage holds as many bytes, whatever the dtype
        name: Tile(replace(config, depth=config.depth * 2 // BYTES[spec.dtype]), wave)
        for name, (config, wave) in WGMMA_TILES.items()
    }
    return tiles | odd_wgmma_tiles(spec) | {name: mma_tiles(spec, card)[name] for name in (SKINNY, SPLIT_K)}


def hopper_regime(spec: Gemm, sizes: Sizes, card: Card) -> str:
    if sizes[1] <= 32 and mma_regime(spec, sizes, card) == SKINNY:  # TMA is slow to zero-fill a tile's rows past M
        return SKINNY
    return soonest(hopper_tiles(spec, card), sizes, card, straddles(spec, sizes))


def prepared(spec: Gemm, arch: str) -> Gemm:
    """The same product, of operands as the architecture's fastest kernels take them."""
    return {"cpu": spec, "sm_80": aligned(spec), "sm_90a": for_wgmma(spec)}[arch]


def detour(spec: Gemm, sizes: Sizes, card: Card, arch: str) -> Gemm:
    """With a large M and N, many tiles load each operand. It then pays to pad, cast or transpose it once beforehand."""
    return prepared(spec, arch) if min(sizes[1:3]) >= MANY_TILES else spec


def companions(spec: Gemm, configs: list[GemmConfig], arch: str) -> list[Spec]:
    others: list[Spec] = []
    if any(config.split for config in configs):
        others.append(SumParts(spec.dtype, spec.addend, spec.activation))
    if spec != prepared(spec, arch):
        others.append(prepared(spec, arch))
    if arch == "sm_90a" and for_wgmma(spec) != aligned(spec):
        others.append(Transpose(spec.dtype))
    return others


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    """`linear` with and without a bias, and `matmul`."""
    return [Gemm(dtype), Gemm(dtype, "bias"), Gemm(dtype, b_transposed=True)]


def block(config: GemmConfig, spec: Product) -> Block:
    rows, cols = config.rows / config.warp_rows, config.cols / config.warp_cols
    sums = max(1 if config.prescaled else spec.accumulators, 2 if config.staged else 1)
    return Block(config.threads, sums * rows * cols / 32, rows, cols)


def grid(config: GemmConfig, spec: Product, sizes: Sizes, card: Card) -> Grid:
    batches, M, N, K = sizes
    parts, step = gemm_parts(config, sizes, card) if config.split else 1, config.depth * config.slices
    blocks, steps = batches * cover(M, config.rows) * cover(N, config.cols) * parts, cover(cover(K, step), parts)
    return Grid(blocks, steps, math.prod(sizes) / (blocks * steps * config.rows * config.cols * step))


def suits_mma(config: GemmConfig, spec: Product) -> bool:
    threads, held, warp_rows, warp_cols = block(config, spec)
    item = BYTES[spec.dtype]
    return (
        threads in (128, 256)
        and warp_rows % 16 == warp_cols % 16 == 0
        and max(warp_rows, warp_cols) <= 4 * min(warp_rows, warp_cols)
        and held <= 256 // item
        and config.depth * item <= 256
        and (config.slices == 1 or config.warp_rows * config.warp_cols <= 2)
    )


def mma_rule(config: GemmConfig, spec: Gemm) -> bool:
    loads = config.stages == 2 and config.slices == 1 if config.through_registers else not needs_registers(spec)
    return loads and suits_mma(config, spec)


def wgmma_rule(config: GemmConfig, spec: Product) -> bool:
    in_flight = config.stages * config.depth * BYTES[spec.dtype]  # of a row
    loads = config.depth * BYTES[spec.dtype] >= LINE and in_flight >= 3 * LINE
    return loads and config.rows == 16 * config.warp_rows and fits_warpgroups(block(config, spec))


def ragged(spec: Gemm) -> list[Workload]:
    """Two calls that no tile divides. One has several tiles each way, and the other a K long enough for split-K."""

    def with_alignment(batches: int, M: int, N: int, K: int) -> Workload:
        """Rounds the sizes up so that each operand's stored rows have the alignment that the spec promises."""
        a_unit = spec.a_alignment // BYTES[spec.a_dtype or spec.dtype]
        b_unit = spec.b_alignment // BYTES[spec.b_dtype or spec.dtype]
        K += -K % max(1 if spec.a_transposed else a_unit, 1 if spec.b_transposed else b_unit)
        if spec.a_transposed:
            M += -M % a_unit
        if spec.b_transposed:
            N += -N % b_unit
        return Workload(spec, (batches, M, N, K))

    return [with_alignment(1, 277, 293, 613), with_alignment(2, 13, 75, 6661)]


CPU = Backend(
    CPU_SCHEDULE,
    fixed(GemmConfig(32, 64, 128, staged=True)),
    space=Space({"rows": (4, 8, 16, 32, 64), "cols": (16, 32, 64, 128), "depth": (32, 64, 128, 256)}),
)
MMA_SPACE = Space(
    {
        "rows": (16, 32, 64, 128, 256),
        "cols": (32, 64, 128, 256),
        "depth": (32, 64, 128),
        "warp_rows": (1, 2, 4),
        "warp_cols": (1, 2, 4),
        "slices": (1, 2, 4, 8),
        "stages": (2, 3, 4, 6),
        "through_registers": EITHER,
        "split": EITHER,
        "group": (8, 16),
    },
    mma_rule,
)
WGMMA_SPACE = Space(
    {
        "rows": (64, 128, 192, 256),
        "cols": (32, 64, 128, 192, 256),
        "depth": (32, 64, 128),
        "warp_rows": (4, 8, 12, 16),
        "stages": (3, 4, 5, 6, 8),
        "cluster": (1, 2),
        "outgoing": (1, 2),
        "group": (4, 8, 16),
    },
    wgmma_rule,
)

GEMM = register(
    Kind(
        Gemm,
        "tir_kernels.definitions.gemm:gemm",
        cpu=CPU,
        sm_80=Backend(
            "tir_kernels.schedules.sm80.gemm:schedule",
            lambda spec, card: configs_of(mma_tiles(spec, card)),
            mma_regime,
            MMA_SPACE,
        ),
        sm_90a=Backend(
            "tir_kernels.schedules.sm90.gemm:schedule",
            lambda spec, card: configs_of(hopper_tiles(spec, card)),
            hopper_regime,
            WGMMA_SPACE,
        ),
        detour=detour,
        companions=companions,
        common=common,
        built_by_default=True,
        tuning=Tuning(("batches", "M", "N", "K"), block, grid, "tir_kernels.tuning.problems:gemm", ragged),
    )
)
register(
    helper(
        SumParts,
        "tir_kernels.definitions.gemm:sum_parts",
        "tir_kernels.schedules.sm80.streams:schedule_in_rows",
        RowsConfig(4, 32, parts=16),
    )
)
register(
    helper(
        Transpose,
        "tir_kernels.definitions.transpose:transpose",
        "tir_kernels.schedules.sm80.streams:schedule_transpose",
        RowsConfig(64, 64),
    )
)
