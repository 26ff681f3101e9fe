"""A server's batches: uneven lengths, latent attention, and prefill mixed with decoding."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

import tir_kernels as tk
from tests.ops.caches import assert_decode, cache, decode, paged
from tests.ops.graphs import captured
from tests.ops.inputs import BF16, framed, integers, randn
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_matches
from tir_kernels.bench import reference

LATENT, LATENT_VALUES = 576, 512


def latent(device, lengths, L, H):
    """Paged keys whose first columns are the values."""
    q, k, _, lengths = cache(device, lengths, L, S=-(-max(lengths) // 16) * 16, H=H, Hkv=1, D=LATENT, dtype=BF16)
    k, _, table = paged(k, k, 16)
    return q, k, lengths, table


def assert_latent(q, k, lengths, table):
    def on_a_view(operator):
        return lambda q, k: operator(q, k, k[..., :LATENT_VALUES], lengths, block_table=table)

    return assert_matches(on_a_view(decode), on_a_view(reference.kvcache_attention), q, k)


def assert_packed(device, counts, lengths, *, in_pages=True, spare_tokens=0, **options):
    """Sequence b has counts[b] new tokens. `spare_tokens` follow the last sequence, and must give 0."""
    _, k, v, lengths = cache(device, lengths, S=-(-max(lengths) // 16) * 16)
    ends = [0, *accumulate(counts)]
    q = randn(device, ends[-1] + spare_tokens, 4, 64)
    table = None
    if in_pages:
        k, v, table = paged(k, v, 16)

    def ours(q, k, v):
        packing = {"cu_seqlens_q": integers(device, ends), "max_seqlen_q": max(counts)}
        out, lse = decode(q, k, v, lengths, block_table=table, **packing, **options)
        assert not out[ends[-1] :].any()
        return out[: ends[-1]], lse[:, : ends[-1]]

    def one_by_one(q, k, v):
        def alone(b, start, stop):
            caches = (k, v) if in_pages else (k[b, None], v[b, None])
            pages = {"block_table": table[b, None]} if in_pages else {}
            query = q[None, start:stop].transpose(1, 2)
            return reference.kvcache_attention(query, *caches, lengths[b, None], **pages, **options)

        outs, lses = zip(*(alone(b, *span) for b, span in enumerate(pairwise(ends))), strict=True)
        return torch.cat(outs, 2)[0].transpose(0, 1), torch.cat(lses, 2)[0]

    assert_matches(ours, one_by_one, q, k, v)


@pytest.mark.sanitize
def test_one_long_sequence_among_short_ones_repeats_bit_for_bit(device):
    q, k, v, lengths = cache(device, [3, 2900, 0, 260, 64], S=2912)
    k, v, table = paged(k, v, 16)
    assert_decode(q, k, v, lengths, block_table=table)
    first, second = (decode(q, k, v, lengths, block_table=table) for _ in range(2))
    assert all(map(torch.equal, first, second))


@native
def test_more_sequences_than_the_dividing_kernel_has_threads(device):
    assert_decode(*cache(device, [600 if b == 200 else b % 7 for b in range(300)], H=1, Hkv=1))


@gpu_only
def test_one_graph_serves_any_spread_of_lengths(device):
    q, k, v, lengths = cache(device, [8000] * 4)
    replay = captured(lambda: decode(q, k, v, lengths))
    for spread in ([8000, 1, 0, 300], [5, 5, 5, 7999], [0, 0, 0, 0]):
        lengths.copy_(integers(device, spread))
        assert_matches(lambda *_: replay(), reference.kvcache_attention, q, k, v, lengths)


@native
@pytest.mark.parametrize("sink", [3e38, -3e38, -torch.inf])
def test_sinks_of_any_size_over_split_keys(device, sink):
    sinks = torch.tensor([sink, 0.5, sink, -1], device=device)
    assert_decode(*cache(device, [2100, 65, 0], L=2), softcap=2.0, sinks=sinks)


@pytest.mark.sanitize
@pytest.mark.devices("cpu", "simulator", "cuda")
def test_latent_first_of_two_new_tokens_does_not_see_the_last_key(device):
    q, k, lengths, table = latent(device, [700, 37], L=2, H=8)
    assert_latent(q, k, lengths, table)
    before = tk.kvcache_attention(q, k, k[..., :LATENT_VALUES], lengths, block_table=table)
    k[table[0, 699 // 16], 0, 699 % 16] += 9
    after = tk.kvcache_attention(q, k, k[..., :LATENT_VALUES], lengths, block_table=table)
    assert torch.equal(after[:, :, 0], before[:, :, 0]) and not torch.equal(after[0, :, 1], before[0, :, 1])


@native
def test_latent_lse_is_a_natural_logarithm(device):
    q, k, lengths, table = latent(device, [8], L=1, H=8)
    _, lse = decode(q.zero_(), k, k[..., :LATENT_VALUES], lengths, block_table=table)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)))


@native
@pytest.mark.parametrize(("H", "L"), [(16, 2), (16, 4), (128, 1), (128, 3), (4, 90)])
def test_latent_heads_and_new_tokens(device, H, L):
    assert_latent(*latent(device, [530, 100], L, H))


@pytest.mark.devices("simulator")
def test_a_thread_with_one_row_of_a_step_looks_its_page_up_at_every_step(device):
    """Its page's number then lies in a register with a constant index, and must not pass for the same in all steps."""
    assert_latent(*latent(device, [530, 100], L=4, H=16))


@pytest.mark.sanitize
def test_prefill_mixed_with_decoding(device):
    assert_packed(device, [1, 140, 0, 8, 9, 1], [600, 200, 30, 8, 70, 1], spare_tokens=3)


@native
@pytest.mark.parametrize("in_pages", [False, True])
def test_packed_queries_that_all_decode_under_a_window(device, in_pages):
    assert_packed(device, [1, 3, 1], [700, 65, 1], in_pages=in_pages, window=(127, 0))


@pytest.mark.parametrize("bad", [-1, -(2**31), 500, 2**31 - 1])
def test_bad_query_offsets_stay_in_bounds(device, bad):
    _, k, v, lengths = cache(device, [80, 80, 80], S=80)
    (k, v, table), q = paged(k, v, 16), framed(randn(device, 40, 4, 64))
    packing = {"cu_seqlens_q": integers(device, [0, 1, bad, 40]), "max_seqlen_q": 39}
    assert tk.kvcache_attention(q, framed(k), framed(v), lengths, block_table=table, **packing).isfinite().all()
