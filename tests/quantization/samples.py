"""Random quantized weights with their float64 values, and a slow packer that shares no code with the product."""

from typing import NamedTuple

import torch
from hypothesis import settings

from tir_kernels.quantization import QuantizedWeight

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class Sample(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    groups: torch.Tensor  # of each input
    bits: int
    group_size: int | None

    def exact(self):
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros.double()[:, self.groups]
        return (self.codes.double() - zeros) * self.scales.double()[:, self.groups]

    def gptq(self, version=1):
        zeros = torch.full(self.scales.shape, 2 ** (self.bits - 1)) if self.zeros is None else self.zeros.long()
        stored = zeros - 1 if version == 1 else zeros  # in a word's sum, -1 borrows from the next field
        return {
            "qweight": to_words(self.codes, self.bits).T.contiguous(),
            "qzeros": to_words(stored.T, self.bits),
            "scales": self.scales.T.contiguous(),
            "g_idx": self.groups.int(),
            "bits": self.bits,
            "group_size": self.group_size,
            "version": version,
        }

    def weight(self):
        if (self.groups.diff() < 0).any():
            return QuantizedWeight.from_gptq(**self.gptq())
        return QuantizedWeight.from_codes(*self[:3], bits=self.bits, group_size=self.group_size)


def sample(n, k, bits=4, group_size=32, *, zeros=False, act_order=False, dtype=torch.float16, seed=0):
    random = {"generator": torch.Generator().manual_seed(seed)}
    grouped = group_size not in (None, -1)
    shape = (n, -(-k // group_size) if grouped else 1)
    inputs = torch.randperm(k, **random) if act_order else torch.arange(k)
    return Sample(
        torch.randint(2**bits, (n, k), dtype=torch.uint8, **random),
        ((torch.rand(shape, **random) + 0.5) / 2**bits).to(dtype),
        torch.randint(2**bits, shape, dtype=torch.uint8, **random) if zeros else None,
        inputs // group_size if grouped else inputs * 0,
        bits,
        group_size,
    )


def to_words(values, bits, order=None):
    """Signed words along the last dimension. Field i of a word holds value order[i] of that word's values."""
    count = 32 // bits
    values = torch.nn.functional.pad(values.long(), (0, -values.shape[1] % count))
    words = sum(values[:, source::count] * 2 ** (bits * i) for i, source in enumerate(order or range(count)))
    return torch.where(words < 2**31, words, words - 2**32).int()


def values(weight):
    return weight.dequantize(torch.float64).cpu()


def assert_is_product(output, input, exact, bias=None):
    """Within twice the error of PyTorch in the same dtype, plus an ulp."""
    input, bias = input.detach().cpu(), None if bias is None else bias.detach().cpu()
    wanted = input.double() @ exact.T + (0 if bias is None else bias.double())
    plain = torch.nn.functional.linear(input, exact.to(input.dtype), bias)
    bound = 2 * (plain - wanted).abs().max() + torch.finfo(input.dtype).eps * wanted.abs().max()
    assert (output.shape, output.dtype) == (wanted.shape, input.dtype)
    assert (output.detach().cpu() - wanted).abs().max() <= bound
