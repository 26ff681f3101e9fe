"""How a user's kernel is tiled and scheduled on each architecture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tir_kernels.kinds import gemm
from tir_kernels.kinds.fitting import first_fit
from tir_kernels.kinds.kind import CPU_SCHEDULE, Backend, Code, Grid, Sizes, Space, fixed
from tir_kernels.kinds.waves import Tile, configs_of, soonest
from tir_kernels.specs import Card, Gemm, GemmConfig, RowsConfig, Spec
from tir_kernels.specs.products import Product

MMA_COLUMNS = 16  # a warp's share of a tile is a multiple of this
TYPICAL_SIZE = 4096
MOST_RIGHT_OPERANDS = 4
CPU_SPACE = Space({"rows": (16, 32, 64), "cols": (16, 32, 64, 128), "depth": (32, 64, 128, 256)})


@dataclass(frozen=True)
class Tiling:
    """Make one with `gemm_tiling` or `row_tiling`."""

    spec_type: type[Spec]  # of which the kernel's own is a subclass
    cpu: Backend
    sm_80: Backend
    sm_90a: Backend | None = None
    sizes: tuple[str, ...] = ()  # of the signature: those that the choice of a config goes by
    grid: Callable[[Any, Any, Sizes, Card], Grid] | None = None  # for the tuner, if there is anything to tune
    right_operands: int = 1
    extra_shared_bytes: Callable[[Any], int] | None = None

    def with_schedule(self, arch: str, schedule: Code, **config: Any) -> "Tiling":
        """The same, with `schedule(sch, spec, config)` for "sm_80" or "sm_90a".

        Keywords fix the config: they are the fields in which it differs from the one that a large call would get. The
        kernel then has only that one, and nothing to tune.
        """
        if arch not in ("sm_80", "sm_90a") or (backend := getattr(self, arch)) is None:
            raise ValueError(f"arch is {arch!r}; it must be 'sm_80', or 'sm_90a' for a tiling that has wgmma configs")
        changes: dict[str, Any] = {arch: replace(backend, schedule=schedule)}
        if config:
            changes[arch] = Backend(schedule, partial(one_config, backend, (TYPICAL_SIZE,) * len(self.sizes), config))
        return replace(self, **changes)


def one_config(usual: Backend, sizes: Sizes, changes: dict[str, Any], spec: Any, card: Card) -> dict[str, Any]:
    if not (configs := usual.configs(spec, card)):
        return {}
    large = configs.get(usual.regime(spec, sizes, card), next(iter(configs.values())))
    return {"any": replace(large, **changes)}


def narrowed(tiles: dict[str, Tile], spec: Any, card: Card) -> dict[str, Tile]:
    """The GEMM's tiles, with their columns shared among the right operands, and as many stages as then fit.

    Those that share K among warps or thread blocks are left out, since a definition has to be written for them.
    """
    result = {}
    for name, (config, wave) in tiles.items():
        unit = MMA_COLUMNS * config.warp_cols
        cols = config.cols // spec.right_operands // unit * unit
        options = [replace(config, cols=cols, split=False, stages=stages) for stages in range(config.stages, 1, -1)]
        fitting = [option for option in options if option.shared_bytes(spec) <= card.shared_bytes]
        if cols and config.slices == 1 and fitting:
            result[name] = Tile(fitting[0], wave * cols * spec.right_operands / config.cols)
    return result


def mma_tiles(spec: Any, card: Card) -> dict[str, Tile]:
    if tiles := narrowed(gemm.mma_tiles(Gemm(spec.dtype), card), spec, card):
        return tiles
    return {"smallest": Tile(first_fit(spec, card, GemmConfig(32, 16, 32, 2, stages=2)), 1)}


def wgmma_tiles(spec: Any, card: Card) -> dict[str, Tile]:
    return {} if spec.dtype == "float32" else narrowed(gemm.WGMMA_TILES, spec, card)


def by_waves(usual: Backend, tiles: Callable[[Any, Card], dict[str, Tile]], space: Space) -> Backend:
    """The GEMM's schedule, and its way of choosing a tile."""
    return Backend(
        usual.schedule,
        lambda spec, card: configs_of(tiles(spec, card)),
        lambda spec, sizes, card: soonest(tiles(spec, card), (1, *sizes), card),
        space,
    )


def gemm_tiling(
    sizes: str = "M N K", *, right_operands: int = 1, extra_shared_bytes: Callable[[Any], int] | None = None
) -> Tiling:
    """The GEMM's schedules and choice of tiles. The definition gets `config.rows`, `config.cols` and `config.depth`.

    sizes: the signature's names for the rows, the columns and the depth of the product.
    right_operands: how many [cols, depth] tiles a step loads, beside one of [rows, depth]. Each gets a tile of sums.
    extra_shared_bytes: of a config, the shared memory that any other loads take.
    """
    if len(sizes.split()) != 3:
        raise ValueError(f"sizes is {sizes!r}; it must be three names, such as 'M N K'")
    if right_operands not in range(1, MOST_RIGHT_OPERANDS + 1):
        raise ValueError(f"right_operands is {right_operands!r}; it must be from 1 to {MOST_RIGHT_OPERANDS}")
    unshared = {"slices": (1,), "split": (False,), "through_registers": (False,)}
    assert gemm.GEMM.sm_90a is not None
    return Tiling(
        Product,
        cpu=replace(gemm.CPU, space=CPU_SPACE),
        sm_80=by_waves(gemm.GEMM.sm_80, mma_tiles, Space(gemm.MMA_SPACE.values | unshared, gemm.suits_mma)),
        sm_90a=by_waves(gemm.GEMM.sm_90a, wgmma_tiles, gemm.WGMMA_SPACE),
        sizes=tuple(sizes.split()),
        grid=lambda config, spec, sizes, card: gemm.grid(config, spec, (1, *sizes), card),
        right_operands=right_operands,
        extra_shared_bytes=extra_shared_bytes,
    )


@dataclass(frozen=True)
class Rowwise(Spec):
    config_type = RowsConfig


def row_tiling(rows: int = 16, cols: int = 128) -> Tiling:
    """For kernels with no product: elementwise, or reducing along rows. The definition gets `config.rows` and `.cols`.

    Each warp takes 16 of the rows.
    """
    if rows not in range(16, 257, 16) or cols not in range(16, 257, 16):
        raise ValueError(f"rows and cols are {rows!r} and {cols!r}; each must be a multiple of 16, up to 256")
    configs = fixed(RowsConfig(rows, cols, warps=rows // 16))
    on_gpu = Backend("tir_kernels.schedules.sm80.streams:schedule_in_fragments", configs)
    return Tiling(Rowwise, Backend(CPU_SCHEDULE, configs), on_gpu)
