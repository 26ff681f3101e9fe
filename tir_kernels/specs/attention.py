"""Specs and configs of attention and its helper kernels."""

from dataclasses import dataclass

from tir_kernels.specs.kernel import Config, Spec

HEAD_DIMS = (32, 64, 96, 128, 192, 256, 512, 1024)  # a head dimension takes the kernel of the next of these


@dataclass(frozen=True)
class RowsConfig(Config):
    """For the small kernels that only stream memory."""

    rows: int
    cols: int
    warps: int = 4
    parts: int = 1  # partial results read at a time


@dataclass(frozen=True)
class AttentionConfig(Config):
    rows: int  # queries a thread block
    cols: int  # keys a step
    warps: int = 4
    stages: int = 2  # copies of K and V in shared memory; with 1, each loads while the other is used
    hold_q: bool = False  # Q stays in registers
    group: int = 8  # heads that are launched together, heaviest tiles first; their K and V should fit in L2
    split: bool = False  # for few queries: a key head's query heads share a tile, and thread blocks share the keys
    chunk: int = 0  # for wide heads: this many of their columns at a time, and the output in a float32 buffer
    stream_q: bool = False  # with `chunk`: Q is loaded again for each block of keys
    staged: bool = False  # each step is summed apart, then added


@dataclass(frozen=True)
class BackwardConfig(Config):
    rows: int  # of the side that a thread block holds: keys for dk and dv, else queries
    cols: int  # of the side that it scans
    warp_rows: int = 4
    warp_cols: int = 1  # above 1, the weights and their gradients pass through shared memory
    stages: int = 2
    hold: bool = False  # the held side stays in registers
    group: int = 8
    chunk: int = 0  # for wide heads: this many of their columns at a time
    staged: bool = False


@dataclass(frozen=True)
class AttentionFeatures(Spec):
    """Causality and windows are not here: every kernel takes a band of keys at run time."""

    head_dim: int = 64
    value_dim: int = 64
    layout: str = "dense"  # or "varlen", "cache", "paged"
    mask: str | None = None  # its dtype
    mask_by_row: bool = False  # the mask is one value a query, broadcast over the keys
    softcap: bool = False
    dropout: bool = False
    tf32: bool = False  # float32 in one TF32 pass, not three


@dataclass(frozen=True)
class Attention(AttentionFeatures):
    operator = "attention"
    config_type = AttentionConfig

    sinks: bool = False


@dataclass(frozen=True)
class AttentionBackward(AttentionFeatures):
    operator = "attention_backward"
    config_type = BackwardConfig

    gradients: str = "qkv"  # "q", "k", "v", "kv", "mask", or "qkv", which adds into a float32 dq with atomics


@dataclass(frozen=True)
class RowStatistics(Spec):
    """What the backward pass needs to know of each query."""

    operator = "row_statistics"
    config_type = RowsConfig


@dataclass(frozen=True)
class Merge(Spec):
    """Attention over all keys, from attention over disjoint sets of them."""

    operator = "merge"
    config_type = RowsConfig

    part_dtype: str = "float32"
