"""Attention: a thread block holds a tile of one side and scans the other, and each warp takes a band of its rows."""

from dataclasses import replace

from tvm.ir import TensorLoad
from tvm.s_tir import Schedule
from tvm.tirx import Buffer

from tir_kernels.definitions.blocks import ADD
from tir_kernels.intrinsics.warp import SHARED
from tir_kernels.lowering.ir import find, shape_of
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import Blocks, only, place_buffers, read_index, value_of, writer, written
from tir_kernels.schedules.sm80.steps import elementwise, hold_left_operands, multiply
from tir_kernels.schedules.threads import Warps, in_fragments, launch
from tir_kernels.specs import Attention, AttentionBackward, AttentionConfig, BackwardConfig


def schedule(sch: Schedule, spec: Attention, config: AttentionConfig) -> None:
    """Warps that share a band of rows share out both products' columns. Each does the softmax of the whole band."""
    blocks, warps = Blocks(sch), Warps(config.warps, config.warp_cols)
    launch(sch, config.group, over=2, reverse=True)  # under a causal mask the last tiles take longest
    place_buffers(sch, shared=[] if config.split else blocks.results)
    for load in blocks.loads:
        copy_in(sch, load, warps)
    if config.hold_q:
        hold_left_operands(sch, blocks, warps)
    if warps.cols > 1:
        scores = blocks.products[0]
        pass_through_shared(sch, only(blocks.readers(scores), "reader of the scores"), written(sch, scores), warps)
    for product in blocks.products:
        multiply(sch, product, warps, spec.tf32)
    softmax, output = softmax_and_output(blocks)
    elementwise(sch, softmax, replace(warps, whole_rows=True))
    elementwise(sch, output, warps)
    pipeline(sch, config.stages)


def softmax_and_output(blocks: Blocks) -> tuple[list[str], list[str]]:
    """The elementwise blocks that work on scores and rows, and those that work on the product with the values."""
    output = blocks.fed_by(blocks.products[-1:])
    return [name for name in blocks.elementwise if name not in output], [
        name for name in blocks.elementwise if name in output
    ]


def pass_through_shared(sch: Schedule, reader: str, tile: Buffer, warps: Warps) -> None:
    """The warps write a tile that they hold in registers to shared memory, for `reader` to take another way."""
    in_fragments(sch, sch.cache_read(reader, read_index(sch, reader, tile), SHARED, [reader]), warps, paired=True)


def schedule_backward(sch: Schedule, spec: AttentionBackward, config: BackwardConfig) -> None:
    blocks, warps = Blocks(sch), Warps(config.warp_rows, config.warp_cols)
    launch(sch, config.group, over=2, reverse=spec.gradients == "q")
    place_buffers(sch, shared=shared_in_backward(blocks, warps))
    for load in blocks.loads:
        copy_in(sch, load, warps)
    if config.hold:
        hold_left_operands(sch, blocks, warps)
    atomics = atomic_products(sch, blocks)
    for add, product in atomics.items():
        grid = regrid(sch, product, blocks, warps)
        multiply(sch, product, grid, spec.tf32)
        elementwise(sch, [add], grid)
    for product in blocks.products:
        if product not in atomics.values():
            multiply(sch, product, warps, spec.tf32)
    elementwise(sch, [name for name in blocks.elementwise if name not in atomics], warps)
    pipeline(sch, config.stages)


def shared_in_backward(blocks: Blocks, warps: Warps) -> list[str]:
    """Where warps share a row of the scores, each needs the others' P and dS for the products that follow."""
    return [*blocks.results, *(blocks.computed_operands if warps.cols > 1 else ())]


def atomic_products(sch: Schedule, blocks: Blocks) -> dict[str, str]:
    """Each block that adds into global memory at every step, with the product that it adds: the step's share of dQ."""
    adding = [name for name in blocks.with_role(ADD) if name in blocks.in_scans]
    added = {add: writer(sch, find(value_of(sch, add).b, TensorLoad)[0].source) for add in adding}
    return {add: source for add, source in added.items() if source in blocks.products}


def regrid(sch: Schedule, product: str, blocks: Blocks, warps: Warps) -> Warps:
    """dQ sums over the keys, which are spread over the warps. So dS passes through shared memory to another grid."""
    left = written(sch, blocks.left[product])
    if left.scope() != SHARED:
        pass_through_shared(sch, product, left, warps)
    return warps.over(*shape_of(written(sch, product)))
