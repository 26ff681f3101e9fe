"""What a problem may have beside its options: a user's formulas and a block mask, as the kernels want them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.block_sparse import DENSE_BLOCK, DENSE_MASK, SORT, distinct_masks, packer
from tir_kernels.kinds.fitting import cover
from tir_kernels.ops.attention.problem import Problem
from tir_kernels.ops.tracer import kernel_arguments
from tir_kernels.specs import PackMask
from tir_kernels.specs.attention import BLOCK_UNITS, WAYS
from tir_kernels.specs.expression import SMALL

# When it pays to find a dense mask's empty and full blocks. An element of the mask costs the scan about half of what a
# score costs attention, so many heads must share it, and attention must be long beside four more launches.
FEWEST_SHARERS, FEWEST_SCORES, SHORTEST = 8, 2**28, 4 * DENSE_BLOCK


class Lists(NamedTuple):
    """A block mask along one of its sides. Counts are [B, H, lines], and indices [B, H, lines, entries]."""

    partial_counts: Any
    partial_indices: Any
    full_counts: Any
    full_indices: Any


class Side(NamedTuple):
    """A block mask as one kernel follows it: the lengths that it holds and scans, and a block's size along each."""

    lists: Lists
    held: int
    scanned: int
    held_block: int
    scanned_block: int

    def arguments(self, rows: int, cols: int) -> dict[str, Any]:
        """Of `BlockLists`, for tiles that hold `rows` positions and scan `cols` at a time."""
        lists, steps = self.lists, cover(min(self.scanned_block, self.scanned), cols)
        has_full = lists.full_counts is not None
        full_counts, full_indices = lists[2:] if has_full else lists[:2]
        return {
            "PartialCounts": lists.partial_counts,
            "PartialIndices": lists.partial_indices,
            "FullCounts": full_counts,
            "FullIndices": full_indices,
            "has_full": int(has_full),
            "tiles_per_block": cover(min(self.held_block, self.held), rows),
            "block_steps": steps,
            "scanned_blocks": cover(self.scanned, self.scanned_block),
        }


class Program(NamedTuple):
    """The formulas are expressions' texts, and their captured values are by slot."""

    score_mod: str | None = None
    mask_mod: str | None = None
    tensors: Sequence[Any] = ()
    numbers: Sequence[Any] = ()
    block: Sequence[int] = ()  # the queries and keys of a block. Empty for no block mask.
    by_queries: Lists | None = None  # for each block of queries, the blocks of keys
    by_keys: Lists | None = None

    def features(self) -> dict[str, Any]:
        """The fields of `AttentionFeatures` that `Problem.features` leaves out."""
        units = (max(unit for unit in BLOCK_UNITS if size % unit == 0) for size in self.block)
        sides = dict(zip(("query_unit", "key_unit"), units, strict=False))
        return {"score_mod": self.score_mod, "mask_mod": self.mask_mod, **sides}

    def arguments(self, launcher: runtime.Launcher, problem: Problem, is_sorted: bool = True) -> dict[str, Any]:
        """What this kernel takes. It launches those that sort the lines and that turn the mask into bits."""
        spec: Any = launcher.kernel.spec
        named = kernel_arguments((self.score_mod, spec.mask_mod), self.tensors, self.numbers)
        if not spec.is_sparse:
            return named
        side = self.side(problem, spec.holds_keys)
        named |= side.arguments(launcher.config.rows, launcher.config.cols)
        if spec.mask_bits:
            named["MaskBits"] = self.mask_bits(packer(spec, self.mask_mod), side, problem)
        if is_sorted:
            lines = cover(side.held, side.held_block)
            tiles, order = lines * named["tiles_per_block"], side.lists.partial_counts
            # Tiles that all run at once need no order, which saves a small call a launch.
            has_order = math.prod(problem.sizes[:2]) * tiles > runtime.card_of(order.device).multiprocessors
            if has_order:
                order = sort(*(counts[:, :, None, :lines] for counts in (order, named["FullCounts"])))[1][:, :, 0]
            named |= {"Order": order, "has_order": int(has_order), "held_tiles": tiles}
        return named

    def side(self, problem: Problem, holds_keys: bool) -> Side:
        lists, way = (self.by_keys, -1) if holds_keys else (self.by_queries, 1)
        assert lists is not None
        return Side(lists, *problem.sizes[3:][::way], *self.block[::way])

    def mask_bits(self, spec: PackMask, side: Side, problem: Problem) -> Tensor:
        assert self.mask_mod is not None
        counts, distinct = side.lists.partial_counts, distinct_masks(self.mask_mod, problem.sizes)
        bits = runtime.scratch(counts.new_empty(*distinct, cover(side.scanned, spec.group), side.held, WAYS))
        # A batch or head needs a pass of its own if the formula or the lists tell it from the others. The lists may
        # hold more of them than the call has.
        shapes = distinct, counts.shape, side.lists.partial_indices.shape
        B, H = (min(max(shape[axis] for shape in shapes), problem.sizes[axis]) for axis in range(2))
        launcher = runtime.select(spec, (), bits.device)
        formula = kernel_arguments([self.mask_mod], self.tensors, self.numbers)
        launcher(MaskBits=bits, B=B, H=H, **formula, **side.arguments(launcher.config.cols // WAYS, spec.group))
        return bits


def sort(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last of four dimensions: the sum of `first`, and the stable descending order of both added."""
    totals, order = (runtime.scratch(first.new_empty(shape)) for shape in (first.shape[:3], first.shape))
    runtime.select(SORT, (), first.device)(First=first, Second=second, Order=order, Totals=totals)
    return totals, order


def allocate_kinds(like: Tensor, sizes: Sequence[int], block: Sequence[int]) -> tuple[Tensor, Tensor]:
    (B, H, L, S), (height, width) = sizes, block
    shape = B, H, (L + height - 1) // height, (S + width - 1) // width
    return like.new_empty(shape, dtype=torch.int32), like.new_empty(shape, dtype=torch.int32)


def program_of_mask(
    problem: Problem, inputs: dict[str, Any], for_queries: bool = True, for_keys: bool = False
) -> Program:
    """The lists of a dense boolean mask's blocks, if finding them pays for itself. `inputs` are its `arguments()`."""
    mask, (B, H, _, L, S) = problem.mask, problem.sizes
    if mask is None or mask.dtype != torch.bool or problem.layout != "dense" or problem.mask_by_row:
        return Program()
    own = [size if stride else 1 for size, stride in zip(mask.shape[:2], mask.stride(), strict=False)]
    if FEWEST_SHARERS * math.prod(own) > B * H or FEWEST_SCORES > B * H * L * S or min(L, S) < SHORTEST:
        return Program()
    diagonal, block = (S - L) * problem.bottom_right, (DENSE_BLOCK, DENSE_BLOCK)
    low, high = max(diagonal - problem.before, -SMALL), min(diagonal + problem.after, SMALL)
    kinds = partial, full = [runtime.scratch(kind) for kind in allocate_kinds(mask, (*own, L, S), block)]
    runtime.select(DENSE_MASK, (), mask.device)(Partial=partial, Full=full, Mask=inputs["Mask"], low=low, high=high)

    def lists(kinds: Sequence[Tensor]) -> Lists:
        return Lists(*(part for kind in kinds for part in sort(kind, kind)))

    by_queries = lists(kinds) if for_queries else None
    return Program(block=block, by_queries=by_queries, by_keys=lists([x.mT for x in kinds]) if for_keys else None)
