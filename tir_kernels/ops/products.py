"""matmul, linear and addmm."""

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.activations import activated
from tir_kernels.ops.checks import FLOATS
from tir_kernels.ops.gemm import gemm
from tir_kernels.ops.library import needs_gradient
from tir_kernels.ops.replay import replayed
from tir_kernels.ops.shortcuts import step
from tir_kernels.ops.tensors import autocast_dtype, cast


def operands(first: str, a: Tensor, second: str, b: Tensor) -> torch.dtype:
    """Checks two operands, and gives the result's dtype. Under autocast the kernel casts them as it loads them."""
    lowered = autocast_dtype(a)
    checks.tensor(first, a, FLOATS)
    checks.tensor(second, b, FLOATS if lowered else (a.dtype,), a)
    checks.shape(first, a, a.ndim, "have at least one dimension")
    checks.shape(second, b, b.ndim, "have at least one dimension")
    return lowered or a.dtype


def addend_for(name: str, addend: Tensor, a: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    addend = cast(addend, autocast_dtype(a))
    checks.tensor(name, addend, (dtype,), a)
    checks.broadcasts(name, addend, shape)
    wanted = shape if addend.ndim == 2 else shape[-1:]  # the kernels add a whole matrix, or one row to all rows
    return addend if addend.shape == wanted else step(torch.broadcast_to, addend, wanted)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`: batched and broadcast. Transposed operands are read in place."""
    return replayed(checked_matmul, input, other)


def checked_matmul(input: Tensor, other: Tensor) -> Tensor:
    dtype = operands("input", input, "other", other)
    a, b = (
        input[None] if input.ndim == 1 else input,
        other[None] if other.ndim == 1 else step(torch.transpose, other, -2, -1),
    )
    if a.shape[-1] != b.shape[-1]:
        raise checks.bad_shape("other", other, f"have {a.shape[-1]} rows, as input has that many columns")
    checks.common_shape("other", other, b.shape[:-2], a.shape[:-2])
    out = gemm(a, b, None, 1.0, 0.0, None, dtype)
    out = out.squeeze(-2) if input.ndim == 1 else out
    return out.squeeze(-1) if other.ndim == 1 else out


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """As `F.linear`, then `activation` ("relu", "gelu", "gelu_tanh" or "silu"), in one kernel."""
    return replayed(checked_linear, input, weight, bias, activation)


def checked_linear(input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    dtype = operands("input", input, "weight", weight)
    if weight.ndim > 2 or weight.shape[-1] != input.shape[-1]:
        raise checks.bad_shape("weight", weight, f"be [out_features, {input.shape[-1]}]")
    a, b = input[None] if input.ndim == 1 else input, weight[None] if weight.ndim == 1 else weight
    if bias is not None:
        bias = addend_for("bias", bias, input, dtype, (b.shape[0],))
    out = activated(lambda fused: gemm(a, b, bias, 1.0, 1.0, fused, dtype), activation, needs_gradient(a, b, bias))
    out = out.squeeze(-2) if input.ndim == 1 else out
    return out.squeeze(-1) if weight.ndim == 1 else out


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """As `torch.addmm`: beta * input + alpha * mat1 @ mat2. With beta = 0, input is not read."""
    return replayed(checked_addmm, mat1, mat2, input, beta, alpha)


def checked_addmm(mat1: Tensor, mat2: Tensor, input: Tensor, beta: float, alpha: float) -> Tensor:
    dtype = operands("mat1", mat1, "mat2", mat2)
    checks.shape("mat1", mat1, mat1.ndim == 2, "be a matrix")
    if mat2.ndim != 2 or mat2.shape[0] != mat1.shape[1]:
        raise checks.bad_shape("mat2", mat2, f"be a matrix of {mat1.shape[1]} rows")
    checks.number("alpha", alpha)
    checks.number("beta", beta)
    addend = addend_for("input", input, mat1, dtype, (mat1.shape[0], mat2.shape[1]))
    return gemm(mat1, step(torch.t, mat2), addend, float(alpha), float(beta), None, dtype)
