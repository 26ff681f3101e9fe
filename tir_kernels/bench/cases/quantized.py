"""The quantized linear layer against a dense one: its product, its repacking and its memory."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error
from tir_kernels.bench.cases.contest import Calls, Contest, copies, rotate, sample
from tir_kernels.specs.formats import EXPONENT_BIAS, NAMED, format_of
from tir_kernels.specs.products import Codes as CodesSpec

Codes = tuple[Tensor, Tensor, Tensor | None]  # with their scales and zero points


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 4
    group_size: int | None = 128
    zero_points: bool = False
    dtype: torch.dtype = torch.float16
    format: str | None = None

    @classmethod
    def named(cls, format: str, dtype: torch.dtype) -> "WeightFormat":
        """As `tk.quantize` gives it by default."""
        return cls(NAMED[format].bits, NAMED[format].usual_group_size, False, dtype, format)

    @classmethod
    def of(cls, spec: CodesSpec) -> "WeightFormat":
        dtype = spec.dtype if spec.weight_format.exponent_scales else spec.scale_dtype
        return cls(spec.bits, spec.group_size, spec.zero_points, getattr(torch, dtype), spec.format)

    @property
    def label(self) -> str:
        return str(format_of(self.format, self.bits))

    def draw(self, n: int, k: int, device: torch.device, stack: tuple[int, ...] = ()) -> Codes:
        """Every code is as likely as any other, and the weights are of the order of 1."""
        draw_codes = partial(torch.randint, 2**self.bits, dtype=torch.uint8, device=device)
        groups = (*stack, n, -(-k // self.group_size) if self.group_size else 1)
        form = format_of(self.format, self.bits)
        span = 2 * max(abs(value) for value in form.values if not math.isnan(value))
        scales = ((torch.rand(groups, device=device) + 0.5) / span).to(self.dtype)
        if form.exponent_scales:
            scales = (scales.float().log2().round() + EXPONENT_BIAS).to(torch.uint8)
        codes = draw_codes((*stack, n, k))
        for code in (code for code, value in enumerate(form.values) if math.isnan(value)):
            codes.masked_fill_(codes == code, 0)
        return codes, scales, draw_codes(groups) if self.zero_points else None

    def pack(self, codes: Codes) -> tk.QuantizedWeight:
        return tk.QuantizedWeight.from_codes(*codes, bits=self.bits, group_size=self.group_size, format=self.format)

    def dequantize(self, codes: Codes, outputs: Tensor | slice = slice(None)) -> Tensor:
        """The float64 weights of some outputs."""
        values, scales, zeros = codes
        zeros = None if zeros is None else zeros[outputs]
        return reference.dequantize(
            values[outputs], scales[outputs], zeros, bits=self.bits, group_size=self.group_size, format=self.format
        )


def product_error(actual: Tensor, x: Tensor, weight: Tensor) -> float:
    return error(actual, x.double() @ weight.double().T, x @ weight.to(x.dtype).T)


# Cases that differ only in M follow each other, and share their weights.
@lru_cache(maxsize=1)
def packed_weights(form: WeightFormat, n: int, k: int, device: torch.device) -> tuple[Codes, list[tk.QuantizedWeight]]:
    codes = form.draw(n, k, device)
    return codes, copies(form.pack(codes), n * k * form.bits // 8)


@lru_cache(maxsize=1)
def dense_weights(n: int, k: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return copies(torch.randn(n, k, dtype=dtype, device=device), 2 * n * k)


def dense(linear: Callable[[Tensor, Tensor], Tensor], x: Tensor, n: int) -> Calls:
    return rotate(partial(linear, x), [(weight,) for weight in dense_weights(n, x.shape[1], x.dtype, x.device)])


def int4pack(x: Tensor, n: int) -> Calls:
    """PyTorch's own 4-bit kernel, which takes bfloat16 only."""
    x, k = x.bfloat16(), x.shape[1]
    pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=x.device)
    operands = torch.ops.aten._convert_weight_to_int4pack(pairs, 8), torch.rand(k // 128, n, 2, device=x.device).to(x)
    return rotate(lambda w, s: torch.ops.aten._weight_int4pack_mm(x, w, 128, s), copies(operands, pairs.nbytes))


@dataclass(frozen=True)
class QuantizedCase:
    m: int
    n: int
    k: int
    form: WeightFormat = WeightFormat()
    peers: tuple[str, ...] = ("F.linear",)  # also "int4pack", and "tk.linear": this project's dense product
    dense_dtype: torch.dtype = torch.float16  # of the dense peers

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.form.label}"

    def prepare(self, device: torch.device) -> Contest:
        codes, weights = packed_weights(self.form, self.n, self.k, device)
        x = torch.randn(self.m, self.k, dtype=self.form.dtype, device=device)
        ours = rotate(tk.quantized_linear, [(x, weight) for weight in weights])

        def check() -> dict[str, float]:
            outputs = sample(self.n, device, 256)
            return {"error": product_error(ours[-1]()[:, outputs], x, self.form.dequantize(codes, outputs))}

        peers: dict[str, Callable[[], Calls]] = {
            "F.linear": partial(dense, F.linear, x.to(self.dense_dtype), self.n),
            "tk.linear": partial(dense, tk.linear, x.to(self.dense_dtype), self.n),
            "int4pack": partial(int4pack, x, self.n),
        }
        return Contest(ours, {name: peers[name] for name in self.peers}, check)


@dataclass(frozen=True)
class RepackCase:
    """From plain codes to the kernels' layout, the checks of the arguments included."""

    n: int
    k: int
    form: WeightFormat = WeightFormat()

    @property
    def label(self) -> str:
        return f"{self.n}x{self.k} {self.form.label}"

    def prepare(self, device: torch.device) -> Contest:
        codes, outputs = self.form.draw(self.n, self.k, device), sample(self.n, device)
        repack = partial(self.form.pack, codes)

        def check() -> dict[str, float]:
            actual, exact = repack().dequantize()[outputs], self.form.dequantize(codes, outputs)
            return {"error": error(actual, exact, exact.to(actual.dtype))}

        return Contest([repack], {}, check)


@dataclass(frozen=True)
class LayerCase:
    """Makes a 4-bit layer and calls it, so that whatever it keeps after a call counts too."""

    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.n}x{self.k} 4-bit"

    def prepare(self, device: torch.device) -> Contest:
        linear = torch.nn.Linear(self.k, self.n, bias=False, dtype=torch.float16, device=device).requires_grad_(False)
        x = torch.randn(16, self.k, dtype=torch.float16, device=device)

        def used_layer() -> torch.nn.Module:
            layer = tk.QuantLinear.from_linear(linear)
            layer(x)
            return layer

        def check() -> dict[str, float]:
            outputs = sample(self.n, device)
            weight = tk.quantize(linear.weight).dequantize()[outputs]
            error = product_error(used_layer()(x)[:, outputs], x, weight)
            return {"error": error, "codes in MiB": self.n * self.k / 2 / 2**20}

        return Contest([used_layer], {"float16": lambda: [partial(copy.deepcopy, linear)]}, check)
