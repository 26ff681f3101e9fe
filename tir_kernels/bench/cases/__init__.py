"""What is measured: the inputs, the contestants and the check of one shape. Nothing here reads a clock."""

from tir_kernels.bench.cases.attention import AttentionCase, DecodeCase
from tir_kernels.bench.cases.contest import Calls, Case, Contest
from tir_kernels.bench.cases.eager import AttentionChainCase, LinearChainCase, TrainingStepCase
from tir_kernels.bench.cases.experts import GroupedCase, MoeCase
from tir_kernels.bench.cases.paged import PagedCase
from tir_kernels.bench.cases.products import LinearCase, MatmulCase
from tir_kernels.bench.cases.quantized import LayerCase, QuantizedCase, RepackCase, WeightFormat
from tir_kernels.bench.cases.scaled import Fp8LayerCase, ScaledCase

__all__ = [
    "AttentionCase",
    "AttentionChainCase",
    "Calls",
    "Case",
    "Contest",
    "DecodeCase",
    "Fp8LayerCase",
    "GroupedCase",
    "LayerCase",
    "LinearCase",
    "LinearChainCase",
    "MatmulCase",
    "MoeCase",
    "PagedCase",
    "QuantizedCase",
    "RepackCase",
    "ScaledCase",
    "TrainingStepCase",
    "WeightFormat",
]
