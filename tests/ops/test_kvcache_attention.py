import pytest
import torch

import tir_kernels as tk
from tests.ops.caches import assert_decode, cache, decode, paged
from tests.ops.graphs import captured
from tests.ops.inputs import BF16, F16, F32, far_apart, framed, integers, qkv, randn, transposed
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_matches
from tir_kernels.bench import reference


@pytest.mark.sanitize
@pytest.mark.parametrize("L", [1, 5])
def test_ragged_lengths(device, L):
    assert_decode(*cache(device, [700, 65, 1, 0], L))


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [16, 48, 256])
def test_pages(device, page_size):
    q, k, v, lengths = cache(device, [530, 48, 17, 0], L=2, S=768)
    k, v, table = paged(k, v, page_size)
    assert_decode(q, k, v, lengths, block_table=table)


@native
@pytest.mark.parametrize(("H", "Hkv", "L"), [(3, 3, 1), (7, 1, 3), (71, 1, 1), (8, 2, 40), (2, 1, 150)])
def test_query_heads_and_rows_that_overflow_a_tile(device, H, Hkv, L):
    q, k, v, lengths = cache(device, [300, 100], L, S=320, H=H, Hkv=Hkv)
    assert_decode(q, k, v, lengths)
    k, v, table = paged(k, v, 32)
    assert_decode(q, k, v, lengths, block_table=table)


@pytest.mark.parametrize("window", [(0, 0), (100, None)])
def test_window(device, window):
    assert_decode(*cache(device, [700, 65], L=3), window=window, scale=0.2)


@native
def test_softcap_and_sinks(device):
    assert_decode(*cache(device, [2100, 65], L=2), softcap=2.0, sinks=randn(device, 4, scale=4))


@native
@pytest.mark.parametrize(("dtype", "D", "Dv"), [(BF16, 128, 128), (F32, 64, 64), (F16, 63, 36), (BF16, 576, 512)])
def test_other_dtypes_and_head_dimensions(device, dtype, D, Dv):
    assert_decode(*cache(device, [700, 65], L=4, H=8, D=D, Dv=Dv, dtype=dtype))


@native
def test_tokens_stored_before_heads_and_strided_integers(device):
    q, k, v, lengths = cache(device, [300, 100], L=2, S=320)
    lengths = lengths.repeat_interleave(2)[::2]
    assert_decode(*(transposed(x, 1, 2) for x in (q, k, v)), lengths)
    k, v, table = paged(k, v, 32)
    assert_decode(q, transposed(k, 1, 2), transposed(v, 1, 2), lengths, block_table=transposed(table))


@native
def test_shared_pages_and_unused_table_entries(device):
    q, k, v = randn(device, 2, 4, 1, 64), randn(device, 3, 2, 16, 64), randn(device, 3, 2, 16, 64)
    table = integers(device, [[2, 0, -1, -1], [2, 1, 0, 10**9]])
    assert_decode(q, k, v, integers(device, [32, 35]), block_table=table)


@pytest.mark.parametrize("bad", [-1, -(2**31), 81, 2**31 - 1])
def test_bad_lengths_stay_in_bounds(device, bad):
    """A read outside the caches would find NaN."""
    q, k, v, _ = cache(device, [80, 80], S=80)
    pages = paged(k, v, 16)

    def beside_a_bad_one(q, k, v, lengths, **options):
        output, _ = decode(q, framed(k), framed(v), integers(device, [bad, 70]), **options)
        assert output.isfinite().all()
        return output[1]

    def formula(*inputs, **options):
        return reference.kvcache_attention(*inputs, **options)[0][1]

    assert_matches(beside_a_bad_one, formula, q, k, v, integers(device, [80, 70]))
    assert_matches(beside_a_bad_one, formula, q, *pages[:2], integers(device, [80, 70]), block_table=pages[2])


@pytest.mark.sanitize
@pytest.mark.parametrize("bad", [-1, -(2**31), 10, 2**31 - 1])
def test_bad_page_numbers_stay_in_bounds(device, bad):
    q, k, v, lengths = cache(device, [80, 80], S=80)
    k, v, table = paged(k, v, 16)
    sound = tk.kvcache_attention(q, framed(k), framed(v), lengths, block_table=table)
    table[0, 2] = bad
    output = tk.kvcache_attention(q, framed(k), framed(v), lengths, block_table=table)
    assert output.isfinite().all() and torch.equal(output[1], sound[1])


@native
@pytest.mark.parametrize(("B", "L", "S"), [(0, 1, 16), (2, 0, 16), (2, 1, 0)])
def test_empty_tensors(device, B, L, S):
    output, lse = decode(*qkv(device, L, S, B=B, grad=False), integers(device, [S] * B))
    assert (output.shape, lse.shape) == ((B, 2, L, 64), (B, 2, L))
    assert not output.any() and lse.isneginf().all()


@gpu_only
@pytest.mark.parametrize(("B", "S"), [(1, 70001), (65537, 4)])
def test_long_cache_or_large_batch(device, B, S):
    lengths = integers(device, [S] * B)
    assert_matches(lambda *x: decode(*x, lengths), reference.attention, *qkv(device, 1, S, B=B, Hkv=1, grad=False))


def test_page_offsets_past_2_to_the_31(device):
    q, k, v, lengths = cache(device, [45], S=48)
    k, v, table = paged(k, v, 16)
    assert_decode(q, far_apart(k), far_apart(v), lengths, block_table=table)


@gpu_only
def test_graph_reads_the_lengths_of_each_replay(device):
    q, k, v, lengths = cache(device, [3000, 3000])
    lengths.fill_(10)
    replay = captured(lambda: decode(q, k, v, lengths))
    lengths.copy_(integers(device, [2999, 131]))
    assert_matches(lambda *_: replay(), reference.kvcache_attention, q, k, v, lengths)
