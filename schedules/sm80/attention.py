"""Attention: a thread block holds a tile of one side and scans the other, and each warp takes a band of its rows."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import ADD, ALARM, FOLD, LOAD, MAP, PRODUCT, SELDOM, STORE
from tir_kernels.intrinsics.warp import SHARED
from tir_kernels.schedules.memory import copy_in, pipeline
from tir_kernels.schedules.roles import named, place_buffers, read_index, written
from tir_kernels.schedules.sm80.steps import elementwise, hold, multiply, results
from tir_kernels.schedules.threads import Warps, in_fragments, launch
from tir_kernels.specs import Attention, AttentionBackward, AttentionConfig, BackwardConfig

HELD = {"q": "qo", "k": "kv", "v": "k", "kv": "kv", "qkv": "v", "mask": ""}  # the tiles that are only left operands


def schedule(sch: Schedule, spec: Attention, config: AttentionConfig) -> None:
    warps = Warps(config.warps)
    launch(sch, config.group, over=2, reverse=True)  # under a causal mask the last tiles take longest
    place_buffers(sch, shared=[] if config.split else results(sch))
    for name in named(sch, LOAD):
        copy_in(sch, name, warps)
    if config.hold_q:
        hold(sch, "keys", "q", warps)
    others = named(sch, MAP, ALARM, SELDOM, FOLD, STORE)
    for name in named(sch, PRODUCT):
        multiply(sch, name, warps, spec.tf32)
    elementwise(sch, others, warps)
    pipeline(sch, config.stages)


def schedule_backward(sch: Schedule, spec: AttentionBackward, config: BackwardConfig) -> None:
    warps = Warps(config.warp_rows, config.warp_cols)
    launch(sch, config.group, over=2, reverse=spec.gradients == "q")
    # Where warps share a row of the scores, each needs the others' weights for the products that follow.
    place_buffers(sch, shared=[*results(sch), *(("p", "ds") if config.warp_cols > 1 else ())])
    for name in named(sch, LOAD):
        copy_in(sch, name, warps)
    if config.hold:
        for tile in HELD[spec.gradients]:
            hold(sch, "keys" if spec.gradients == "q" else "heads", tile, warps)
    others, products = named(sch, MAP, FOLD, STORE), named(sch, PRODUCT)
    if spec.gradients == "qkv":
        products.remove("dq")
        grid = pass_score_gradients(sch, spec, config, warps)
        multiply(sch, "dq", grid, spec.tf32)
        elementwise(sch, named(sch, ADD), grid)
    for name in products:
        multiply(sch, name, warps, spec.tf32)
    elementwise(sch, others, warps)
    pipeline(sch, config.stages)


def pass_score_gradients(sch: Schedule, spec: AttentionBackward, config: BackwardConfig, warps: Warps) -> Warps:
    """dq sums over the keys, which are spread over the warps. So dS passes through shared memory to another grid."""
    if config.warp_cols == 1:
        spill = sch.cache_read("dq", read_index(sch, "dq", written(sch, "ds")), SHARED, ["dq"])
        in_fragments(sch, spill, warps, paired=True)
    return warps.over(config.cols, config.width(spec.head_dim))
