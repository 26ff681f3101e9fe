"""Attention: each warpgroup holds 64 rows of one side, and keeps a product running beside its other work."""

from dataclasses import replace

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import ADD, EAGER, FOLD, RESCALE_TEST
from tir_kernels.lowering import marks
from tir_kernels.schedules.roles import Blocks, main_loops, only, place_buffers
from tir_kernels.schedules.sm80 import steps
from tir_kernels.schedules.sm80.attention import atomic_products, regrid, shared_in_backward, softmax_and_output
from tir_kernels.schedules.sm90.steps import elementwise, load_by_tma, multiply, start_in_order
from tir_kernels.schedules.threads import Warps, launch
from tir_kernels.specs import Attention, AttentionBackward, AttentionConfig, BackwardConfig


def schedule(sch: Schedule, spec: Attention, config: AttentionConfig) -> None:
    """The product with V lags: it is issued behind the next step's with K, and runs beside that step's softmax.

    Warpgroups that share a band of rows each find all its scores. That costs less than exchanging them would.
    """
    blocks, warps = Blocks(sch), Warps(config.warps, config.warp_cols, grouped=True)
    launch(sch, config.group, over=2, reverse=True)
    place_buffers(sch, shared=blocks.results)
    load_by_tma(sch, blocks, config.stages, held=1 + config.ahead)
    (with_keys, with_values), (softmax, output) = blocks.products, softmax_and_output(blocks)
    by_rows = replace(warps, whole_rows=True)
    issues = {with_keys: multiply(sch, with_keys, by_rows), with_values: multiply(sch, with_values, warps)}
    steps.elementwise(sch, softmax, by_rows)
    elementwise(sch, output, warps, config.outgoing)

    scan = only(main_loops(sch), "scan")
    sch.annotate(scan, marks.OVERLAP, 1)
    sch.annotate(scan, marks.TURNS, int(config.turns))
    sch.annotate(issues[with_values], marks.LAG, 1)
    *_, row_sums = (name for name in blocks.with_role(FOLD) if name in blocks.in_scans)
    beside = [*blocks.with_role(RESCALE_TEST), row_sums, blocks.left[with_values]]
    start_in_order(sch, [with_keys, *blocks.with_role(EAGER), with_values, *beside], issues)


def schedule_backward(sch: Schedule, spec: AttentionBackward, config: BackwardConfig) -> None:
    """dP runs beside the exponentials, and dV beside dS. dQ goes ahead of dK, which then runs beside dQ's atomics."""
    blocks, warps = Blocks(sch), Warps(config.warp_rows, config.warp_cols, grouped=True)
    launch(sch, config.group, over=2, reverse=spec.gradients == "q")
    place_buffers(sch, shared=shared_in_backward(blocks, warps))
    load_by_tma(sch, blocks, config.stages, held=1 + config.ahead)
    atomics, issues = atomic_products(sch, blocks), {}
    for add, product in atomics.items():
        grid = regrid(sch, product, blocks, warps)
        issues[product] = multiply(sch, product, grid)
        steps.elementwise(sch, [add], grid)
    *earlier, last = others = [product for product in blocks.products if product not in issues]
    issues |= {product: multiply(sch, product, warps) for product in others}
    elementwise(sch, [name for name in blocks.elementwise if name not in atomics], warps, config.outgoing)
    # A score_mod's own work ends before dQ takes its registers: the sloped weights, and its tensors' gradients.
    learning = [name for name in blocks.with_role(ADD) if name in blocks.in_scans and name not in atomics]
    order = [*earlier[:2], *blocks.with_role(EAGER), *earlier[2:], *learning]
    start_in_order(sch, [*order, *atomics.values(), last, *atomics], issues)
