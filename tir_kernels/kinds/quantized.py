"""The dequantizing matmul, and the kernel that only dequantizes. Sizes are (1, M, N, K)."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache, partial

from tir_kernels.kinds import gemm
from tir_kernels.kinds.fitting import first_fit, fits_warpgroups
from tir_kernels.kinds.kind import CPU_SCHEDULE, Backend, Kind, Sizes, Space, Tuning, Workload, fixed, helper, register
from tir_kernels.kinds.waves import Tile, configs_of, soonest
from tir_kernels.specs import Card, Dequantize, Gemm, GemmConfig, QuantizedMatmul, RowsConfig, Spec
from tir_kernels.specs.products import Codes, Product

WGMMA_TILES = {
    "128 rows": Tile(gemm.wgmma(128, 128, 128, warp_cols=8, stages=4), wave=24.5),
    "64 rows": Tile(gemm.wgmma(64, 128, 128, warp_cols=8, slices=2), wave=15.5),
    "32 rows": Tile(gemm.wgmma(32, 64, 128, warp_cols=4, slices=4), wave=6.3),
    "16 rows": Tile(gemm.wgmma(16, 64, 128, warp_cols=4, slices=4, stages=4), wave=5.6),
}
MOST_FUSED_ROWS = 384  # on sm_80. With more, converting the codes again for each tile of rows costs more than a copy.


def dequantizer(spec: Codes, stacked: bool = False) -> Dequantize:
    return Dequantize(**{field.name: getattr(spec, field.name) for field in fields(Codes)}, stacked=stacked)


def fitted(spec: Product, card: Card, rows: int, cols: int, warps: int, slices: int, stages: int) -> GemmConfig:
    """With fewer slices or stages, if those asked for do not fit."""
    shrunk = ((slices, stages), (slices, 2), (slices // 2, stages), (slices // 2, 2), (slices // 4, 2))
    return first_fit(spec, card, *(GemmConfig(rows, cols, 128, 1, warps, s, n) for s, n in shrunk if s))


def with_fewer_stages(spec: Product, card: Card, config: GemmConfig) -> GemmConfig:
    """If it does not fit as it is."""
    return first_fit(spec, card, *(replace(config, stages=n) for n in range(config.stages, 1, -1)))


@cache
def mma_tiles(spec: Product, card: Card) -> dict[str, Tile]:
    fit = partial(fitted, spec, card)
    return {
        "16 rows, narrow": Tile(fit(16, 32, warps=1, slices=8, stages=3), wave=3.1),
        "16 rows, wide": Tile(fit(16, 64, warps=1, slices=4, stages=3), wave=4.5),
        "32 rows, narrow": Tile(fit(32, 64, warps=2, slices=4, stages=4), wave=7.3),
        "32 rows, wide": Tile(fit(32, 128, warps=2, slices=4, stages=3), wave=12.8),
        "48 rows": Tile(fit(48, 128, warps=4, slices=2, stages=4), wave=18),
        "64 rows": Tile(fit(64, 128, warps=4, slices=1, stages=4), wave=22.8),
    }


def mma_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    fit = partial(fitted, spec, card)
    decoding = {
        "8 rows, narrow": fit(8, 32, warps=1, slices=8, stages=3),
        "8 rows, wide": fit(8, 32, warps=1, slices=4, stages=3),
    }
    return decoding | configs_of(mma_tiles(spec, card))


def mma_regime(spec: QuantizedMatmul, sizes: Sizes, card: Card) -> str:
    _, M, N, _ = sizes
    if M <= 8:
        return f"8 rows, {'narrow' if 40 * card.multiprocessors >= N else 'wide'}"
    return soonest(mma_tiles(spec, card), sizes, card)


def hopper_configs(spec: QuantizedMatmul, card: Card) -> dict[str, GemmConfig]:
    by_mma = mma_configs(spec, card)
    configs = {name: by_mma[name] for name in ("8 rows, narrow", "8 rows, wide", "16 rows, narrow")}
    for name, (tile, _) in WGMMA_TILES.items():
        configs[name] = with_fewer_stages(spec, card, tile)
    return configs


def hopper_regime(spec: QuantizedMatmul, sizes: Sizes, card: Card) -> str:
    by_mma = mma_regime(spec, sizes, card)
    return by_mma if sizes[1] <= 8 or by_mma == "16 rows, narrow" else soonest(WGMMA_TILES, sizes, card)


def detour(spec: QuantizedMatmul, sizes: Sizes, card: Card, arch: str) -> Spec:
    return dequantizer(spec) if arch != "sm_90a" and sizes[1] > MOST_FUSED_ROWS else spec


def companions(spec: QuantizedMatmul, configs: list[GemmConfig], arch: str) -> list[Spec]:
    return [] if arch == "sm_90a" else [dequantizer(spec), Gemm(spec.dtype, spec.addend, spec.activation)]


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    return [] if dtype == "float32" else [QuantizedMatmul(dtype, scale_dtype=dtype)]


def mma_rule(config: GemmConfig, spec: Product) -> bool:
    block = gemm.block(config, spec)
    return (
        block.threads in (128, 256, 512)
        and block.warp_rows % (8 if config.warp_rows == 1 else 32) == block.warp_cols % 16 == 0
        and block.warp_cols <= 64
        and block.held <= (64 if block.threads == 512 else 128)
    )


def wgmma_rule(config: GemmConfig, spec: Product) -> bool:
    return config.cols == 16 * config.warp_cols and fits_warpgroups(gemm.block(config, spec))


def ragged(spec: QuantizedMatmul) -> list[Workload]:
    return [Workload(spec, sizes) for sizes in ((1, 141, 293, 616), (1, 5, 75, 12488))]


CPU_SPACE = Space({"rows": (8, 16, 32, 64), "cols": (16, 32, 64), "depth": (128, 256)})
CPU = Backend(CPU_SCHEDULE, fixed(GemmConfig(16, 32, 128)), space=CPU_SPACE)
MMA_SPACE = Space(
    {
        "rows": (8, 16, 32, 48, 64, 128),
        "cols": (16, 32, 64, 128, 256),
        "depth": (128, 256),
        "warp_rows": (1, 2),
        "warp_cols": (1, 2, 4, 8),
        "slices": (1, 2, 4, 8, 16),
        "stages": (2, 3, 4, 6),
    },
    mma_rule,
)
WGMMA_SPACE = Space(
    {
        "rows": (16, 32, 64, 128, 192),
        "cols": (64, 128, 256),
        "warp_cols": (4, 8, 16),
        "slices": (1, 2, 4),
        "stages": (2, 3, 4, 6),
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
