"""Steps on mma fragments, from which the sm_80 schedules are composed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import TensorLoad
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tir_kernels.definitions.blocks import ADD, FOLD, RESCALE, RESCALE_TEST, ROLE, STORE
from tir_kernels.intrinsics.ldmatrix import fragment_shape, ldmatrix
from tir_kernels.intrinsics.mma import depth_of, mma
from tir_kernels.intrinsics.reduce import row_reduction
from tir_kernels.intrinsics.warp import LOCAL, SHARED
from tir_kernels.lowering import marks
from tir_kernels.lowering.ir import find, item_bytes, mentions
from tir_kernels.schedules.memory import copy_out
from tir_kernels.schedules.roles import (
    Blocks,
    all_blocks,
    all_scans,
    block_of,
    copied_tile,
    operand_dtypes,
    operands,
    read_index,
    role_of,
    value_of,
    written,
)
from tir_kernels.schedules.threads import Warps, by_lane, by_team, by_warp, extent, in_fragments, unroll

# The roles that the lowering has to know of.
MARKED = {ADD: marks.ATOMIC, RESCALE_TEST: marks.RESCALE_TEST, RESCALE: marks.RESCALE}


def tensorize(sch: Schedule, loops: Sequence[LoopRV], shape: Sequence[int], intrinsic: str) -> LoopRV:
    """Cover two loops with an intrinsic of this shape. Gives the outermost loop over its instances."""
    (i, rows), (j, cols) = (sch.split(loop, [None, size]) for loop, size in zip(loops, shape, strict=True))
    sch.reorder(i, j, rows, cols)
    unroll(sch, i, j)
    sch.tensorize(rows, intrinsic)
    return i


def load_fragments(sch: Schedule, block: SBlockRV, loops: Sequence[LoopRV], order: str, transposed: bool) -> LoopRV:
    """A warp's share of a shared tile, by ldmatrix unless the elements are float32. `loops` follow the tile's axes."""
    fragment = sch.get(block).writes[0].source
    if transposed:
        sch.transform_layout(block, ("write", 0), swap_last_two(len(fragment.shape)))
    if item_bytes(fragment) <= 2:
        shape = fragment_shape(str(fragment.dtype), order)[:: -1 if transposed else 1]
        return tensorize(sch, loops, shape, ldmatrix(str(fragment.dtype), order, transposed))
    if transposed:
        sch.reorder(*loops[::-1])
    return by_lane(sch, loops[:: -1 if transposed else 1], paired=not transposed)


def swap_last_two(rank: int) -> tirx.IndexMap:
    return tirx.IndexMap.from_func(lambda *at: (*at[:-2], at[-1], at[-2]), ndim=rank)


@dataclass(frozen=True)
class Computed:
    """The block that computes a left operand, to be run `step` columns at a time as they are needed."""

    block: str
    step: int


def multiply(
    sch: Schedule, name: str, warps: Warps, one_pass: bool = False, prefetch: bool = False, left: Computed | None = None
) -> None:
    """Put a product on the tensor cores. Operands in shared memory are loaded a step of the reduction at a time.

    With `prefetch` that happens one step early, in a pipeline.
    """
    block, dtypes = sch.get_sblock(name), operand_dtypes(sch, name)
    *share, k = by_team(sch, block, warps)
    i, j = by_warp(sch, share, warps)
    start = sch.decompose_reduction(block, i)
    by_lane(sch, sch.get_loops(start)[-2:])
    hide_initial_reads(sch, block)

    thin = extent(sch, j) % 16 != 0
    i, rows = sch.split(i, [None, 16])
    j, halves, cols = sch.split(j, [None, 1 if thin else 2, 8])
    k, pairs, depth = sch.split(k, [None, 2 if thin else left.step // 16 if left else 1, depth_of(dtypes[0])])
    # Prefetched fragments are all at hand, so the larger operand can stay in the reuse cache for a whole row.
    sch.reorder(k, *((pairs, i, j) if prefetch else (j, pairs, i)), halves, rows, cols, depth)
    reduced = [sch.get(block).iter_vars[-1].var]
    (a, b), loads = operands(sch, block), []
    for index, operand, order, place in ((1, a, "a", k), (2, b, "thin" if thin else "b", k if prefetch else j)):
        if operand.source.scope() == SHARED:
            fragment = sch.cache_read(block, index, LOCAL, [block])
            sch.compute_at(fragment, place)
            transposed = not mentions(operand.indices[-1], reduced)
            loads.append(load_fragments(sch, fragment, sch.get_loops(fragment)[-2:], order, transposed))
    if left:
        sch.compute_at(left.block, k)
    unroll(sch, k, j, pairs, i, halves)
    sch.tensorize(rows, mma(*dtypes, one_pass))
    if prefetch:
        sch.annotate(k, marks.STEPS, 1)
        for nest in loads:
            sch.annotate(nest, marks.PREFETCH, 1)


def hide_initial_reads(sch: Schedule, block: SBlockRV) -> None:
    """decompose_reduction leaves the reads of the initial value on the update, where no intrinsic would match them."""
    sch.unsafe_hide_buffer_access(block, "read", list(range(1, len(sch.get(block).reads) - 2)))


def hold_left_operands(sch: Schedule, blocks: Blocks, warps: Warps) -> None:
    """A tile that is loaded before the scan, and is only ever a left operand, moves on to registers once."""
    scan = all_scans(sch)[0].body.block.name_hint
    for load in blocks.loads:
        if load not in blocks.in_scans and load in blocks.left.values() and load not in blocks.right.values():
            load_left(sch, sch.cache_read(scan, read_index(sch, scan, written(sch, load)), LOCAL), warps)


def load_left(sch: Schedule, block: SBlockRV, warps: Warps) -> None:
    rows, cols = by_team(sch, block, warps)
    load_fragments(sch, block, [*by_warp(sch, [rows], warps), cols], "a", False)


def load_elements(sch: Schedule, name: str, warps: Warps) -> None:
    """Bring the 16-bit tiles that an elementwise block reads (a mask, say) from shared memory by ldmatrix."""
    axes = [axis.var for axis in block_of(sch, name).iter_vars]
    for load in {load.source: load for load in find(value_of(sch, name), TensorLoad)}.values():
        if load.source.scope() == SHARED and item_bytes(load.source) == 2 and set(load.indices) == set(axes):
            transposed = load.indices[0].same_as(axes[1])
            fragment = sch.cache_read(name, read_index(sch, name, load.source), LOCAL, in_place(sch, load.source))
            way = -1 if transposed else 1
            loops = by_warp(sch, by_team(sch, fragment, warps)[::way], warps)[::way]
            sch.reorder(*loops)
            load_fragments(sch, fragment, loops, "a", transposed)


def in_place(sch: Schedule, tile: tirx.Buffer) -> list[str]:
    """The blocks that can take a shared tile from fragments. One that reads it at other places than its own cannot.

    An empty list, as for `cache_read`, stands for all.
    """
    readers = {
        block.name_hint: all(isinstance(index, tirx.Var) for load in loads for index in load.indices)
        for block in all_blocks(sch)
        if ROLE in block.annotations and (loads := [x for x in find(block.body, TensorLoad) if x.source.same_as(tile)])
    }
    return [] if all(readers.values()) else [name for name, is_plain in readers.items() if is_plain]


def reduce_rows(sch: Schedule, name: str, warps: Warps) -> None:
    rows, cols = sch.get_loops(name)
    (rows,) = by_warp(sch, [rows], warps)
    combine: type = type(value_of(sch, name))
    block = sch.get_sblock(name)
    by_lane(sch, sch.get_loops(sch.decompose_reduction(block, rows))[-1:])
    tensorize(sch, [rows, cols], (8, extent(sch, cols)), row_reduction(combine, extent(sch, cols)))


def is_rounding(sch: Schedule, name: str) -> bool:
    """Whether the block only rounds or moves pairs of registers, which one instruction can do."""
    value = value_of(sch, name)
    narrows = isinstance(value, tirx.Cast) and isinstance(value.value, TensorLoad)
    return len(written(sch, name).shape) > 1 and (written(sch, name).scope() == SHARED or narrows)


def elementwise(sch: Schedule, names: Iterable[str], warps: Warps) -> None:
    """Everything but loads and products, on fragments: each kind of block gets its step."""
    for name in names:
        role, source = role_of(sch, name), copied_tile(sch, name)
        if role == FOLD and len(written(sch, name).shape) == 1:
            reduce_rows(sch, name, warps)
        elif source is not None and source.scope() == SHARED and role == STORE:
            copy_out(sch, name, warps)
        elif source is not None and source.scope() == SHARED:
            load_left(sch, sch.get_sblock(name), warps)
        else:
            load_elements(sch, name, warps)
            nest = in_fragments(sch, name, warps, paired=role not in (FOLD, STORE, *MARKED) and is_rounding(sch, name))
            if role in MARKED:
                sch.annotate(nest, MARKED[role], 1)
