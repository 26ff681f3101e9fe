"""The search spaces, as data: for an operator and an architecture, the values of each field and which go together.

A field that a space does not name keeps the heuristic's value. A rule only saves builds: whatever it lets through still
has to compile, spill no registers and match the reference. A record may name only what a space holds, so a space may
grow from release to release, but never shrink.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tir_kernels.runtime.choice.attention import divides
from tir_kernels.runtime.choice.geometry import block_of
from tir_kernels.runtime.choice.products import needs_registers
from tir_kernels.specs import (
    BYTES,
    Attention,
    AttentionBackward,
    AttentionConfig,
    BackwardConfig,
    Gemm,
    GemmConfig,
    Kernel,
    QuantizedMatmul,
)

EITHER = (False, True)


@dataclass(frozen=True, eq=False)
class Space:
    values: dict[str, tuple[int, ...]]
    rule: Callable[[Any, Any], bool] = lambda config, spec: True

    def holds(self, config: Any, usual: Kernel) -> bool:
        named = {name: getattr(config, name) for name in self.values}
        inside = all(value in self.values[name] for name, value in named.items())
        return inside and config == replace(usual.config, **named) and self.rule(config, usual.spec)


def gemm_rule(config: GemmConfig, spec: Gemm) -> bool:
    block, item = block_of(config, spec), BYTES[spec.dtype]
    return (
        block.threads in (128, 256)
        and block.warp_rows % 16 == block.warp_cols % 16 == 0
        and max(block.warp_rows, block.warp_cols) <= 4 * min(block.warp_rows, block.warp_cols)
        and block.held <= 256 // item
        and config.depth * item <= 256
        and (config.slices == 1 or config.warp_rows * config.warp_cols <= 2)
        and (config.stages == 2 and config.slices == 1 if config.through_registers else not needs_registers(spec))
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


def in_groups(config: Any, spec: Any) -> bool:
    """Whether the sums fit in the registers that the producer leaves to so many groups of four warps."""
    block = block_of(config, spec)
    return block.held <= {128: 208, 256: 208, 384: 128, 512: 80}.get(block.threads, 0)


def hopper_gemm_rule(config: GemmConfig, spec: Gemm) -> bool:
    return config.rows == 16 * config.warp_rows and in_groups(config, spec) and config.stages * config.depth >= 192


def hopper_quantized_rule(config: GemmConfig, spec: QuantizedMatmul) -> bool:
    return config.cols == 16 * config.warp_cols and in_groups(config, spec)


def hopper_forward_rule(config: AttentionConfig, spec: Attention) -> bool:
    return config.rows == 16 * config.warps and in_groups(config, spec) and (config.warps > 4 or not config.turns)


def hopper_backward_rule(config: BackwardConfig, spec: AttentionBackward) -> bool:
    return config.rows == 16 * config.warp_rows and in_groups(config, spec) and divides(config, spec)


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
            "rows": (8, 16, 32, 48, 64, 128),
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
            "stages": (2, 3),
            "hold": EITHER,
            "group": (8, 32),
        },
        backward_rule,
    ),
    ("gemm", "sm_90a"): Space(
        {
            "rows": (64, 128, 192, 256),
            "cols": (32, 64, 128, 192, 256),
            "depth": (64, 128),
            "warp_rows": (4, 8, 12, 16),
            "stages": (3, 4, 5, 6, 8),
            "cluster": (1, 2),
            "outgoing": (1, 2),
            "group": (4, 8, 16),
        },
        hopper_gemm_rule,
    ),
    ("quantized_matmul", "sm_90a"): Space(
        {
            "rows": (16, 32, 64, 128, 192),
            "cols": (64, 128, 256),
            "warp_cols": (4, 8, 16),
            "slices": (1, 2, 4),
            "stages": (2, 3, 4, 6),
        },
        hopper_quantized_rule,
    ),
    ("attention", "sm_90a"): Space(
        {
            "rows": (64, 128, 192),
            "cols": (64, 96, 128, 192),
            "warps": (4, 8, 12),
            "stages": (2, 3, 4),
            "ahead": EITHER,
            "turns": EITHER,
            "outgoing": (1, 2),
            "group": (8, 32),
        },
        hopper_forward_rule,
    ),
    ("attention_backward", "sm_90a"): Space(
        {"cols": (64, 128), "stages": (2, 3, 4), "ahead": EITHER, "outgoing": (1, 2), "group": (8, 32)},
        hopper_backward_rule,
    ),
    ("gemm", "cpu"): Space({"rows": (4, 8, 16, 32, 64), "cols": (16, 32, 64, 128), "depth": (32, 64, 128, 256)}),
    ("quantized_matmul", "cpu"): Space({"rows": (8, 16, 32, 64), "cols": (16, 32, 64), "depth": (128, 256)}),
    ("attention", "cpu"): Space({"rows": (4, 8, 16, 32, 64), "cols": (16, 32, 64, 128)}),
    ("attention_backward", "cpu"): Space({"rows": (16, 32, 64), "cols": (16, 32, 64)}),
}


def space_of(kernel: Kernel) -> Space | None:
    """On sm_90a, a kernel whose warps do not specialize takes the sm_80 schedule, and so its space."""
    borrowed = kernel.arch == "sm_90a" and not getattr(kernel.config, "specialized", False)
    return SPACES.get((kernel.spec.operator, "sm_80" if borrowed else kernel.arch))
