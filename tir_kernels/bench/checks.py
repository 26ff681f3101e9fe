"""Each operator on a small ragged input, forward and backward, against its float64 reference."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import Errors, errors
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.bench.cases.scaled import scaled_operands
from tir_kernels.specs.scaled import BY_BLOCK

Draw = Callable[..., Tensor]  # `torch.randn` on one device and in one dtype


def leaves(randn: Draw, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [randn(shape, requires_grad=True) for shape in shapes]


def integers(values: list, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def matmul(randn: Draw) -> Errors:
    return errors(tk.matmul, torch.matmul, *leaves(randn, (2, 136, 200), (2, 200, 72)))


def linear(randn: Draw) -> Errors:
    return errors(tk.linear, reference.linear, *leaves(randn, (136, 200), (72, 200), (72,)), activation="gelu")


def addmm(randn: Draw) -> Errors:
    return errors(tk.addmm, torch.addmm, *leaves(randn, (136, 72), (136, 200), (200, 72)), beta=0.5, alpha=2.0)


def scaled_dot_product_attention(randn: Draw) -> Errors:
    ours = partial(tk.scaled_dot_product_attention, is_causal=True)
    inputs = leaves(randn, *[(2, 2, 141, 64)] * 3)
    return errors(ours, lambda *qkv: reference.attention(*qkv, causal="top_left")[0], *inputs)


def attention(randn: Draw) -> Errors:
    *inputs, mask, sinks = leaves(randn, (2, 8, 141, 64), (2, 2, 203, 64), (2, 2, 203, 64), (141, 203), (8,))
    options = {"mask": mask, "causal": "bottom_right", "window": (100, 0), "softcap": 5.0, "sinks": sinks}
    return errors(partial(tk.attention, return_lse=True), reference.attention, *inputs, **options)


def varlen_attention(randn: Draw) -> Errors:
    inputs = leaves(randn, *[(200, 2, 64)] * 3)
    offsets = integers([0, 33, 170, 200], inputs[0])
    ours = partial(tk.varlen_attention, max_seqlen_q=137, max_seqlen_k=137, return_lse=True)
    return errors(ours, reference.varlen_attention, *inputs, offsets, offsets, causal="top_left")


def kvcache_attention(randn: Draw) -> Errors:
    query, keys, values = randn(2, 8, 1, 64), randn(6, 2, 64, 64), randn(6, 2, 64, 64)
    lengths, table = integers([150, 77], query), integers([[4, 0, 3], [1, 5, 2]], query)
    ours = partial(tk.kvcache_attention, return_lse=True)
    return errors(ours, reference.kvcache_attention, query, keys, values, lengths, block_table=table)


def flex_attention(randn: Draw) -> Errors:
    inputs, slopes = leaves(randn, (2, 4, 141, 64), (2, 2, 300, 64), (2, 2, 300, 64)), randn(4).float() / 100

    def alibi(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + slopes[h] * (j - i)

    def prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j < 130) | (i >= j)

    mask = tk.create_block_mask(prefix, None, None, 141, 300, slopes.device)
    ours = partial(tk.flex_attention, score_mod=alibi, block_mask=mask, enable_gqa=True, return_lse=True)
    return errors(ours, partial(reference.flex_attention, score_mod=alibi, mask_mod=prefix), *inputs)


def merge_attention(randn: Draw) -> Errors:
    outputs, lses = randn(3, 2, 4, 37, 64), randn(3, 2, 4, 37).float()
    return errors(lambda *parts: tk.merge_attention(*map(list, parts)), reference.merge_attention, outputs, lses)


def quantized_linear(randn: Draw) -> Errors:
    x, bias = leaves(randn, (5, 400), (72,))
    form = WeightFormat(dtype=x.dtype)
    codes = form.draw(72, 400, x.device)
    packed, exact = form.pack(codes), form.dequantize(codes)
    return errors(lambda x, b: tk.quantized_linear(x, packed, b), lambda x, b: F.linear(x, exact.to(x), b), x, bias)


def scaled_matmul(randn: Draw) -> Errors:
    (bias,) = leaves(randn, (200,))
    a, b, *scales = scaled_operands(136, 200, 400, BY_BLOCK, bias.device)
    ours = partial(tk.scaled_matmul, a, b, out_dtype=bias.dtype)

    def formula(a_scale: Tensor, b_scale: Tensor, bias: Tensor) -> Tensor:
        return reference.scaled_matmul(a, b, a_scale, b_scale, bias).to(bias.dtype)

    return errors(ours, formula, *scales, bias)


def grouped_matmul(randn: Draw) -> Errors:
    x, weights = leaves(randn, (300, 200), (4, 200, 72))
    return errors(tk.grouped_matmul, reference.grouped_matmul, x, weights, integers([141, 141, 150, 290], x))


def moe(randn: Draw) -> Errors:
    x, gate_up, down, weights = leaves(
        lambda *shape, **options: randn(*shape).div_(4).requires_grad_(),
        (77, 200),
        (4, 144, 200),
        (4, 200, 72),
        (77, 2),
    )
    return errors(tk.moe, reference.moe, x, gate_up, down, torch.randint(5, weights.shape, device=x.device), weights)


CHECKS: dict[str, Callable[[Draw], Errors]] = {
    check.__name__: check
    for check in (
        matmul,
        linear,
        addmm,
        scaled_dot_product_attention,
        attention,
        varlen_attention,
        kvcache_attention,
        flex_attention,
        merge_attention,
        quantized_linear,
        scaled_matmul,
        grouped_matmul,
        moe,
    )
}
NO_FLOAT32 = {"quantized_linear", "scaled_matmul"}


def check_operator(name: str, device: torch.device, dtype: torch.dtype) -> Errors:
    """The error of each output and gradient, over the tolerance."""
    torch.manual_seed(0)
    return CHECKS[name](partial(torch.randn, device=device, dtype=dtype))
