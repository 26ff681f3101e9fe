"""Arguments reach a kernel by the names that its definition gives them."""

import pytest
import torch

from tir_kernels import runtime
from tir_kernels.specs import Gemm


def arguments(device):
    a, b = torch.ones(1, 1, 3, 8, dtype=torch.float16, device=device), torch.full((1, 1, 8, 8), 2.0).half().to(device)
    return {"alpha": 0.5, "C": torch.zeros_like(a), "K": 8, "B": b, "A": a}


def test_their_order_means_nothing(device):
    named = arguments(device)
    runtime.select(Gemm("float16"), (1, 3, 8, 8), device)(**named, Addend=None)
    assert named["C"].eq(8).all()


def test_missing_and_stray_ones_are_named():
    launcher, named = runtime.select(Gemm("float16"), (1, 3, 8, 8), torch.device("cpu")), arguments("cpu")
    with pytest.raises(TypeError, match="alpha is missing; it has no parameter gain"):
        launcher(**named | {"alpha": None, "gain": 0.5})
