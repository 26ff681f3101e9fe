"""The tolerance: the largest error may be twice that of plain PyTorch in the same dtype, plus an ulp."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Tensor | tuple[Tensor, ...]]
Errors = dict[str, float]


def largest(x: Tensor) -> float:
    """The largest finite magnitude, or 0."""
    return float(x.detach().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def error(actual: Tensor, exact: Tensor, plain: Tensor) -> float:
    """The largest error over the tolerance, so at most 1. Shape, dtype, infinities and NaNs must match exactly."""
    if actual.shape != exact.shape or actual.dtype != plain.dtype:
        raise ValueError(f"got {actual.dtype} {list(actual.shape)}, expected {plain.dtype} {list(exact.shape)}")
    matches = torch.where(exact.isfinite(), actual.isfinite(), (actual == exact) | (actual.isnan() & exact.isnan()))
    if not matches.all():
        return math.inf
    limits = torch.finfo(actual.dtype)
    ulp = limits.eps * max(largest(exact), limits.tiny)
    return largest(actual - exact) / (2 * largest(plain - exact) + ulp)


def widen(x: Any) -> Any:
    """A floating-point tensor as a float64 leaf, and anything else as it is."""
    if isinstance(x, Tensor) and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    return x


def evaluate(operator: Operator, inputs: Sequence[Any], options: dict[str, Any]) -> dict[str, Tensor]:
    """The outputs, and the gradient of each argument that asks for one."""
    returned = operator(*inputs, **options)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    results = {f"output {index}": output for index, output in enumerate(outputs)}
    arguments = {f"input {index}": x for index, x in enumerate(inputs)} | options
    leaves = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}
    if leaves:
        # Normal values that every dtype holds exactly, so that all three evaluations get the same ones.
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(y.shape, generator=generator).half().bfloat16().to(y) for y in outputs]
        roots, seeds = zip(*((y, dy) for y, dy in zip(outputs, upstream, strict=True) if y.requires_grad), strict=True)
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds)
        results |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def judge(actual: dict[str, Tensor], formula: Operator, inputs: Sequence[Any], options: dict[str, Any]) -> Errors:
    """The `error` of each result that `evaluate` gave."""
    exact = evaluate(formula, [widen(x) for x in inputs], {name: widen(x) for name, x in options.items()})
    plain = evaluate(formula, inputs, options)
    return {name: error(actual[name], exact[name], plain[name]) for name in exact}


def errors(operator: Operator, formula: Operator, *inputs: Any, **options: Any) -> Errors:
    """The `error` of each output and gradient of `operator`, which takes the same arguments as `formula`."""
    return judge(evaluate(operator, inputs, options), formula, inputs, options)
