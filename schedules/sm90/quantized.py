"""The dequantizing matmul for many rows. Converted codes are wgmma's left operand, which may stay in registers."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import CONVERT
from tir_kernels.schedules.memory import copy_out
from tir_kernels.schedules.roles import Blocks, place_buffers
from tir_kernels.schedules.sm80.gemm import finish_through_shared
from tir_kernels.schedules.sm80.quantized import convert_codes, load_words
from tir_kernels.schedules.sm90.steps import load_by_tma, multiply
from tir_kernels.schedules.threads import Warps, by_team, by_warp, in_fragments, launch
from tir_kernels.specs import GemmConfig
from tir_kernels.specs.products import Codes


def schedule(sch: Schedule, spec: Codes, config: GemmConfig, group: int = 1) -> None:
    """Each warpgroup takes 64 or 128 outputs. While one converts or scales, another's product runs."""
    exchange = spec.exchanges_sums(config)
    blocks, warps = Blocks(sch), Warps(config.warp_cols, config.warp_rows, config.slices, grouped=True)
    launch(sch, group)
    place_buffers(sch, shared=blocks.epilogue[:1] if exchange else blocks.results)
    load_by_tma(sch, blocks, config.stages)
    words = load_words(sch, blocks, warps)
    for product in blocks.products:
        multiply(sch, product, warps)
    for name in blocks.elementwise:
        if blocks.roles[name] == CONVERT:
            convert_codes(sch, spec, by_warp(sch, by_team(sch, name, warps), warps), config.prescaled)
        elif name not in (words, *blocks.epilogue):
            in_fragments(sch, name, warps)
    if exchange:
        finish_through_shared(sch, blocks.epilogue, warps, transposed=True)
    else:
        transpose_through_shared(sch, blocks.epilogue, warps)


def transpose_through_shared(sch: Schedule, epilogue: list[str], warps: Warps) -> None:
    """Each thread finishes the sums that it holds, whose rows are the result's columns."""
    sums, result, store = epilogue
    in_fragments(sch, sums, warps)
    sch.reorder(*reversed(sch.get_loops(result)))
    in_fragments(sch, result, warps)
    copy_out(sch, store, warps)
