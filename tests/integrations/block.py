"""A small layer of a model, on every differentiable operator, for the tests of PyTorch's conventions."""

import torch
from torch import nn

import tir_kernels as tk


class Linear(nn.Linear):
    def forward(self, input):
        return tk.linear(input, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.q, self.k, self.v, self.out = Linear(64, 256), Linear(64, 128), Linear(64, 128), Linear(256, 64)
        self.dropout_p = dropout_p

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        heads = tk.attention(q, k, v, causal="top_left", dropout_p=self.dropout_p)
        return x + self.out(heads.transpose(1, 2).flatten(2))


def gradients(model, x):
    model.zero_grad()
    model(x).float().square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_close(actual, expected):
    """float32 results whose sums were taken in another order."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
