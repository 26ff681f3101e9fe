"""Which kernel (`Spec`), how it is tiled (`Config`) and for what card. Plain data: no TVM, no PyTorch."""

from tir_kernels.specs.attention import (
    Attention,
    AttentionBackward,
    AttentionConfig,
    BackwardConfig,
    ClassifyBlocks,
    ClassifyMask,
    DivideKeys,
    Merge,
    PackMask,
    QueryGradient,
    RowsConfig,
    RowStatistics,
    SortBlocks,
)
from tir_kernels.specs.cards import CARDS, CPU, Card
from tir_kernels.specs.kernel import BYTES, Config, Kernel, Spec
from tir_kernels.specs.products import Dequantize, Gemm, GemmConfig, QuantizedMatmul, SumParts

__all__ = [
    "BYTES",
    "CARDS",
    "CPU",
    "Attention",
    "AttentionBackward",
    "AttentionConfig",
    "BackwardConfig",
    "Card",
    "ClassifyBlocks",
    "ClassifyMask",
    "Config",
    "Dequantize",
    "DivideKeys",
    "Gemm",
    "GemmConfig",
    "Kernel",
    "Merge",
    "PackMask",
    "QuantizedMatmul",
    "QueryGradient",
    "RowStatistics",
    "RowsConfig",
    "SortBlocks",
    "Spec",
    "SumParts",
]
