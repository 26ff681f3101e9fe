"""Attention with a user's formulas or a block mask: its configs, and the small kernels that make and sort the lists."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from tir_kernels.kinds.kind import helper, register
from tir_kernels.specs import (
    AttentionConfig,
    BackwardConfig,
    Card,
    ClassifyBlocks,
    Kernel,
    RowsConfig,
    SortBlocks,
    Spec,
)
from tir_kernels.specs.attention import BLOCK_UNITS, AttentionFeatures

Configs = Callable[[Any, Card], dict[str, Any]]

# A dense boolean mask within a band, as a mask_mod: mask[b, h, i, j] & (j - i >= low) & (j - i <= high).
DENSE_MASK = ClassifyBlocks(
    "float32",
    mask_mod="int64 input[1]; int64 input[2]; int64 input[3]; int64 input[4]; bool read[0] 0 1 2 3; int64 sub 3 2; "
    "int32 number[0]; int64 cast 6; bool ge 5 7; int32 number[1]; int64 cast 9; bool le 5 10; bool bitwise_and 8 11; "
    "bool bitwise_and 4 12; return 13",
)
SORT = SortBlocks("float32")
DENSE_BLOCK = BLOCK_UNITS[-1]  # the size of the blocks that a dense mask is cut into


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


def companions(spec: AttentionFeatures) -> list[Spec]:
    """Attention under a dense boolean mask follows lists at large sizes only, so either spec may need the other."""
    is_dense_mask = spec.mask == "bool" and spec.layout == "dense" and not spec.mask_by_row
    if not is_dense_mask:
        return [SORT] if spec.is_sparse else []
    unit = 0 if spec.is_sparse else DENSE_BLOCK
    return [SORT, DENSE_MASK, replace(spec, query_unit=unit, key_unit=unit)]


def is_seldom(spec: AttentionFeatures, kernel: Kernel) -> bool:
    return not spec.is_sparse and kernel.spec in companions(spec)


DEFINITIONS = "tir_kernels.definitions.attention.block_mask"
IN_ROWS = "tir_kernels.schedules.sm80.streams:schedule_in_rows"
register(helper(ClassifyBlocks, f"{DEFINITIONS}:classify_blocks", IN_ROWS, RowsConfig(1, 128, parts=32)))
register(helper(SortBlocks, f"{DEFINITIONS}:sort_blocks", IN_ROWS, RowsConfig(1, 128, parts=16)))
