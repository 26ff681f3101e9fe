"""Products of 8-bit floats against `torch._scaled_mm`, which is cuBLAS or CUTLASS, and against 16-bit ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tir_kernels as tk
from tir_kernels import runtime
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error
from tir_kernels.bench.cases.contest import Calls, Contest, copies, rotate, sample
from tir_kernels.bench.cases.products import MEMORY_BOUND_ROWS
from tir_kernels.bench.cases.quantized import WeightFormat, dense, packed_weights
from tir_kernels.specs.scaled import BLOCK, BY_BLOCK, BY_ROW, BY_TENSOR


def scaled_operands(
    m: int,
    n: int,
    k: int,
    scaling: str,
    device: torch.device,
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.float8_e4m3fn, torch.float8_e4m3fn),
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `scaled_matmul`, stored as `torch._scaled_mm` wants them."""
    a, b = (torch.randn(rows, k, device=device).to(dtype) for rows, dtype in zip((m, n), dtypes, strict=True))
    depth, across = -(-k // BLOCK), -(-n // BLOCK)
    shapes = {BY_TENSOR: ((1, 1), (1, 1)), BY_ROW: ((m, 1), (1, n)), BY_BLOCK: ((m, depth), (depth, across))}[scaling]
    scales = [(torch.rand(shape, device=device) + 0.5) * k**-0.25 for shape in shapes]
    a_scale, b_scale = (x.T.contiguous().T for x in scales) if scaling == BY_BLOCK else scales
    return a, b.T, a_scale, b_scale


@dataclass(frozen=True)
class ScaledCase:
    """E4M3 in, and bfloat16 out."""

    m: int
    n: int
    k: int
    scaling: str = BY_TENSOR

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k} by {self.scaling}"

    def prepare(self, device: torch.device) -> Contest:
        first = a, b, a_scale, b_scale = scaled_operands(self.m, self.n, self.k, self.scaling, device)
        operands = copies(first, a.nbytes + b.nbytes) if min(self.m, self.n) <= MEMORY_BOUND_ROWS else [first]

        def check() -> dict[str, float]:
            rows = sample(self.m, device)
            part = a.view(torch.uint8)[rows].view(a.dtype), b
            scales = a_scale.expand(self.m, -1)[rows], b_scale
            exact = reference.scaled_matmul(*part, *(x.double() for x in scales))
            plain = reference.scaled_matmul(*part, *scales).bfloat16()
            return {"error": error(tk.scaled_matmul(*first)[rows], exact, plain)}

        def in_bfloat16() -> Calls:
            return rotate(torch.matmul, [(x.bfloat16(), y.bfloat16()) for x, y, *_ in operands])

        peers = {
            "_scaled_mm": lambda: rotate(partial(torch._scaled_mm, out_dtype=torch.bfloat16), operands),
            "bfloat16": in_bfloat16,
        }
        return Contest(rotate(tk.scaled_matmul, operands), peers, check, 2 * self.m * self.n * self.k)


@dataclass(frozen=True)
class Fp8LayerCase:
    """An FP8 weight in groups of 128, and a bfloat16 input under `fp8_activations`. The time includes its rounding."""

    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k} FP8 activations"

    def prepare(self, device: torch.device) -> Contest:
        form = WeightFormat.named("fp8", torch.bfloat16)
        codes, weights = packed_weights(form, self.n, self.k, device)
        x = torch.randn(self.m, self.k, dtype=form.dtype, device=device)
        operands = [(x, weight) for weight in weights]
        ours = rotate(partial(tk.quantized_linear, fp8_activations=True), operands)

        def check() -> dict[str, float]:
            outputs = sample(self.n, device, 256)
            seen = x.double() if runtime.target_of(device).arch == "sm_80" else reference.rounded_rows(x)
            exact = seen @ form.dequantize(codes, outputs).T
            return {"error": error(ours[-1]()[:, outputs], exact, exact.to(x.dtype))}

        peers: dict[str, Callable[[], Calls]] = {
            "F.linear": partial(dense, F.linear, x, self.n),
            "our 16-bit activations": lambda: rotate(tk.quantized_linear, operands),
        }
        return Contest(ours, peers, check, 2 * self.m * self.n * self.k)
