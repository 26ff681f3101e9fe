"""One score_mod and one mask_mod that most tests of flex_attention share, since each formula has its own kernels."""

import torch

import tir_kernels as tk
from tests.ops.tolerance import assert_results
from tir_kernels.bench import accuracy, reference


def scoring(t, table, slope=0.0):
    reach = table.shape[1] // 2
    return lambda score, b, h, i, j: score * t + table[h, (j - i).clamp(-reach, reach) + reach] + slope * (i - j)


def masking(document, prefix=0, shift=0):
    """Causal inside each document, of which `document` has one number a batch, head and position."""
    return lambda b, h, i, j: (i + shift >= j) & (document[b, h, i + shift] == document[b, h, j]) | (j < prefix)


def documents(device, B, H, S, size):
    """Longer for each batch and head."""
    return (torch.arange(S) // (size + 40 * torch.arange(B * H).view(B, H, 1))).to(device)


def learnt(device, H=2, reach=8, t=0.7):
    return torch.tensor(t, device=device, requires_grad=True), torch.randn(H, 2 * reach + 1).to(device).requires_grad_()


def assert_flex(inputs, make_score_mod=None, captured=(), block_mask=None, mask_mod=None, **options):
    """Against the plain formula in float64, forward and backward. Returns the results by name.

    As in every fused attention, the backward pass takes each row's sum of P * dP from the rounded output. A captured
    tensor's gradient adds up those errors over whole rows, so its tolerance is that of the inputs' dtype.
    """

    def score_mod(tensors):
        return make_score_mod and make_score_mod(*tensors)

    def ours(q, k, v, *tensors):
        return tk.flex_attention(q, k, v, score_mod(tensors), block_mask, enable_gqa=True, return_lse=True, **options)

    def formula(q, k, v, *tensors):
        mask = mask_mod or (block_mask and block_mask.mask_mod)
        return reference.flex_attention(q, k, v, score_mod(tensors), mask, **options)

    results = accuracy.evaluate(ours, [*inputs, *captured], {})
    exact = accuracy.evaluate(formula, [accuracy.widen(x) for x in (*inputs, *captured)], {})
    of_captured = [f"gradient of input {3 + n}" for n, x in enumerate(captured) if x.requires_grad]
    for name in of_captured:
        bound = max(8 * torch.finfo(inputs[0].dtype).eps, 1e-4) * accuracy.largest(exact[name])
        torch.testing.assert_close(results[name].double(), exact[name], rtol=0, atol=bound)
    others = {name: x for name, x in results.items() if name not in of_captured}
    assert_results(others, formula, *inputs, *(x.detach() for x in captured))
    return results
