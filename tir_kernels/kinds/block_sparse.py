"""Attention with a user's formulas or a block mask: its configs, and the small kernels that make and sort the lists."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from tir_kernels.kinds.kind import Sizes, helper, register
from tir_kernels.specs import (
    BYTES,
    AttentionConfig,
    BackwardConfig,
    Card,
    ClassifyBlocks,
    ClassifyMask,
    Kernel,
    PackMask,
    RowsConfig,
    SortBlocks,
    Spec,
)
from tir_kernels.specs.attention import BATCH, BLOCK_UNITS, HEAD, AttentionFeatures
from tir_kernels.specs.expression import CONSTANT, INPUT, NUMBER, READ, parse

Configs = Callable[[Any, Card], dict[str, Any]]

DENSE_MASK = ClassifyMask("float32")
SORT = SortBlocks("float32")
DENSE_BLOCK = BLOCK_UNITS[-1]  # the size of the blocks that a dense mask is cut into
# When it pays to turn a mask_mod into bits first: it reads a tensor or has more operations than a causal window, and
# the call is long beside one more launch. The bits get no more memory than the output takes, or than MOST_BIT_BYTES.
MOST_CHEAP_OPERATIONS, FEWEST_SCORES_FOR_BITS, MOST_BIT_BYTES = 4, 2**27, 2**25


def with_formulas(usual: Configs, fit: Callable[[Any, Any, Card], Any]) -> Configs:
    """A back end's configs, for all specs. `fit` makes one of the usual configs divide a block mask's blocks."""

    @cache
    def configs(spec: Any, card: Card) -> dict[str, Any]:
        if not (spec.score_mod or spec.is_sparse):
            return usual(spec, card)
        found = usual(replace(spec, softcap=spec.softcap or spec.score_mod is not None), card)  # it needs registers too
        if not spec.is_sparse:
            return found
        if spec.mask and spec.config_type is AttentionConfig:  # a dense mask has lists only for a long prefill
            found = dict(list(found.items())[:1])
        # A tile of 192 rows would straddle two blocks.
        return {name: fit(config, spec, card) for name, config in found.items() if config.rows <= BLOCK_UNITS[-1]}

    return configs


def fit_forward(config: AttentionConfig, spec: AttentionFeatures, card: Card) -> AttentionConfig:
    if config.rows > spec.query_unit:
        config = replace(config, rows=spec.query_unit, warps=spec.query_unit // 16, turns=False)
    if spec.key_unit % config.cols == 0:
        return config
    whole = [replace(config, cols=spec.key_unit, ahead=ahead) for ahead in (config.ahead, False)]
    fitting = [each for each in whole if each.shared_bytes(spec) <= card.shared_bytes]
    return fitting[0] if fitting else replace(config, cols=BLOCK_UNITS[0])


def fit_backward(config: BackwardConfig, spec: Any, card: Card) -> BackwardConfig:
    """No config scans more than the smaller unit at a time."""
    held = spec.query_unit if spec.gradients == "q" else spec.key_unit
    if config.rows <= held:
        return config
    # One warpgroup has no room for dq beside dk and dv of a wide head, so two share each tile's columns.
    shares = config.specialized and spec.adds_dq and spec.head_dim == spec.value_dim == 128
    return replace(config, rows=held, warp_rows=held // 16, warp_cols=2 if shares else config.warp_cols)


def is_costly(mask_mod: str | None) -> bool:
    nodes = parse(mask_mod).nodes if mask_mod else ()
    operations = [node.operation for node in nodes if node.operation not in (INPUT, CONSTANT, NUMBER, "cast")]
    return READ in operations or len(operations) > MOST_CHEAP_OPERATIONS


def distinct_masks(mask_mod: str, sizes: Sizes) -> list[int]:
    """The batch and the heads, or 1 for one on which the formula does not depend."""
    uses = parse(mask_mod).input
    return [1 if uses(slot) is None else size for slot, size in zip((BATCH, HEAD), sizes, strict=False)]


def with_bits(spec: AttentionFeatures) -> AttentionFeatures:
    return replace(spec, mask_mod=None, mask_bits=True)


def packer(spec: AttentionFeatures, mask_mod: str | None) -> PackMask:
    group = spec.query_unit if spec.holds_keys else spec.key_unit
    return PackMask("float32", mask_mod=mask_mod, group=group, by_key=spec.holds_keys)


def detour(spec: AttentionFeatures, sizes: Sizes, card: Card, arch: str) -> AttentionFeatures:
    """See `definitions.attention.mask_bits`. Memory is set aside for all of L x S, though few blocks are written."""
    if arch == "cpu" or spec.mask_mod is None or not is_costly(spec.mask_mod):
        return spec
    B, H, _, L, S = sizes
    bit_bytes = math.prod(distinct_masks(spec.mask_mod, sizes)) * L * S // 8
    fits = bit_bytes <= max(B * H * L * spec.value_dim * BYTES[spec.dtype], MOST_BIT_BYTES)
    return with_bits(spec) if fits and BLOCK_UNITS[-1] <= L and B * H * L * S >= FEWEST_SCORES_FOR_BITS else spec


def companions(spec: AttentionFeatures, arch: str) -> list[Spec]:
    """Attention under a dense boolean mask follows lists at large sizes only, so either spec may need the other."""
    is_dense_mask = spec.mask == "bool" and spec.layout == "dense" and not spec.mask_by_row
    if is_costly(spec.mask_mod) and arch != "cpu":
        return [SORT, packer(spec, spec.mask_mod), with_bits(spec)]
    if not is_dense_mask:
        return [SORT] if spec.is_sparse else []
    unit = 0 if spec.is_sparse else DENSE_BLOCK
    return [SORT, DENSE_MASK, replace(spec, query_unit=unit, key_unit=unit)]


def is_seldom(spec: AttentionFeatures, kernel: Kernel) -> bool:
    return not spec.is_sparse and kernel.spec in companions(spec, kernel.arch)


DEFINITIONS = "tir_kernels.definitions.attention"
IN_ROWS = "tir_kernels.schedules.sm80.streams:schedule_in_rows"
register(helper(ClassifyBlocks, f"{DEFINITIONS}.block_mask:classify_blocks", IN_ROWS, RowsConfig(1, 128, parts=32)))
register(helper(ClassifyMask, f"{DEFINITIONS}.block_mask:classify_mask", IN_ROWS, RowsConfig(1, DENSE_BLOCK)))
register(helper(PackMask, f"{DEFINITIONS}.mask_bits:pack_mask", IN_ROWS, RowsConfig(1, 128, parts=4)))
register(helper(SortBlocks, f"{DEFINITIONS}.block_mask:sort_blocks", IN_ROWS, RowsConfig(1, 128, parts=16)))
