"""The grouped products and the layer's small kernels. Sizes are (E, M, N, K): M rows in all, by E weights of [N, K].

The groups' sizes are on the device, so tiles are chosen for the mean size, and the spread that even routing gives.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from tir_kernels.kinds import gemm, quantized
from tir_kernels.kinds.fitting import cover, first_fit
from tir_kernels.kinds.kind import Backend, Grid, Kind, Sizes, Space, Tuning, Workload, helper, register
from tir_kernels.kinds.waves import Tile, configs_of
from tir_kernels.specs import BYTES, Card, GemmConfig, RowsConfig, Spec
from tir_kernels.specs.experts import (
    HALVES_PAIRED,
    INTERLEAVED,
    Combine,
    Gate,
    GateBackward,
    Grouped,
    GroupedGemm,
    GroupedOuter,
    GroupedQuantized,
    Route,
)
from tir_kernels.specs.kernel import LINE

DECODE = "16 rows"
SIZES = ("E", "M", "N", "K")
FEWEST_OUTPUTS_TO_COPY = 8192  # see `is_worth_copying`


def is_worth_sorting(tokens: int, choices: int, experts: int) -> bool:
    """Sorting takes a launch, and pays only where choices share an expert. If those are few, L2 serves the second."""
    return tokens > 1 and 4 * tokens * choices > experts


def slots(rows: int, sizes: Sizes, unsorted: bool = False) -> float:
    """How many tiles of so many rows the groups take, if their sizes are Poisson's."""
    E, M, _, _ = sizes
    mean = M / max(E, 1)
    if unsorted or not M:
        return M
    if mean > 4 * rows:
        return E * (mean / rows + 0.5)
    likely = range(1, int(mean + 6 * math.sqrt(mean)) + 6)
    return E * sum(cover(n, rows) * math.exp(n * math.log(mean) - mean - math.lgamma(n + 1)) for n in likely)


def soonest(tiles: Mapping[str, Tile], sizes: Sizes, card: Card) -> str:
    """As `waves.soonest`."""

    def time(name: str) -> float:
        config, wave = tiles[name]
        return math.ceil(slots(config.rows, sizes) * cover(sizes[2], config.cols) / card.multiprocessors) * wave

    return min(tiles, key=time)


def fits_rows(rows: int, sizes: Sizes) -> bool:
    """Whether nearly all groups fit one tile of so many rows."""
    mean = sizes[1] / max(sizes[0], 1)
    return mean + 1.5 * math.sqrt(mean) <= rows


@cache
def mma_tiles(spec: GroupedGemm, card: Card) -> dict[str, Tile]:
    """The times are those of the dense product's tiles."""
    line = LINE // BYTES[spec.dtype]
    # Decoding streams weights. Two thread blocks share a multiprocessor, so one loads while the other starts or ends.
    decode = GemmConfig(16, 64, line, 1, 2, slices=2, stages=4)
    tiles = {DECODE: Tile(first_fit(spec, card, decode, replace(decode, stages=3), together=2), 8)}
    if spec.ids or spec.pairing == INTERLEAVED:
        return tiles
    tiles["64 x 128"] = Tile(GemmConfig(64, 128, line, 2, 2, stages=4), 22)
    tiles["128 x 128"] = Tile(GemmConfig(128, 128, line // 2, 2, 2, stages=4), 38)
    tiles["128 x 256"] = Tile(GemmConfig(128, 256, line, 2, 4), 71)
    if spec.dtype == "float32":  # which has no registers for the larger tiles' gathered rows
        return {DECODE: tiles[DECODE], "64 x 64": Tile(GemmConfig(64, 64, line, 2, 2, stages=4), 15.3)}
    return {name: tile for name, tile in tiles.items() if tile.config.shared_bytes(spec) <= card.shared_bytes}


def wgmma_tiles(spec: GroupedGemm | GroupedOuter, *names: str) -> dict[str, Tile]:
    """Gathered rows cannot be shared by a cluster."""
    tiles = {name: gemm.WGMMA_TILES[name] for name in names}
    if spec.dtype == "float32":
        return {}
    return {name: Tile(replace(c, cluster=1) if spec.gathered else c, wave) for name, (c, wave) in tiles.items()}


def hopper_tiles(spec: GroupedGemm, card: Card) -> dict[str, Tile]:
    by_mma, by_wgmma = mma_tiles(spec, card), wgmma_tiles(spec, "128 x 256", "128 x 128", "64 x 128")
    return by_wgmma and (by_mma if len(by_mma) == 1 else {DECODE: by_mma[DECODE], **by_wgmma})


def dense_backend(schedule: str, tiles_of: Callable[..., dict[str, Tile]], space: Space) -> Backend:
    def regime(spec: GroupedGemm, sizes: Sizes, card: Card) -> str:
        larger = {name: tile for name, tile in tiles_of(spec, card).items() if name != DECODE}
        return DECODE if fits_rows(16, sizes) else soonest(larger, sizes, card)

    return Backend(schedule, lambda spec, card: configs_of(tiles_of(spec, card)), regime, space)


def without_gate(spec: Grouped) -> Grouped:
    return replace(spec, pairing=None, activation=None, formula=None)


def gate_alone(spec: Grouped) -> Gate:
    return Gate(spec.dtype, spec.pairing, spec.activation, formula=spec.formula)


def can_copy(spec: Grouped, arch: str) -> bool:
    return arch == "sm_90a" and spec.gathered and not spec.ids and spec.dtype != "float32"


def is_worth_copying(sizes: Sizes) -> bool:
    """Whether to gather the rows once, into a copy that TMA can load and the two thread blocks of a cluster can share.

    Otherwise each column of tiles gathers them again by cp.async, which slows wgmma's main loop. The copy takes as long
    as multiplying by some 500 outputs, so it pays only in a wide layer, and only where the groups fill their tiles.
    """
    return sizes[2] >= FEWEST_OUTPUTS_TO_COPY and not fits_rows(128, sizes)


def copying_detour(spec: Grouped, sizes: Sizes, card: Card, arch: str) -> Grouped:
    return replace(spec, gathered=False) if can_copy(spec, arch) and is_worth_copying(sizes) else spec


def copying_companions(spec: Grouped, configs: list[GemmConfig], arch: str) -> list[Spec]:
    return [replace(spec, gathered=False)] if can_copy(spec, arch) else []


def detour(spec: Grouped, sizes: Sizes, card: Card, arch: str) -> Grouped:
    """Interleaved columns would leave a tile's results in other threads than its store wants them in.

    That is no matter for the decoding tile, whose sums meet in shared memory. The others leave the gate to its kernel.
    """
    spec = copying_detour(spec, sizes, card, arch)
    is_awkward = spec.pairing == INTERLEAVED and arch != "cpu" and not spec.ids and not fits_rows(16, sizes)
    return without_gate(spec) if is_awkward else spec


def companions(spec: GroupedGemm, configs: list[GemmConfig], arch: str) -> list[Spec]:
    others = copying_companions(spec, configs, arch)
    if spec.pairing == INTERLEAVED and not spec.ids:
        others += [without_gate(spec), gate_alone(spec)]
    return others


def common(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    """`grouped_matmul` either way round, and `moe` with SiLU."""
    plain = GroupedGemm(dtype)
    first = replace(plain, pairing=HALVES_PAIRED, activation="silu", gathered=True)
    return [plain, replace(plain, b_transposed=True), *layer(first, plain)]


def common_quantized(dtype: str, head_dims: Sequence[int], arch: str) -> list[Spec]:
    plain = GroupedQuantized(dtype, scale_dtype=dtype)
    first = replace(plain, pairing=HALVES_PAIRED, activation="silu", gathered=True)
    return [] if dtype == "float32" else layer(first, plain)


def layer(first: Grouped, second: Grouped, ids: str = "int64") -> list[Spec]:
    """All that a layer with these two products launches in inference."""
    sums = (Combine(first.dtype, ids, weights) for weights in (first.dtype, "float32"))
    return list(dict.fromkeys(spec for each in sums for spec in sorted_or_not(each, (first, second))))


def sorted_or_not(combine: Combine, listed: Sequence[Spec]) -> list[Spec]:
    """A layer sorts its choices only for enough tokens, so a list that was recorded at one size lacks the other way."""
    if not combine.weights:  # it sums gradients, and the backward pass always sorts
        return []
    products = [spec for spec in listed if isinstance(spec, Grouped) and spec.dtype == combine.dtype]
    return [
        *(replace(spec, ids=ids) for spec in products for ids in (None, combine.ids)),
        Route("float32", combine.ids),
        *(replace(combine, sorted=is_sorted) for is_sorted in (False, True)),
    ]


@cache
def decoding_configs(spec: GroupedQuantized, card: Card) -> dict[str, GemmConfig]:
    """With few experts at work the tiles are narrow and K is sliced, as for one weight.

    With many there are thread blocks enough. Wide tiles then keep each going for longer between its start and its end.
    """
    fit = partial(quantized.fitted, spec, card)
    configs = {
        "8 rows, narrow": fit(8, 32, warps=1, slices=8, stages=3),
        "8 rows": fit(8, 32, warps=1, slices=4, stages=3),
        "8 rows, wide": fit(8, 128, warps=4, slices=1, stages=4),
    }
    if not spec.ids:
        configs["16 rows"] = fit(16, 64, warps=1, slices=4, stages=3)
        configs["16 rows, wide"] = fit(16, 128, warps=2, slices=2, stages=3)
    return configs


@cache
def quantized_tiles(spec: GroupedQuantized, card: Card, by_wgmma: bool) -> dict[str, Tile]:
    if spec.ids:
        return {}
    if not by_wgmma:
        return {name: quantized.mma_tiles(spec, card)[name] for name in ("32 rows, wide", "64 rows")}
    # Groups would leave taller tiles too empty. Interleaved sums meet in shared memory, where wide ones do not fit.
    wide = () if spec.pairing == INTERLEAVED else ("128 rows, wide", "64 rows, wide")
    return quantized.wgmma_tiles(spec, card, *wide, "128 rows", "64 rows", "32 rows")


def quantized_backend(schedule: str, by_wgmma: bool, space: Space) -> Backend:
    def configs(spec: GroupedQuantized, card: Card) -> dict[str, GemmConfig]:
        return decoding_configs(spec, card) | configs_of(quantized_tiles(spec, card, by_wgmma))

    def regime(spec: GroupedQuantized, sizes: Sizes, card: Card) -> str:
        if not (spec.ids or fits_rows(16, sizes)):
            return soonest(quantized_tiles(spec, card, by_wgmma), sizes, card)
        rows = 8 if spec.ids or fits_rows(8, sizes) else 16
        outputs = slots(rows, sizes, bool(spec.ids)) * sizes[2] / card.multiprocessors  # of each multiprocessor
        if outputs >= 6 * 128:
            return f"{rows} rows, wide"
        return "8 rows, narrow" if rows == 8 and outputs <= 64 and sizes[3] >= 4096 else f"{rows} rows"

    return Backend(schedule, configs, regime, space)


def outer_configs(spec: GroupedOuter, card: Card) -> dict[str, GemmConfig]:
    if spec.dtype == "float32":
        return {"any": GemmConfig(64, 64, 32, 2, 2, stages=4)}
    return {"any": GemmConfig(128, 128, 32, 2, 2, stages=4)}


def grid(config: GemmConfig, spec: Grouped, sizes: Sizes, card: Card) -> Grid:
    _, M, N, K = sizes
    blocks, step = (
        math.ceil(slots(config.rows, sizes, bool(spec.ids))) * cover(N, config.cols),
        config.depth * config.slices,
    )
    return Grid(blocks, cover(K, step), M * N * K / (blocks * cover(K, step) * config.rows * config.cols * step))


def outer_grid(config: GemmConfig, spec: GroupedOuter, sizes: Sizes, card: Card) -> Grid:
    E, M, N, K = sizes
    return gemm.grid(config, spec, (E, N, K, cover(M, E)), card)


def ragged(spec: Spec) -> list[Workload]:
    """Groups that no tile divides, of several tiles each and of a few rows each."""
    return [Workload(spec, sizes) for sizes in ((3, 421, 288, 328), (9, 14, 96, 1160))]


def obstacle(spec: Grouped, sizes: Sizes) -> str | None:
    return "a gate of one's own takes numbers that its spec does not hold" if spec.formula else None


def mma_rule(config: GemmConfig, spec: GroupedGemm | GroupedOuter) -> bool:
    pairing = getattr(spec, "pairing", None)
    return gemm.suits_mma(config, spec) and (pairing != INTERLEAVED or config.slices > 1)


def wgmma_rule(config: GemmConfig, spec: GroupedGemm | GroupedOuter) -> bool:
    """A gate's runs are whole panels of a weight that is stored either way round."""
    pairing = getattr(spec, "pairing", None)
    has_runs = not pairing or (pairing == HALVES_PAIRED and config.cols % 128 == 0)
    return gemm.wgmma_rule(config, spec) and has_runs and not (spec.gathered and config.cluster > 1)


def quantized_rule(config: GemmConfig, spec: GroupedQuantized) -> bool:
    """A gate's runs are whole tiles of codes."""
    rule = quantized.wgmma_rule if config.specialized else quantized.mma_rule
    return rule(config, spec) and not (spec.pairing and config.cols % 32)


MMA_SPACE = Space({k: v for k, v in gemm.MMA_SPACE.values.items() if k not in ("split", "through_registers")}, mma_rule)
WGMMA_SPACE = Space(gemm.WGMMA_SPACE.values, wgmma_rule)
MMA_GEMM, STREAMS = "tir_kernels.schedules.sm80.gemm:schedule", "tir_kernels.schedules.sm80.streams"

register(
    Kind(
        GroupedGemm,
        "tir_kernels.definitions.grouped:grouped_gemm",
        cpu=gemm.CPU,
        sm_80=dense_backend(MMA_GEMM, mma_tiles, MMA_SPACE),
        sm_90a=dense_backend("tir_kernels.schedules.sm90.grouped:schedule", hopper_tiles, WGMMA_SPACE),
        detour=detour,
        companions=companions,
        common=common,
        tuning=Tuning(SIZES, gemm.block, grid, "tir_kernels.tuning.grouped:product", ragged, obstacle=obstacle),
    )
)
register(
    Kind(
        GroupedQuantized,
        "tir_kernels.definitions.grouped:grouped_quantized",
        cpu=replace(quantized.CPU, space=Space(quantized.CPU_SPACE.values | {"cols": (32, 64)})),
        sm_80=quantized_backend(
            "tir_kernels.schedules.sm80.grouped:schedule_quantized",
            False,
            Space(quantized.MMA_SPACE.values, quantized_rule),
        ),
        sm_90a=quantized_backend(
            "tir_kernels.schedules.sm90.grouped:schedule_quantized",
            True,
            Space(quantized.WGMMA_SPACE.values, quantized_rule),
        ),
        detour=copying_detour,
        companions=copying_companions,
        common=common_quantized,
        tuning=Tuning(SIZES, gemm.block, grid, "tir_kernels.tuning.grouped:product", ragged, obstacle=obstacle),
    )
)
register(
    Kind(
        GroupedOuter,
        "tir_kernels.definitions.grouped:grouped_outer",
        cpu=gemm.CPU,
        sm_80=Backend(MMA_GEMM, outer_configs, space=MMA_SPACE),
        sm_90a=Backend(
            "tir_kernels.schedules.sm90.gemm:schedule",
            lambda spec, card: configs_of(wgmma_tiles(spec, "128 x 256")),
            space=WGMMA_SPACE,
        ),
        tuning=Tuning(SIZES, gemm.block, outer_grid, "tir_kernels.tuning.grouped:outer", ragged),
    )
)
IN_ROWS, IN_FRAGMENTS = f"{STREAMS}:schedule_in_rows", f"{STREAMS}:schedule_in_fragments"
register(helper(Route, "tir_kernels.definitions.routing:route", IN_ROWS, RowsConfig(1, 512, warps=16, parts=8)))
COMBINE = helper(Combine, "tir_kernels.definitions.routing:combine", IN_ROWS, RowsConfig(1, 1024, parts=8))
register(replace(COMBINE, successors=sorted_or_not))
register(helper(Gate, "tir_kernels.definitions.gates:gate", IN_FRAGMENTS, RowsConfig(64, 64)))
register(helper(GateBackward, "tir_kernels.definitions.gates:gate_backward", IN_FRAGMENTS, RowsConfig(64, 64)))
