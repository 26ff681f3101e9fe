"""Attention: a thread block holds a tile of one side and scans the other, and each warp takes a band of its rows."""

from tvm.ir import TensorLoad
from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import ADD
from tir_kernels.intrinsics.warp import SHARED
from tir_kernels.lowering.ir import find, shape_of
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import Blocks, place_buffers, read_index, value_of, writer, written
from tir_kernels.schedules.sm80.steps import elementwise, hold_left_operands, multiply
from tir_kernels.schedules.threads import Warps, in_fragments, launch
from tir_kernels.specs import Attention, AttentionBackward, AttentionConfig, BackwardConfig


def schedule(sch: Schedule, spec: Attention, config: AttentionConfig) -> None:
    blocks, warps = Blocks(sch), Warps(config.warps)
    launch(sch, config.group, over=2, reverse=True)  # under a causal mask the last tiles take longest
    place_buffers(sch, shared=[] if config.split else blocks.results)
    for load in blocks.loads:
        copy_in(sch, load, warps)
    if config.hold_q:
        hold_left_operands(sch, blocks, warps)
    for product in blocks.products:
        multiply(sch, product, warps, spec.tf32)
    elementwise(sch, blocks.elementwise, warps)
    pipeline(sch, config.stages)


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
    """Each block that adds into global memory, with the product that it adds: a step's share of dQ."""
    return {add: writer(sch, find(value_of(sch, add).b, TensorLoad)[0].source) for add in blocks.with_role(ADD)}


def regrid(sch: Schedule, product: str, blocks: Blocks, warps: Warps) -> Warps:
    """dQ sums over the keys, which are spread over the warps. So dS passes through shared memory to another grid."""
    left = written(sch, blocks.left[product])
    if left.scope() != SHARED:
        passed = sch.cache_read(product, read_index(sch, product, left), SHARED, [product])
        in_fragments(sch, passed, warps, paired=True)
    return warps.over(*shape_of(written(sch, product)))
