"""Caches and pages for the tests of `kvcache_attention`."""

from functools import partial

import torch

import tir_kernels as tk
from tests.ops.inputs import integers, qkv
from tests.ops.tolerance import assert_matches
from tir_kernels.bench import reference

decode = partial(tk.kvcache_attention, return_lse=True)


def cache(device, lengths, L=1, S=None, H=4, Hkv=2, **more):
    """A query, caches with NaN past each sequence's length, and those lengths."""
    q, k, v = qkv(device, L, S or max(lengths) + 5, B=len(lengths), H=H, Hkv=Hkv, grad=False, **more)
    for batch, length in enumerate(lengths):
        k[batch, :, length:] = v[batch, :, length:] = torch.nan
    return q, k, v, integers(device, lengths)


def paged(k, v, page_size):
    """The same caches as shuffled pages, and their table."""
    pages = [x.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1) for x in (k, v)]
    order = torch.randperm(len(pages[0])).to(k.device)
    return pages[0][order], pages[1][order], order.argsort().view(len(k), -1).int()


def assert_decode(*inputs, **options):
    return assert_matches(decode, reference.kvcache_attention, *inputs, **options)
