"""A new kind of attention, forward and backward: ALiBi, which lowers each score in proportion to the distance."""

import torch

import tir_kernels as tk


@tk.attention_variant
def alibi(query, key, slope):
    """Positions of a query and a key, and a value of the head, as TensorIR variables. No schedule changes."""
    return slope * (key - query)


device = "cuda" if torch.cuda.is_available() else "cpu"
heads, length = 8, 256
slopes = 2 ** (-8 / heads * torch.arange(1, heads + 1, device=device))
q, k, v = (torch.randn(1, heads, length, 64, dtype=torch.float16, device=device, requires_grad=True) for _ in range(3))

output = alibi(q, k, v, slopes, causal="top_left")
(gradient,) = torch.autograd.grad(output.sum(), q)

# The same in PyTorch, which needs the whole [heads, length, length] bias in memory.
distance = torch.arange(length, device=device) - torch.arange(length, device=device)[:, None]
bias = (slopes[:, None, None] * distance).masked_fill(distance > 0, -torch.inf)
expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias)
(expected_gradient,) = torch.autograd.grad(expected.sum(), q)
print(f"output differs by {(output - expected).abs().max():.1e}")
print(f"gradient differs by {(gradient - expected_gradient).abs().max():.1e}")
