"""GEMM, fused attention and weight-only quantized matmul for PyTorch, as TensorIR definitions and Python schedules."""

from tir_kernels.integrations.sdpa import use_for_sdpa
from tir_kernels.integrations.transformers import load_quantized, quantize_model, register_transformers
from tir_kernels.integrations.transformers.config import QuantizationConfig
from tir_kernels.integrations.variants import attention_variant
from tir_kernels.integrations.warm_up import warm_up
from tir_kernels.ops.attention.entries import attention, kvcache_attention, varlen_attention
from tir_kernels.ops.attention.flex import create_block_mask, flex_attention
from tir_kernels.ops.attention.merge import merge_attention
from tir_kernels.ops.attention.sdpa import scaled_dot_product_attention
from tir_kernels.ops.products import addmm, linear, matmul
from tir_kernels.ops.scaled import scaled_matmul
from tir_kernels.quantization import QuantizedWeight, QuantLinear, quantize, quantized_linear, shardable
from tir_kernels.quantization.grouped import grouped_matmul, moe
from tir_kernels.version import __version__

__all__ = [
    "QuantLinear",
    "QuantizationConfig",
    "QuantizedWeight",
    "__version__",
    "addmm",
    "attention",
    "attention_variant",
    "create_block_mask",
    "flex_attention",
    "grouped_matmul",
    "kvcache_attention",
    "linear",
    "load_quantized",
    "matmul",
    "merge_attention",
    "moe",
    "quantize",
    "quantize_model",
    "quantized_linear",
    "register_transformers",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "shardable",
    "use_for_sdpa",
    "varlen_attention",
    "warm_up",
]
