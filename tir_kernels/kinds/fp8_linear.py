"""An FP8 layer whose input is rounded to FP8 too, and the kernel that rounds it. Sizes are (1, M, N, K)."""

from dataclasses import asdict
from functools import partial

from tir_kernels.kinds.kind import CPU_SCHEDULE, Backend, Kind, Sizes, fixed, kind_of, register
from tir_kernels.kinds.scaled import promoted
from tir_kernels.kinds.waves import Tile, configs_of, soonest
from tir_kernels.specs import Card, GemmConfig, QuantizedMatmul, RowsConfig, Spec
from tir_kernels.specs.scaled import BLOCK, Fp8Linear, RoundRows

FEWEST_ROWS = 256  # with fewer, the time goes on reading the weight, and rounding the input gains nothing
# Thread blocks start early on the few multiprocessors that the kernel ahead has left idle. Were there only a few large
# ones, all would crowd onto those.
ONE_ROW = RowsConfig(1, 2048)

by_outputs = partial(promoted, cols=128, warp_cols=8)
TILES = {
    "256 rows": Tile(by_outputs(256, stages=3, strips=2), wave=26),
    "128 rows": Tile(by_outputs(128, stages=5), wave=14),
}


def weight_only(spec: Fp8Linear) -> QuantizedMatmul:
    return QuantizedMatmul(**asdict(spec))


def detour(spec: Fp8Linear, sizes: Sizes, card: Card, arch: str) -> Spec:
    """Where rounding the input would cost accuracy and gain no speed, it stays in 16 bits.

    The CPU rounds it as Hopper does, so that the effect on a model can be measured without one.
    """
    if arch != "sm_80" and sizes[1] >= FEWEST_ROWS:
        return spec
    usual = weight_only(spec)
    return kind_of(usual).detour(usual, sizes, card, arch)


def companions(spec: Fp8Linear, configs: list[GemmConfig], arch: str) -> list[Spec]:
    return [weight_only(spec), RoundRows(spec.dtype)] if configs else [weight_only(spec)]


def no_configs(spec: Spec, card: Card) -> dict[str, GemmConfig]:
    return {}


SCHEDULE = "tir_kernels.schedules.sm90.fp8_linear:schedule"
ROUNDING_SCHEDULE = "tir_kernels.schedules.sm90.rounding:schedule"
register(
    Kind(
        Fp8Linear,
        "tir_kernels.definitions.fp8_linear:fp8_linear",
        cpu=Backend(CPU_SCHEDULE, fixed(GemmConfig(32, 32, BLOCK))),
        sm_80=Backend(SCHEDULE, no_configs),  # every call takes the detour
        sm_90a=Backend(
            SCHEDULE, lambda spec, card: configs_of(TILES), lambda spec, sizes, card: soonest(TILES, sizes, card)
        ),
        detour=detour,
        companions=companions,
    )
)
register(
    Kind(
        RoundRows,
        "tir_kernels.definitions.fp8_linear:round_rows",
        cpu=Backend(CPU_SCHEDULE, fixed(ONE_ROW)),
        sm_80=Backend(ROUNDING_SCHEDULE, no_configs),  # it has no instruction that rounds to FP8, and no use for one
        sm_90a=Backend(ROUNDING_SCHEDULE, fixed(ONE_ROW)),
    )
)
