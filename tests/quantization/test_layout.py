import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.quantization.samples import sample, seeded
from tir_kernels.bench.cases import WeightFormat
from tir_kernels.quantization import QuantizedWeight
from tir_kernels.quantization.layout import pack, unpack
from tir_kernels.quantization.plain import read_codes
from tir_kernels.specs.formats import NAMED
from tir_kernels.specs.packing import locate, tile_depth


def packed_sample(n, k, bits):
    drawn = sample(n, k, bits, zeros=True)
    return drawn, pack(read_codes(*drawn[:3], bits, 32))


@seeded
@given(st.integers(0, 50), st.integers(0, 200), st.sampled_from([4, 8]))
def test_every_code_lies_where_the_kernels_look_for_it(n, k, bits):
    drawn, packed = packed_sample(n, k, bits)
    row, column, shift = locate(torch.arange(n)[:, None], torch.arange(k), bits)
    assert packed.words.shape == (-(-k // tile_depth(bits)), -(-n // 16) * 128)
    assert torch.equal(packed.words[row, column] >> shift & 2**bits - 1, drawn.codes.long())


@seeded
@given(st.integers(0, 50), st.integers(0, 200), st.sampled_from([4, 8]))
def test_unpacking_undoes_packing(n, k, bits):
    drawn, packed = packed_sample(n, k, bits)
    assert all(torch.equal(back, original) for back, original in zip(unpack(packed)[:3], drawn[:3], strict=True))


@pytest.mark.parametrize("format", NAMED)
def test_unpacking_undoes_scattered_bits_and_swapped_codes(format):
    form = WeightFormat.named(format, torch.bfloat16)
    drawn = form.draw(37, 200, torch.device("cpu"))
    assert torch.equal(unpack(form.pack(drawn)._packed).codes, drawn[0])


def test_scales_and_zeros_are_transposed_and_padded_to_whole_tiles():
    drawn, packed = packed_sample(19, 70, 4)
    for stored, original in ((packed.scales, drawn.scales), (packed.zeros, drawn.zeros)):
        assert stored.is_contiguous()
        assert torch.equal(stored, torch.nn.functional.pad(original.T, (0, 13)))


@pytest.mark.devices("cuda")
def test_repacking_a_large_layer_takes_under_50_ms(device):
    n, k = 4096, 14336
    qweight = torch.randint(2**31 - 1, (k // 8, n), dtype=torch.int32, device=device)
    qzeros, scales = qweight[: k // 128, : n // 8], torch.ones(k // 128, n, dtype=torch.float16, device=device)
    g_idx = torch.randperm(k, device=device) // 128
    seconds = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        QuantizedWeight.from_gptq(qweight, qzeros, scales, g_idx, group_size=128)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    assert min(seconds) < 0.05
