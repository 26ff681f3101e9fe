"""From a spec and its sizes, a call of a public operator that asks for just that spec, and its formula."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.bench.cases.products import MEMORY_BOUND_ROWS
from tir_kernels.kinds.kind import Workload, resolve, tuning_of
from tir_kernels.lang.operators import operator_for
from tir_kernels.lang.signature import Argument
from tir_kernels.ops.tensors import alignment
from tir_kernels.specs import Spec
from tir_kernels.specs.attention import PAGE_ROWS


@dataclass(frozen=True)
class Problem:
    """A call to check and time, and its reference. If any input requires a gradient, the backward pass is timed."""

    operator: Callable[..., Any]
    formula: Callable[..., Any]
    inputs: list[Any]
    # The inputs' bytes if the call is memory-bound, else 0. Timing then rotates copies, so that none stays in L2.
    streamed: int = 0


def gemm(workload: Workload, device: torch.device) -> Problem:
    spec, (batches, M, N, K) = workload.spec, workload.sizes
    dtype = getattr(torch, spec.dtype)
    randn = partial(torch.randn, device=device, dtype=dtype)
    if spec.addend or spec.activation or batches == 1:  # the operators with an epilogue take one matrix
        batches, M = 0, batches * M

    def operand(rows: int, stored: str | None, transposed: bool, wanted: int) -> Tensor:
        height, length = (K, rows) if transposed else (rows, K)
        shape = (batches, height, length) if batches else (height, length)
        x = randn(shape).to(getattr(torch, stored or spec.dtype))
        if alignment(x) > wanted:
            skip = wanted // x.element_size()
            x = x.new_empty(skip + x.numel())[skip:].view(x.shape).copy_(x)
        return x.mT if transposed else x

    def product(library: Any, linear: Callable[..., Tensor], a: Tensor, b: Tensor, *addend: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype if mixed else None, enabled=mixed):
            if spec.addend == "source":
                return library.addmm(*addend, a, b.mT)
            return library.matmul(a, b.mT) if batches else linear(a, b, *addend, activation=spec.activation)

    mixed = bool(spec.a_dtype or spec.b_dtype)
    a = operand(M, spec.a_dtype, spec.a_transposed, spec.a_alignment)
    b = operand(N, spec.b_dtype, spec.b_transposed, spec.b_alignment)
    addend = [] if spec.addend is None else [randn(N) if spec.addend == "bias" else randn(M, N)]
    streamed = a.nbytes + b.nbytes if min(M, N) <= MEMORY_BOUND_ROWS else 0
    ours, formula = partial(product, tk, tk.linear), partial(product, torch, reference.linear)
    return Problem(ours, formula, [a, b, *addend], streamed)


def quantized(workload: Workload, device: torch.device) -> Problem:
    spec, (_, M, N, K) = workload.spec, workload.sizes
    randn = partial(torch.randn, device=device, dtype=getattr(torch, spec.dtype))
    form = WeightFormat.of(spec)
    codes = form.draw(N, K, device)

    def formula(x: Tensor, packed: tk.QuantizedWeight, *bias: Tensor) -> Tensor:
        return reference.linear(x, form.dequantize(codes).to(x.dtype), *bias, activation=spec.activation)

    inputs = [randn(M, K), form.pack(codes)]
    if spec.addend:
        inputs.append(randn(N))
    return Problem(partial(tk.quantized_linear, activation=spec.activation), formula, inputs, N * K * spec.bits // 8)


def attention(workload: Workload, device: torch.device) -> Problem:
    spec, (B, H, Hkv, L, S) = workload.spec, workload.sizes
    randn = partial(torch.randn, device=device, dtype=getattr(torch, spec.dtype))
    integers = partial(torch.tensor, device=device, dtype=torch.int32)
    options: dict[str, Any] = {"softcap": 30.0} if spec.softcap else {}
    options |= {"sinks": randn(H)} if getattr(spec, "sinks", False) else {}
    causal, pages = "bottom_right" if workload.causal else None, -(-S // PAGE_ROWS)
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    if spec.layout == "varlen":
        queries, keys = (B * L, H), (B * S, Hkv)
    else:
        queries, keys = (B, H, L), (B * pages, Hkv, PAGE_ROWS) if spec.layout == "paged" else (B, Hkv, S)
    inputs = [randn(*queries, spec.head_dim), randn(*keys, spec.head_dim), randn(*keys, spec.value_dim)]
    if spec.mask:
        mask = randn(L, 1 if spec.mask_by_row else S)
        inputs.append(mask > -1 if spec.mask == "bool" else mask.to(getattr(torch, spec.mask)))
    gradients = getattr(spec, "gradients", "")
    for index in [3] if gradients == "mask" else map("qkv".index, gradients):
        inputs[index].requires_grad_()

    def dense(function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        return function(q, k, v, mask=mask, causal=causal, **options)

    pair: list[Callable[..., Any]]
    if spec.layout == "dense":
        pair = [partial(dense, tk.attention), partial(dense, reference.attention)]
    elif spec.layout == "varlen":
        inputs += [integers(range(0, B * length + 1, length)) for length in (L, S)]
        ours = partial(tk.varlen_attention, max_seqlen_q=L, max_seqlen_k=S)
        pair = [partial(each, causal=causal, **options) for each in (ours, reference.varlen_attention)]
    else:
        inputs.append(integers([S] * B))
        if spec.layout == "paged":
            options["block_table"] = torch.randperm(B * pages, device=device).int().view(B, pages)
        pair = [partial(each, **options) for each in (tk.kvcache_attention, reference.kvcache_attention)]
    streamed = inputs[1].nbytes + inputs[2].nbytes if L <= 16 and not gradients else 0
    return Problem(pair[0], lambda *inputs: pair[1](*inputs)[0], inputs, streamed)


def own_kernel(workload: Workload, device: torch.device) -> Problem:
    """Floats are normal, and integers 0 or 1, which can index any tensor."""
    spec = workload.spec
    declaration, sizes = spec.declaration, dict(zip(spec.declaration.signature.sizes, workload.sizes, strict=True))

    def draw(argument: Argument) -> Any:
        if argument.axes is None:
            return 0.5 if argument.dtype == "float" else 1
        shape, dtype = [sizes[axis] for axis in argument.axes], getattr(torch, argument.dtype or spec.dtype)
        if dtype.is_floating_point:  # scaled as a layer's weights are, so that products of products stay finite
            return torch.randn(shape, device=device, dtype=dtype) * shape[-1] ** -0.25
        return torch.randint(2, shape, device=device).to(dtype)

    return Problem(operator_for(declaration), declaration.reference(), list(map(draw, declaration.signature.inputs)))


def problem(workload: Workload, device: torch.device) -> Problem:
    return resolve(tuning_of(workload.spec).problem)(workload, device)


def ragged(spec: Spec) -> list[Workload]:
    return tuning_of(spec).ragged(spec)
