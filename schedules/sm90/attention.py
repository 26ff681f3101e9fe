"""Attention: each group of warps holds 64 rows of one side, and keeps a product running beside its other work."""

from tvm.s_tir import Schedule

from tir_kernels.definitions.blocks import ADD, ALARM, FOLD, MAP, PRODUCT, SELDOM, STORE
from tir_kernels.lowering import marks
from tir_kernels.schedules.roles import named, place_buffers
from tir_kernels.schedules.sm80 import steps
from tir_kernels.schedules.sm80.attention import pass_score_gradients
from tir_kernels.schedules.sm90.steps import elementwise, load_by_tma, multiply, multiply_all, start_in_order
from tir_kernels.schedules.threads import Warps, launch
from tir_kernels.specs import Attention, AttentionBackward, AttentionConfig, BackwardConfig

# dP runs beside the exponentials, dV beside dS, and dK beside the atomics.
BACKWARD = ("dots", "dp", "new_dv", "dq", "new_dk", "new_dq", "add_dq")


def schedule(sch: Schedule, spec: Attention, config: AttentionConfig) -> None:
    """The product with V lags: it is issued behind the next step's with K, and runs beside that step's softmax."""
    warps = Warps(config.warps, grouped=True)
    launch(sch, config.group, over=2, reverse=True)
    place_buffers(sch, shared=steps.results(sch))
    load_by_tma(sch, config.stages, held=1 + config.ahead)
    others = named(sch, MAP, ALARM, SELDOM, FOLD, STORE)
    products = multiply_all(sch, named(sch, PRODUCT), warps)
    elementwise(sch, others, warps, config.outgoing)
    scan = sch.get_loops("keys")[-1]
    sch.annotate(scan, marks.OVERLAP, 1)
    sch.annotate(scan, marks.TURNS, int(config.turns))
    sch.annotate(products["new_acc"], marks.LAG, 1)
    start_in_order(sch, ("dots", "new_acc", "alarm", "new_sums", "p"), products)


def schedule_backward(sch: Schedule, spec: AttentionBackward, config: BackwardConfig) -> None:
    warps = Warps(config.warp_rows, config.warp_cols, grouped=True)
    launch(sch, config.group, over=2, reverse=spec.gradients == "q")
    place_buffers(sch, shared=[*steps.results(sch), *(("p", "ds") if config.warp_cols > 1 else ())])
    load_by_tma(sch, config.stages, held=1 + config.ahead)
    others, order = named(sch, MAP, FOLD, STORE), [name for name in BACKWARD if name in named(sch, PRODUCT, ADD)]
    products = {}
    if spec.gradients == "qkv":
        grid = pass_score_gradients(sch, spec, config, warps)
        products["dq"] = multiply(sch, "dq", grid)
        steps.elementwise(sch, named(sch, ADD), grid)
    products |= multiply_all(sch, [name for name in order if name not in ("dq", "add_dq")], warps)
    elementwise(sch, others, warps, config.outgoing)
    start_in_order(sch, order, products)
