"""The dequantizing matmul, and the kernel that only dequantizes. Sizes are (1, M, N, K)."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, TypeAlias

from tir_kernels.kinds import gemm
from tir_kernels.kinds.fitting import first_fit, fits_warpgroups, with_fewer_stages
from tir_kernels.kinds.kind import CPU_SCHEDULE, Backend, Kind, Sizes, Space, Tuning, Workload, fixed, helper, register
from tir_kernels.kinds.waves import Tile, configs_of, soonest
from tir_kernels.specs import Card, Dequantize, Gemm, GemmConfig, Kernel, QuantizedMatmul, RowsConfig, Spec, packing
from tir_kernels.specs.experts import GroupedQuantized
from tir_kernels.specs.formats import Table
from tir_kernels.specs.products import Codes, Product

Quantized: TypeAlias = QuantizedMatmul | GroupedQuantized

STEP = 128  # the inputs that most tiles take at a time


def dequantizer(spec: Codes, stacked: bool = False) -> Dequantize:
    return Dequantize(**{field.name: getattr(spec, field.name) for field in fields(Codes)}, stacked=stacked)


def fitted(spec: Product, card: Card, rows: int, cols: int, warps: int, slices: int, stages: int) -> GemmConfig:
    """With fewer slices or stages, if those asked for do not fit."""
    shrunk = ((slices, stages), (slices, 2), (slices // 2, stages), (slices // 2, 2), (slices // 4, 2))
    return first_fit(spec, card, *(GemmConfig(rows, cols, STEP, 1, warps, s, n) for s, n in shrunk if s))


def whole_multiprocessor_tiles(spec: Quantized, card: Card, rows: int, wave: float) -> dict[str, Tile]:
    """For decoding. A thread block fills a multiprocessor, and spends fewer instructions a weight on copying the input.

    A table's converter is slower than the memory, so a multiprocessor with no tile is time lost. It also gets a tile of
    112 outputs, for the sizes at which those of 128 would leave an eighth of the card idle.
    """
    if spec.bits == 8:
        tiles = {"128": Tile(GemmConfig(rows, 128, STEP, warp_cols=4, slices=2), wave)}
    else:
        tiles = {"128": Tile(GemmConfig(rows, 128, STEP, warp_cols=4 if rows == 8 else 2, slices=4, stages=2), wave)}
    if isinstance(spec.weight_format, Table):
        tiles["112"] = Tile(GemmConfig(rows, 112, 64, slices=8), wave * 0.92)
    fitting = {name: tile for name, tile in tiles.items() if tile.config.shared_bytes(spec) <= card.shared_bytes}
    return {f"{rows} x {name}": tile for name, tile in fitting.items()}


@cache
def decoding_tiles(spec: Quantized, card: Card) -> dict[str, Tile]:
    """For up to 8 rows, and more outputs than the multiprocessors can take in a narrow tile each.

    A multiprocessor of an H100 has room for four of the small tiles. With three stages of 8 bits it would hold only
    three, and a kernel that starts early would find that room unevenly, on whichever had ended the kernel before.
    """
    tiles = {"8 rows, wide": Tile(fitted(spec, card, 8, 32, warps=1, slices=4, stages=3 if spec.bits == 4 else 2), 1.9)}
    return tiles | (whole_multiprocessor_tiles(spec, card, 8, wave=7.3) if spec.bits == 4 else {})


def has_short_groups(spec: Quantized) -> bool:
    """Whether a step has several groups. For many rows, scaling each one's sums is more work than scaling weights."""
    return (spec.group_size or STEP) < STEP


@cache
def mma_tiles(spec: Quantized, card: Card) -> dict[str, Tile]:
    def fit(rows: int, cols: int, warps: int, slices: int, stages: int) -> GemmConfig:
        config = fitted(spec, card, rows, cols, warps, slices, stages)
        return replace(config, prescaled=rows > 16 and spec.can_prescale and has_short_groups(spec))

    return {
        "16 rows, narrow": Tile(fit(16, 32, warps=1, slices=8, stages=3), wave=3.1),
        "16 rows, wide": Tile(fit(16, 64, warps=1, slices=4, stages=3), wave=4.5),
        **whole_multiprocessor_tiles(spec, card, 16, wave=8.5),
        "32 rows, narrow": Tile(fit(32, 64, warps=2, slices=4, stages=4), wave=7.3),
        "32 rows, wide": Tile(fit(32, 128, warps=2, slices=4, stages=3), wave=12.8),
        "48 rows": Tile(fit(48, 128, warps=4, slices=2, stages=4), wave=18),
        "64 rows": Tile(fit(64, 128, warps=4, slices=1, stages=4), wave=22.8),
    }


def mma_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    fit = partial(fitted, spec, card)
    one_each = {
        "8 rows, narrow": fit(8, 32, warps=1, slices=8, stages=3),
        "8 rows, narrowest": fit(8, 16, warps=1, slices=8, stages=4),
    }
    return one_each | configs_of(decoding_tiles(spec, card) | mma_tiles(spec, card))


def mma_regime(spec: QuantizedMatmul, sizes: Sizes, card: Card) -> str:
    _, M, N, _ = sizes
    if M > 8:
        return soonest(mma_tiles(spec, card), sizes, card)
    if 40 * card.multiprocessors < N:
        return soonest(decoding_tiles(spec, card), sizes, card)
    return "8 rows, narrow" if 16 * card.multiprocessors < N else "8 rows, narrowest"


def wgmma_tiles(spec: Quantized, card: Card, *names: str) -> dict[str, Tile]:
    """Those of the named tiles that suit the spec.

    Those of 256 rows or outputs have registers for one tile of sums only, so they scale the weights. Half as much comes
    from L2 for each product, or half as much is converted. Smaller tiles gain from that only where groups are short.
    """
    medium = partial(gemm.wgmma, prescaled=spec.can_prescale and has_short_groups(spec))
    tiles = {
        "128 rows": Tile(medium(128, 128, STEP, warp_cols=8, stages=4), wave=24.5),
        "64 rows": Tile(medium(64, 128, STEP, warp_cols=8, slices=2), wave=15.5),
        "32 rows": Tile(gemm.wgmma(32, 64, STEP, warp_cols=4, slices=4), wave=6.3),
        "16 rows": Tile(gemm.wgmma(16, 64, STEP, warp_cols=4, slices=4, stages=4), wave=5.6),
    }
    if spec.bits == 4:
        tiles["16 rows, wide"] = Tile(gemm.wgmma(16, 128, STEP, warp_cols=4, slices=4), wave=10)
    if spec.can_prescale:
        large, depth = partial(gemm.wgmma, warp_cols=8, prescaled=True), 2 * packing.tile_depth(spec.bits)
        tiles["256 rows"] = Tile(large(256, 128, 64, stages=4), wave=43)
        tiles["128 rows, wide"] = Tile(large(128, 256, depth, stages=4), wave=45)
        tiles["64 rows, wide"] = Tile(large(64, 256, depth, stages=5), wave=29)
    return {
        name: Tile(with_fewer_stages(spec, card, tile.config), tile.wave)
        for name, tile in tiles.items()
        if name in names
    }


@cache
def hopper_tiles(spec: QuantizedMatmul, card: Card) -> dict[str, Tile]:
    return wgmma_tiles(spec, card, "256 rows", "128 rows", "64 rows", "32 rows", "16 rows", "16 rows, wide")


def stays_on_mma(spec: QuantizedMatmul, regime: str) -> bool:
    """The regimes in which wgmma has no tile of that width, or none that is faster."""
    of_16_rows = "16 rows, narrow", "16 x 112" if spec.bits == 4 else "16 x 128"
    return regime.startswith("8 ") or regime in of_16_rows


def hopper_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    by_mma = {name: config for name, config in mma_configs(spec, card).items() if stays_on_mma(spec, name)}
    return by_mma | configs_of(hopper_tiles(spec, card))


def hopper_regime(spec: QuantizedMatmul, sizes: Sizes, card: Card) -> str:
    by_mma = mma_regime(spec, sizes, card)
    if stays_on_mma(spec, by_mma) and (sizes[1] <= 16 or by_mma == "16 rows, narrow"):
        return by_mma
    return soonest(hopper_tiles(spec, card), sizes, card)


def most_fused_rows(spec: QuantizedMatmul, arch: str) -> float:
    """With more, converting the codes again for each tile of rows costs more than a dequantized copy.

    Hopper's tile of 256 rows keeps up with a dense product, but only a spec that can scale its weights has it.
    """
    if arch != "sm_90a":
        return 384
    if spec.can_prescale:
        return math.inf
    return 1024 if has_short_groups(spec) else 1920


def detour(spec: QuantizedMatmul, sizes: Sizes, card: Card, arch: str) -> Spec:
    return dequantizer(spec) if sizes[1] > most_fused_rows(spec, arch) else spec


def companions(spec: QuantizedMatmul, configs: list[GemmConfig], arch: str) -> list[Spec]:
    if most_fused_rows(spec, arch) == math.inf:
        return []
    return [dequantizer(spec), Gemm(spec.dtype, spec.addend, spec.activation)]


def is_seldom(spec: QuantizedMatmul, kernel: Kernel) -> bool:
    """On Hopper, the tiles for wide layers and long prompts. A model takes only some, each when it first needs it."""
    if kernel.arch != "sm_90a" or kernel.spec != spec:
        return False
    config: Any = kernel.config
    is_wide = config.cols > 64 or (config.rows == 8 and config.slices <= 4)
    return config.rows > 128 or (config.rows <= 16 and is_wide)


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    return [] if dtype == "float32" else [QuantizedMatmul(dtype, scale_dtype=dtype)]


def mma_rule(config: GemmConfig, spec: Quantized) -> bool:
    block = gemm.block(config, spec)
    return (
        block.threads in (128, 256, 512)
        and block.warp_rows % (8 if config.warp_rows == 1 else 32) == block.warp_cols % 16 == 0
        and (block.warp_cols <= 64 or config.depth == 64)
        and block.held <= (64 if block.threads == 512 else 128)
        and (spec.can_prescale or not config.prescaled)
    )


def wgmma_rule(config: GemmConfig, spec: Quantized) -> bool:
    is_possible = config.cols // config.warp_cols in (16, 32) and (spec.can_prescale or not config.prescaled)
    return is_possible and fits_warpgroups(gemm.block(config, spec))


def ragged(spec: QuantizedMatmul) -> list[Workload]:
    return [Workload(spec, sizes) for sizes in ((1, 141, 293, 616), (1, 5, 75, 12488))]


CPU_SPACE = Space({"rows": (8, 16, 32, 64), "cols": (16, 32, 64), "depth": (128, 256)})
CPU = Backend(CPU_SCHEDULE, fixed(GemmConfig(16, 32, 128)), space=CPU_SPACE)
MMA_SPACE = Space(
    {
        "rows": (8, 16, 32, 48, 64, 128),
        "cols": (16, 32, 64, 112, 128, 256),
        "depth": (64, 128, 256),
        "warp_rows": (1, 2),
        "warp_cols": (1, 2, 4, 8),
        "slices": (1, 2, 4, 8, 16),
        "stages": (2, 3, 4, 6),
        "prescaled": (False, True),
    },
    mma_rule,
)
WGMMA_SPACE = Space(
    {
        "rows": (16, 32, 64, 128, 192, 256),
        "cols": (64, 128, 256),
        "depth": (64, 128),
        "warp_cols": (4, 8, 16),
        "slices": (1, 2, 4),
        "stages": (2, 3, 4, 5, 6),
        "prescaled": (False, True),
    },
    wgmma_rule,
)

register(
    Kind(
        QuantizedMatmul,
        "tir_kernels.definitions.quantized:quantized_matmul",
        cpu=CPU,
        sm_80=Backend("tir_kernels.schedules.sm80.quantized:schedule", mma_configs, mma_regime, MMA_SPACE),
        sm_90a=Backend("tir_kernels.schedules.sm90.quantized:schedule", hopper_configs, hopper_regime, WGMMA_SPACE),
        detour=detour,
        companions=companions,
        is_seldom=is_seldom,
        common=common,
        built_by_default=True,
        tuning=Tuning(
            ("batches", "M", "N", "K"), gemm.block, gemm.grid, "tir_kernels.tuning.problems:quantized", ragged
        ),
    )
)
register(
    helper(
        Dequantize,
        "tir_kernels.definitions.quantized:dequantize",
        "tir_kernels.schedules.sm80.quantized:schedule_dequantize",
        RowsConfig(64, 128),
    )
)
