"""Dense matrix products against PyTorch's, which are cuBLAS on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

import tir_kernels as tk
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import error, largest
from tir_kernels.bench.cases.contest import Contest, copies, rotate, sample

MEMORY_BOUND_ROWS = 256  # with no more rows or columns than this, a product's time goes on reading its operands


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


@dataclass(frozen=True)
class MatmulCase:
    m: int
    n: int
    k: int
    layout: str = "NT"  # of A[M, K] and B[K, N]: "T" is stored transposed, so a linear layer is "NT"
    dtype: torch.dtype = torch.float16
    tf32: bool = False  # float32 in one TF32 pass
    autocast: bool = False  # the operands are stored as float32

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + f" {self.layout}" * (self.layout != "NT") + " TF32" * self.tf32

    @contextmanager
    def setting(self, device: torch.device) -> Iterator[None]:
        autocast = torch.autocast(device.type, self.dtype if self.autocast else None, enabled=self.autocast)
        with matmul_precision("high" if self.tf32 else "highest"), autocast:
            yield

    def prepare(self, device: torch.device) -> Contest:
        randn = partial(torch.randn, device=device, dtype=torch.float32 if self.autocast else self.dtype)
        a = randn(self.m, self.k) if self.layout[0] == "N" else randn(self.k, self.m).T
        b = randn(self.k, self.n) if self.layout[1] == "N" else randn(self.n, self.k).T
        operands = copies((a, b), a.nbytes + b.nbytes) if min(self.m, self.n) <= MEMORY_BOUND_ROWS else [(a, b)]

        def check() -> dict[str, float]:
            rows = sample(self.m, device)
            actual, plain = tk.matmul(a, b)[rows], torch.matmul(a, b)[rows]
            exact = a[rows].to(self.dtype).double() @ b.to(self.dtype).double()
            notes = {"error": error(actual, exact, plain)}
            if self.dtype == torch.float32:
                notes["error over cuBLAS's"] = largest(actual - exact) / largest(plain - exact)
            return notes

        peers = {"cuBLAS": lambda: rotate(torch.matmul, operands)}
        if self.layout != "NT":
            peers["our NT"] = lambda: rotate(tk.matmul, [(x.contiguous(), y.T.contiguous().T) for x, y in operands])
        flops = 2 * self.m * self.n * self.k
        return Contest(rotate(tk.matmul, operands), peers, check, flops, partial(self.setting, device))


@dataclass(frozen=True)
class LinearCase:
    """With a bias. The activation is fused in ours, and a second call in PyTorch."""

    m: int
    n: int
    k: int
    activation: str | None = None
    dtype: torch.dtype = torch.float16

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k} bias {self.activation or ''}".strip()

    def prepare(self, device: torch.device) -> Contest:
        randn = partial(torch.randn, device=device, dtype=self.dtype)
        x, weight, bias = randn(self.m, self.k), randn(self.n, self.k) * self.k**-0.5, randn(self.n)
        ours = partial(tk.linear, x, weight, bias, activation=self.activation)
        plain = partial(reference.linear, x, weight, bias, activation=self.activation)

        def check() -> dict[str, float]:
            rows = sample(self.m, device)
            exact = reference.linear(x[rows].double(), weight.double(), bias.double(), activation=self.activation)
            return {"error": error(ours()[rows], exact, plain()[rows])}

        peer = plain if self.activation else partial(torch.nn.functional.linear, x, weight, bias)
        return Contest([ours], {"PyTorch": lambda: [peer]}, check, 2 * self.m * self.n * self.k)
