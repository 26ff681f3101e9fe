"""`grouped_matmul` and `moe`, whose weights may be dense or quantized."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tir_kernels.ops import moe_backward  # noqa: F401, as importing it gives `moe` its gradients
from tir_kernels.ops.grouped import checked_grouped_matmul
from tir_kernels.ops.moe import checked_moe, gate_arguments
from tir_kernels.ops.replay import replayed
from tir_kernels.quantization.weight import QuantizedWeight


def fields_of(weight: Tensor | QuantizedWeight) -> tuple[Any, ...]:
    return weight._operands() if isinstance(weight, QuantizedWeight) else (weight,)


def grouped_matmul(input: Tensor, other: Tensor | QuantizedWeight, offsets: Tensor) -> Tensor:
    """Rows offsets[e - 1] up to offsets[e] of `input[M, K]` times `other[e]`. Rows after the last offset give 0.

    `other` is [E, K, N]. A `QuantizedWeight` is [E, N, K], and its transpose is taken, as in `quantized_linear`.
    """
    return replayed(checked_grouped_matmul, input, offsets, *fields_of(other))


def moe(
    input: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | Callable[[Tensor, Tensor], Tensor] = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """For each token of `input[T, H]`, the sum over its k choices of weight * down[e] @ (activation(gate) * up).

    gate_up: [E, 2I, H], the gate's rows first; or if `interleaved`, the gate's and up's in turn. down: [E, H, I].
    expert_ids, expert_weights: [T, k]. An id outside 0 to E - 1 adds nothing.
    activation: "silu", "gelu", "gelu_tanh" or "relu"; or a PyTorch function of (gate, up) for the whole gate.
    """
    gate = gate_arguments(activation)
    first, second = fields_of(gate_up), fields_of(down)
    tensors = input, expert_ids, expert_weights, gate_up_bias, down_bias
    return replayed(checked_moe, *tensors, *gate, interleaved, len(first), *first, *second)
