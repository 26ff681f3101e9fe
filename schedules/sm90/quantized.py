"""The dequantizing matmul for many rows. Converted codes are wgmma's left operand, which may stay in registers."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import FOLD, MAP, PRODUCT, STORE
from tir_kernels.schedules.memory import copy_out
from tir_kernels.schedules.roles import named, place_buffers
from tir_kernels.schedules.sm80.gemm import OUTPUT, sum_through_shared
from tir_kernels.schedules.sm80.quantized import convert_codes, load_words
from tir_kernels.schedules.sm90.steps import load_by_tma, multiply_all
from tir_kernels.schedules.threads import Warps, by_team, by_warp, in_fragments, launch
from tir_kernels.specs import GemmConfig, QuantizedMatmul


def schedule(sch: Schedule, spec: QuantizedMatmul, config: GemmConfig) -> None:
    """Each group of warps takes 64 outputs. While one converts or scales, another's product runs."""
    warps = Warps(config.warp_cols, config.warp_rows, config.slices, grouped=True)
    launch(sch)
    place_buffers(sch, shared=["out_tile" if config.slices == 1 else "ended"])
    load_by_tma(sch, config.stages)
    others = [name for name in named(sch, MAP, FOLD, STORE) if name not in OUTPUT]
    load_words(sch, warps)
    multiply_all(sch, named(sch, PRODUCT), warps)
    for name in others:
        if name.startswith("integers"):
            convert_codes(sch, spec, by_warp(sch, by_team(sch, name, warps), warps))
        else:
            in_fragments(sch, name, warps)
    if config.slices == 1:
        transpose_through_shared(sch, warps)
    else:
        sum_through_shared(sch, warps, transposed=True)


def transpose_through_shared(sch: Schedule, warps: Warps) -> None:
    """Each thread finishes the sums that it holds, whose rows are the result's columns."""
    in_fragments(sch, "ended", warps)
    sch.reorder(*sch.get_loops("out_tile")[::-1])
    in_fragments(sch, "out_tile", warps)
    copy_out(sch, "out", warps)
