"""The operator behind the dense products: activation(alpha * a @ b^T + beta * addend), with broadcast batches."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds.waves import gemm_parts
from tir_kernels.ops import checks
from tir_kernels.ops.activations import FUNCTIONS, GRADIENTS
from tir_kernels.ops.checks import NAMES
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import alignment, has_dense_rows, in_vectors, one_pass, summed_to
from tir_kernels.ops.transpose import with_k_last
from tir_kernels.specs import Gemm, SumParts

gemm_spec = cache(Gemm)


def product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    batches = a.shape[:-2] if b.ndim == 2 else checks.common_shape("b", b, b.shape[:-2], a.shape[:-2])
    return (*batches, a.shape[-2], b.shape[-2])


def allocate(a: Tensor, b: Tensor, addend: Any, alpha: Any, beta: Any, activation: Any, dtype: torch.dtype) -> Tensor:
    return a.new_empty(product_shape(a, b), dtype=dtype)


def compute(
    a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, activation: str | None, dtype: torch.dtype
) -> Tensor:
    """a is [..., M, K] and b [..., N, K]. The addend is [N] or [M, N]. Operands of another dtype are cast."""
    out = runtime.scratch(allocate(a, b, addend, alpha, beta, activation, dtype))
    if out.numel():
        multiply(*as_batches(a, b, out, addend), addend, alpha, beta, activation)
    return out


def as_batches(a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each with two batch dimensions. Batches of a that share one b become more rows, if that takes no copy."""
    rows_are_alike = addend is None or addend.ndim == 1  # an addend of [M, N] has to meet each batch's own rows
    if b.ndim == 2 and (a.ndim == 2 or (rows_are_alike and can_merge_rows(a))):
        rows = math.prod(a.shape[:-1])
        return a.view(1, 1, rows, a.shape[-1]), b.view(1, 1, *b.shape), out.view(1, 1, rows, out.shape[-1])
    sizes = (1, 1, *out.shape[:-2])
    shape = math.prod(sizes[:-1]), sizes[-1]
    a, b, out = (x.expand(out.shape[:-2] + x.shape[-2:]).reshape((*shape, *x.shape[-2:])) for x in (a, b, out))
    return a, b, out


def can_merge_rows(a: Tensor) -> bool:
    """Whether all dimensions but the last can be viewed as one."""
    axes = [(size, stride) for size, stride in zip(a.shape[:-1], a.stride(), strict=False) if size > 1]
    return all(outer[1] == inner[0] * inner[1] for outer, inner in pairwise(axes))


def as_stored(x: Tensor) -> tuple[Tensor, bool]:
    """The operand with its dense axis last, and whether that took a transpose."""
    transposed = x.stride(-2) == 1 and x.shape[-2] > 1 and not (x.stride(-1) == 1 and x.shape[-1] > 1)
    x = x.mT if transposed else x
    return (x if has_dense_rows(x) else in_vectors(x)), transposed


def epilogue_arguments(alpha: float, beta: float, addend: Tensor | None) -> dict[str, Any]:
    return {"alpha": alpha} if addend is None else {"alpha": alpha, "beta": beta, "Addend": addend}


def multiply(
    a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None, alpha: float, beta: float, activation: str | None
) -> None:
    """All three are [X, Y, rows, columns], and `out` is not empty."""
    (X, Y, M, N), K, dtype = out.shape, a.shape[-1], out.dtype
    checks.lengths("the product's batches, M, N and K", X * Y, M, N, K)
    if alpha == 0:  # as in BLAS, the operands are then not read, so a NaN in them does no harm
        K = 0
    if K == 0:  # the launcher wants a pointer, though it reads nothing
        a = b = out.new_empty(1, 1, 1, 8).expand(X, Y, 1, 8)
    (a, a_transposed), (b, b_transposed) = as_stored(a), as_stored(b)
    addend = addend if beta else None
    addend_type = None if addend is None else "bias" if addend.ndim == 1 else "source"
    a_dtype, b_dtype = (None if x.dtype == dtype else NAMES[x.dtype] for x in (a, b))
    spec = gemm_spec(
        NAMES[dtype],
        addend_type,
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
    chosen: Any = launcher.kernel.spec
    if chosen != spec:  # a detour: the chosen kernel wants its operands cast, aligned or transposed beforehand
        a = in_vectors(a, dtype) if chosen.a_transposed == a_transposed else with_k_last(a.mT, dtype)
        b = in_vectors(b, dtype) if chosen.b_transposed == b_transposed else with_k_last(b.mT, dtype)
    epilogue = epilogue_arguments(alpha, beta, addend)
    if not launcher.config.split:
        launcher(A=a, B=b, K=K, C=out, **epilogue)
        return
    parts = out.new_empty(
        (gemm_parts(launcher.config, sizes, runtime.card_of(device)), *out.shape), dtype=torch.float32
    )
    launcher(A=a, B=b, K=K, Parts=runtime.scratch(parts))
    finish = runtime.select(SumParts(spec.dtype, addend_type, activation), (), device)
    finish(Parts=parts.view(len(parts), -1, N), C=out.view(-1, N), **epilogue)


def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Each operand is kept only for the other's gradient, unless the product has to be computed again."""
    a, b, addend, alpha, beta, activation, dtype = inputs
    if activation:
        ctx.save_for_backward(a, b, addend)
    else:
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(a if wanted[1] else None, b if wanted[0] else None, None)
    ctx.options = a.shape, b.shape, None if addend is None else addend.shape, alpha, beta, activation, dtype


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, addend = ctx.saved_tensors
    a_shape, b_shape, addend_shape, alpha, beta, activation, dtype = ctx.options
    wants_a, wants_b, wants_addend = ctx.needs_input_grad[:3]
    if activation:
        grad = GRADIENTS[activation](grad, gemm(a, b, addend, alpha, beta, None, dtype))

    def gradient(x: Tensor, y: Tensor, shape: torch.Size) -> Tensor:
        """x @ y, summed over the batches that `shape` lacks. For a plain matrix that sum is part of the product."""
        if len(shape) == 2 and x.ndim > 2:
            x, y = merged_rows(x.mT).mT, merged_rows(y)
        return summed_to(gemm(x, y.mT, None, alpha, 0.0, None, dtype), shape)

    return (
        gradient(grad, b, a_shape) if wants_a else None,
        gradient(grad.mT, a, b_shape) if wants_b else None,
        summed_to(grad if beta == 1 else grad * beta, addend_shape) if wants_addend else None,
    )


def merged_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def tangent(inputs: Sequence[Any], tangents: Sequence[Tensor | None]) -> Tensor:
    a, b, addend, alpha, beta, activation, dtype = inputs
    tangent_a, tangent_b, tangent_addend = tangents[:3]
    total = a.new_zeros(product_shape(a, b), dtype=dtype)
    if tangent_addend is not None and beta:
        total = total + beta * tangent_addend.to(dtype)
    for left, right in ((tangent_a, b), (a, tangent_b)):
        if left is not None and right is not None:
            total = total + gemm(left, right, None, alpha, 0.0, None, dtype)
    return GRADIENTS[activation](total, gemm(a, b, addend, alpha, beta, None, dtype)) if activation else total


def batched(samples: int, is_batched: Sequence[bool], *arguments: Any) -> Tensor:
    """The samples become one more batch dimension."""
    a, b, addend, alpha, beta, activation, dtype = arguments
    a_is_batched, b_is_batched, addend_is_batched = is_batched[:3]
    rank = max(a.ndim - a_is_batched, b.ndim - b_is_batched)  # of one sample's product

    def samples_first(x: Tensor) -> Tensor:
        """With the samples ahead of all of the product's dimensions."""
        return x.reshape(samples, *(1,) * (rank + 1 - x.ndim), *x.shape[1:])

    a, b = samples_first(a) if a_is_batched else a, samples_first(b) if b_is_batched else b
    if not addend_is_batched:
        return gemm(a, b, addend, alpha, beta, activation, dtype)
    addend = beta * samples_first(addend) if beta else torch.zeros_like(samples_first(addend))
    total = gemm(a, b, None, alpha, 0.0, None, dtype) + addend  # the kernels' batches share one addend
    return FUNCTIONS[activation](total) if activation else total


gemm = Operator("gemm", compute, allocate)
gemm.differentiate(save, backward, tangent, replay_backward=True)
gemm.batch(batched)
gemm.count_flops(lambda a, b, *options: 2 * math.prod(product_shape(a, b)) * a.shape[-1])
