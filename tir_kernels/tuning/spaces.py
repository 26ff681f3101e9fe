"""The search spaces, as data: for an operator and an architecture, the values of each field and which go together.

A field that a space does not name keeps the heuristic's value. A rule only saves builds: whatever it lets through still
has to compile, spill no registers and match the reference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tir_kernels.runtime.choice.attention import divides
from tir_kernels.specs import (
    BYTES,
    Attention,
    AttentionBackward,
    AttentionConfig,
    BackwardConfig,
    Gemm,
    GemmConfig,
    QuantizedMatmul,
)
from tir_kernels.tuning.geometry import block_of

EITHER = (False, True)


@dataclass(frozen=True, eq=False)
class Space:
    values: dict[str, tuple[int, ...]]
    rule: Callable[[Any, Any], bool] = lambda config, spec: True


def gemm_rule(config: GemmConfig, spec: Gemm) -> bool:
    block, item = block_of(config, spec), BYTES[spec.dtype]
    converted = spec.a_dtype or spec.b_dtype or min(spec.a_alignment, spec.b_alignment) < 4  # cp.async cannot
    return (
        block.threads in (128, 256)
        and block.warp_rows % 16 == block.warp_cols % 16 == 0
        and max(block.warp_rows, block.warp_cols) <= 4 * min(block.warp_rows, block.warp_cols)
        and block.held <= 256 // item
        and config.depth * item <= 256
        and (config.slices == 1 or config.warp_rows * config.warp_cols <= 2)
        and (config.stages == 2 and config.slices == 1 if config.through_registers else not converted)
    )


def quantized_rule(config: GemmConfig, spec: QuantizedMatmul) -> bool:
    block = block_of(config, spec)
    return (
        block.threads in (128, 256, 512)
        and block.warp_rows % (8 if config.warp_rows == 1 else 32) == block.warp_cols % 16 == 0
        and block.warp_cols <= 64
        and block.held <= (64 if block.threads == 512 else 128)
    )


def forward_rule(config: AttentionConfig, spec: Attention) -> bool:
    block = block_of(config, spec)
    return (
        block.warp_rows in (16, 32, 64)
        and block.held <= 192
        and (config.warps <= 4 and config.rows <= 64 and config.group == 8 if config.split else config.warps >= 2)
        and not (config.chunk and config.hold_q)
    )


def backward_rule(config: BackwardConfig, spec: AttentionBackward) -> bool:
    block = block_of(config, spec)
    return (
        block.threads in (128, 256)
        and block.warp_rows in (16, 32, 64)
        and block.warp_cols % 16 == 0
        and block.held <= 208
        and divides(config, spec)
        and not (config.chunk and config.hold)
    )


SPACES = {
    ("gemm", "sm_80"): Space(
        {
            "rows": (16, 32, 64, 128, 256),
            "cols": (32, 64, 128, 256),
            "depth": (32, 64, 128),
            "warp_rows": (1, 2, 4),
            "warp_cols": (1, 2, 4),
            "slices": (1, 2, 4, 8),
            "stages": (2, 3, 4, 6),
            "through_registers": EITHER,
            "split": EITHER,
            "group": (8, 16),
        },
        gemm_rule,
    ),
    ("quantized_matmul", "sm_80"): Space(
        {
            "rows": (8, 16, 32, 64, 128),
            "cols": (16, 32, 64, 128, 256),
            "depth": (128, 256),
            "warp_rows": (1, 2),
            "warp_cols": (1, 2, 4, 8),
            "slices": (1, 2, 4, 8, 16),
            "stages": (2, 3, 4, 6),
        },
        quantized_rule,
    ),
    ("attention", "sm_80"): Space(
        {
            "rows": (16, 32, 64, 128, 256),
            "cols": (16, 32, 64, 128),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4),
            "hold_q": EITHER,
            "split": EITHER,
            "group": (8, 32),
        },
        forward_rule,
    ),
    ("attention_backward", "sm_80"): Space(
        {
            "rows": (32, 64, 128, 256),
            "cols": (16, 32, 64, 128),
            "warp_rows": (2, 4, 8),
            "warp_cols": (1, 2, 4),
            "stages": (1, 2, 3),
            "hold": EITHER,
            "group": (8, 32),
        },
        backward_rule,
    ),
    ("gemm", "cpu"): Space({"rows": (4, 8, 16, 32, 64), "cols": (16, 32, 64, 128), "depth": (32, 64, 128, 256)}),
    ("quantized_matmul", "cpu"): Space({"rows": (8, 16, 32, 64), "cols": (16, 32, 64), "depth": (128, 256)}),
    ("attention", "cpu"): Space({"rows": (4, 8, 16, 32, 64), "cols": (16, 32, 64, 128)}),
    ("attention_backward", "cpu"): Space({"rows": (16, 32, 64), "cols": (16, 32, 64)}),
}
