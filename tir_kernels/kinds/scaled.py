"""The product of 8-bit floats. Sizes are (1, M, N, K)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from tir_kernels.kinds.fitting import with_fewer_stages
from tir_kernels.kinds.gemm import MANY_TILES
from tir_kernels.kinds.kind import CPU_SCHEDULE, Backend, Kind, Sizes, fixed, register
from tir_kernels.kinds.waves import Tile, configs_of, soonest
from tir_kernels.specs import Card, GemmConfig, Spec
from tir_kernels.specs.products import Transpose
from tir_kernels.specs.scaled import BLOCK, BY_BLOCK, SCALINGS, WIDENED, ScaledGemm

promoted = partial(GemmConfig, depth=BLOCK, staged=True, specialized=True)
swapped = partial(promoted, cols=64, warp_cols=4, swapped=True)

WGMMA_TILES = {
    "128 x 256": Tile(promoted(128, 256, warp_rows=8, stages=4, cluster=2, strips=2), wave=24.3),
    "128 x 128": Tile(promoted(128, 128, warp_rows=8, stages=6), wave=13.3),
    "64 x 64": Tile(swapped(64, slices=2, stages=5), wave=5.8),
    "32 x 64": Tile(swapped(32, slices=4, stages=3), wave=4.2),
    "16 x 64": Tile(swapped(16, slices=4, stages=5), wave=3.2),
}


@cache
def mma_tiles(spec: ScaledGemm, card: Card) -> dict[str, Tile]:
    def fit(config: GemmConfig, wave: float) -> Tile:
        return Tile(with_fewer_stages(spec, card, config), wave)

    # A block's sums are held beside the totals, so twice as many warps share a tile.
    large = GemmConfig(128, 128, 64, 2, 4 if spec.scaling == BY_BLOCK else 2, stages=4)
    if spec.a_dtype == WIDENED:
        return {"128 x 128": fit(replace(large, stages=3), 38)}
    return {
        "128 x 128": fit(large, 70),
        "64 x 64": fit(GemmConfig(64, 64, BLOCK, 2, 2, stages=4), 28),
        "16 x 32": fit(GemmConfig(16, 32, BLOCK, slices=4, stages=3), 5),
    }


def hopper_tiles(spec: ScaledGemm, card: Card) -> dict[str, Tile]:
    return {} if spec.a_dtype == WIDENED else WGMMA_TILES


def widened(spec: ScaledGemm) -> ScaledGemm:
    return replace(spec, a_dtype=WIDENED, b_dtype=WIDENED)


def detour(spec: ScaledGemm, sizes: Sizes, card: Card, arch: str) -> ScaledGemm:
    """With a large M and N, many tiles would convert each element. It then pays to do so once beforehand."""
    return widened(spec) if arch != "sm_90a" and min(sizes[1:3]) >= MANY_TILES else spec


def companions(spec: ScaledGemm, configs: list[GemmConfig], arch: str) -> list[Spec]:
    others: list[Spec] = [] if arch == "sm_90a" else [widened(spec)]
    return others if arch == "cpu" else [*others, Transpose("uint8")]


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    return [ScaledGemm(dtype, scaling) for scaling in SCALINGS]


register(
    Kind(
        ScaledGemm,
        "tir_kernels.definitions.scaled:scaled_gemm",
        cpu=Backend(CPU_SCHEDULE, fixed(GemmConfig(32, 64, BLOCK, staged=True))),
        sm_80=Backend(
            "tir_kernels.schedules.sm80.gemm:schedule",
            lambda spec, card: configs_of(mma_tiles(spec, card)),
            lambda spec, sizes, card: soonest(mma_tiles(spec, card), sizes, card),
        ),
        sm_90a=Backend(
            "tir_kernels.schedules.sm90.scaled:schedule",
            lambda spec, card: configs_of(hopper_tiles(spec, card)),
            lambda spec, sizes, card: soonest(hopper_tiles(spec, card), sizes, card),
        ),
        detour=detour,
        companions=companions,
        common=common,
    )
)
