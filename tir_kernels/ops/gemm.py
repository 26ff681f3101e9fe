"""The operator behind the dense products: activation(alpha * a @ b^T + beta * addend), with broadcast batches."""

import math
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops import checks
from tir_kernels.ops.activations import GRADIENTS
from tir_kernels.ops.checks import NAMES
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import alignment, has_dense_rows, in_vectors, one_pass
from tir_kernels.runtime.choice.waves import gemm_parts
from tir_kernels.specs import Gemm, SumParts

gemm_spec = cache(Gemm)


def allocate(a: Tensor, b: Tensor, addend: Any, alpha: Any, beta: Any, activation: Any, dtype: torch.dtype) -> Tensor:
    batches = a.shape[:-2] if b.ndim == 2 else checks.common_shape("b", b, b.shape[:-2], a.shape[:-2])
    return a.new_empty((*batches, a.shape[-2], b.shape[-2]), dtype=dtype)


def compute(
    a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, activation: str | None, dtype: torch.dtype
) -> Tensor:
    """a is [..., M, K] and b [..., N, K]. The addend is [N] or [M, N]. Operands of another dtype are cast."""
    out = runtime.scratch(allocate(a, b, addend, alpha, beta, activation, dtype))
    if out.numel():
        multiply(*as_batches(a, b, out), addend, alpha, beta, activation)
    return out


def as_batches(a: Tensor, b: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each with two batch dimensions. Batches of a that share one b become more rows, if that takes no copy."""
    if b.ndim == 2 and (a.ndim == 2 or folds(a)):
        rows = math.prod(a.shape[:-1])
        return a.view(1, 1, rows, a.shape[-1]), b.view(1, 1, *b.shape), out.view(1, 1, rows, out.shape[-1])
    sizes = (1, 1, *out.shape[:-2])
    shape = math.prod(sizes[:-1]), sizes[-1]
    a, b, out = (x.expand(out.shape[:-2] + x.shape[-2:]).reshape((*shape, *x.shape[-2:])) for x in (a, b, out))
    return a, b, out


def folds(a: Tensor) -> bool:
    axes = [(size, stride) for size, stride in zip(a.shape[:-1], a.stride(), strict=False) if size > 1]
    return all(outer[1] == inner[0] * inner[1] for outer, inner in pairwise(axes))


def as_stored(x: Tensor) -> tuple[Tensor, bool]:
    """The operand with its dense axis last, and whether that took a transpose."""
    transposed = x.stride(-2) == 1 and x.shape[-2] > 1 and not (x.stride(-1) == 1 and x.shape[-1] > 1)
    x = x.mT if transposed else x
    return (x if has_dense_rows(x) else in_vectors(x)), transposed


def multiply(
    a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None, alpha: float, beta: float, activation: str | None
) -> None:
    """All three are [X, Y, rows, columns], and `out` is not empty."""
    (X, Y, M, N), K, dtype = out.shape, a.shape[-1], out.dtype
    checks.lengths("the product's batches, M, N and K", X * Y, M, N, K)
    if K == 0:  # the launcher wants a pointer, though it reads nothing
        a = b = out.new_empty(1, 1, 1, 8).expand(X, Y, 1, 8)
    (a, a_transposed), (b, b_transposed) = as_stored(a), as_stored(b)
    addend = addend if beta else None
    kind = None if addend is None else "bias" if addend.ndim == 1 else "source"
    a_dtype, b_dtype = (None if x.dtype == dtype else NAMES[x.dtype] for x in (a, b))
    spec = gemm_spec(
        NAMES[dtype],
        kind,
        activation,
        a_transposed,
        b_transposed,
        a_dtype,
        b_dtype,
        alignment(a),
        alignment(b),
        one_pass(out),
    )
    sizes, device = (X * Y, M, N, K), out.device
    launcher = runtime.select(spec, sizes, device)
    if launcher.kernel.spec != spec:
        a, b = in_vectors(a, dtype), in_vectors(b, dtype)
    epilogue = (alpha,) if addend is None else (alpha, beta, addend)
    if not launcher.config.split:
        launcher.function(a, b, K, out, *epilogue)
        return
    parts = out.new_empty(
        (gemm_parts(launcher.config, sizes, runtime.card_of(device)), *out.shape), dtype=torch.float32
    )
    launcher.function(a, b, K, runtime.scratch(parts))
    finish = runtime.select(SumParts(spec.dtype, kind, activation), (), device)
    finish.function(parts.view(len(parts), -1, N), out.view(-1, N), *epilogue)


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, addend, ctx.alpha, ctx.beta, ctx.activation, ctx.dtype = inputs
    wants_a, wants_b = (wanted or ctx.activation for wanted in ctx.needs_input_grad[:2])
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, addend if ctx.activation else None)
    ctx.shapes = [None if x is None else x.shape for x in (a, b, addend)]


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, addend), (a_shape, b_shape, addend_shape) = ctx.saved_tensors, ctx.shapes
    if ctx.activation:
        grad = GRADIENTS[ctx.activation](grad, gemm(a, b, addend, ctx.alpha, ctx.beta, None, ctx.dtype))

    def gradient(x: Tensor, y: Tensor, shape: torch.Size) -> Tensor:
        """x @ y, summed over the batches that `shape` lacks. For a plain matrix that sum is part of the product."""
        if len(shape) == 2 and x.ndim > 2:
            x, y = x.mT.flatten(0, -2).mT, y.flatten(0, -2)
        return gemm(x, y.mT, None, ctx.alpha, 0.0, None, ctx.dtype).sum_to_size(shape)

    wants_a, wants_b, wants_addend = ctx.needs_input_grad[:3]
    return (
        gradient(grad, b, a_shape) if wants_a else None,
        gradient(grad.mT, a, b_shape) if wants_b else None,
        (grad if ctx.beta == 1 else grad * ctx.beta).sum_to_size(addend_shape) if wants_addend else None,
        *[None] * 4,
    )


gemm = Operator("gemm", compute, allocate)
gemm.differentiate(save, backward)
