"""What a config asks of the card at given sizes. The spaces are pruned by it, and the cost model learns from it."""

import math
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple

from tir_kernels.runtime.choice.attention import key_parts
from tir_kernels.runtime.choice.fitting import cover
from tir_kernels.runtime.choice.waves import gemm_parts
from tir_kernels.specs import BYTES, AttentionConfig, BackwardConfig, Card, GemmConfig, Kernel, QuantizedMatmul

REGISTERS = 65536  # of a multiprocessor, on every card since Kepler
BOOKKEEPING = 56  # registers of a thread that go on addresses and on operands in flight, roughly

Sizes = tuple[int, ...]


class Block(NamedTuple):
    threads: int
    held: float  # registers of a thread that hold sums, or an operand for good
    warp_rows: float  # a warp's share of the first product
    warp_cols: float


class Grid(NamedTuple):
    blocks: int
    steps: int  # of a block's main loop
    useful: float  # the share of the work that is not padding


def gemm_block(config: GemmConfig, spec: Any) -> Block:
    rows, cols = config.rows / config.warp_rows, config.cols / config.warp_cols
    sums = 2 if config.staged or isinstance(spec, QuantizedMatmul) else 1
    return Block(config.threads, sums * rows * cols / 32, rows, cols)


def gemm_grid(config: GemmConfig, spec: Any, sizes: Sizes, card: Card) -> Grid:
    batches, M, N, K = sizes
    parts, step = gemm_parts(config, sizes, card) if config.split else 1, config.depth * config.slices
    blocks, steps = batches * cover(M, config.rows) * cover(N, config.cols) * parts, cover(cover(K, step), parts)
    return Grid(blocks, steps, math.prod(sizes) / (blocks * steps * config.rows * config.cols * step))


def forward_block(config: AttentionConfig, spec: Any) -> Block:
    rows = config.rows / config.warps
    columns = config.cols + (config.chunk or spec.value_dim) + config.hold_q * spec.head_dim * BYTES[spec.dtype] / 4
    return Block(32 * config.warps, rows * columns / 32, rows, config.cols)


def forward_grid(config: AttentionConfig, spec: Any, sizes: Sizes, card: Card) -> Grid:
    B, H, Hkv, L, S = sizes
    parts = key_parts(config, sizes, card) if config.split else 1
    tiles = Hkv * cover(L * H // Hkv, config.rows) if config.split else H * cover(L, config.rows)
    blocks, steps = B * tiles * parts, cover(cover(S, config.cols), parts)
    return Grid(blocks, steps, B * H * L * S / (blocks * steps * config.rows * config.cols))


def backward_block(config: BackwardConfig, spec: Any) -> Block:
    threads, width = 32 * config.warp_rows * config.warp_cols, config.width(spec.head_dim)
    gradients = {"qkv": 2, "mask": 0}.get(spec.gradients, len(spec.gradients))
    operands = config.hold * config.warp_cols * (1 if spec.gradients in ("qkv", "v") else 2) * BYTES[spec.dtype] / 4
    held = config.rows * (2 * config.cols + (gradients + operands) * width) / threads
    return Block(threads, held, config.rows / config.warp_rows, config.cols / config.warp_cols)


def backward_grid(config: BackwardConfig, spec: Any, sizes: Sizes, card: Card) -> Grid:
    B, H, Hkv, L, S = sizes
    if spec.gradients in ("q", "mask"):
        blocks, steps = B * H * cover(L, config.rows), cover(S, config.cols)
    else:
        blocks, steps = B * Hkv * cover(S, config.rows), H // Hkv * cover(L, config.cols)
    return Grid(blocks, steps, B * H * L * S / (blocks * steps * config.rows * config.cols))


GEOMETRIES: dict[type, tuple[Callable[..., Block], Callable[..., Grid]]] = {
    GemmConfig: (gemm_block, gemm_grid),
    AttentionConfig: (forward_block, forward_grid),
    BackwardConfig: (backward_block, backward_grid),
}


def block_of(config: Any, spec: Any) -> Block:
    return GEOMETRIES[type(config)][0](config, spec)


def grid_of(config: Any, spec: Any, sizes: Sizes, card: Card) -> Grid:
    return GEOMETRIES[type(config)][1](config, spec, sizes, card)


def features(kernel: Kernel, sizes: Sizes, card: Card) -> list[float]:
    """One row for the cost model. Most of it is relative to the card and the sizes, so that shapes teach each other."""
    config: Any = kernel.config
    block, grid = block_of(config, kernel.spec), grid_of(config, kernel.spec, sizes, card)
    shared, registers = config.shared_bytes(kernel.spec), block.held + BOOKKEEPING
    resident = max(min(card.shared_bytes // shared, REGISTERS // (block.threads * min(registers, 255))), 1)
    load = grid.blocks / card.multiprocessors
    balance, last_wave = load / math.ceil(load), load / resident / math.ceil(load / resident)
    active = min(resident, load)
    return [
        *(float(value) for value in astuple(config) if isinstance(value, int)),
        *block,
        *grid,
        shared,
        resident,
        load,
        balance * grid.useful,
        last_wave,
        active * block.threads / 32,  # warps that can hide each other's latency
        active * shared * (config.stages - 1) / config.stages,  # bytes on their way from memory
        1 / config.rows + 1 / config.cols,  # traffic from L2, for each multiplication
        1 / block.warp_rows + 1 / block.warp_cols,  # and from shared memory
        config.stages / grid.steps,  # the share of filling the pipeline
        BYTES[kernel.spec.dtype],
        getattr(kernel.spec, "head_dim", 0),
        *sizes,
    ]
