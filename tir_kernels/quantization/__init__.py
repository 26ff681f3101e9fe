"""Weight-only quantization: weights, the checkpoints they come from, and modules that hold them."""

from tir_kernels.quantization.model import quantize_model
from tir_kernels.quantization.module import QuantLinear, shardable
from tir_kernels.quantization.weight import QuantizedWeight, quantize, quantized_linear

__all__ = ["QuantLinear", "QuantizedWeight", "quantize", "quantize_model", "quantized_linear", "shardable"]
