"""Each kind of case at a small size: its check passes, its contestants run, and the check can fail."""

import sys

import pytest
import torch

import tir_kernels as tk
from tir_kernels.bench import meters
from tir_kernels.bench.cases import (
    AttentionCase,
    AttentionChainCase,
    DecodeCase,
    GroupedCase,
    LayerCase,
    LinearCase,
    LinearChainCase,
    MatmulCase,
    MoeCase,
    PagedCase,
    QuantizedCase,
    RepackCase,
    TrainingStepCase,
    WeightFormat,
)
from tir_kernels.bench.cases.experts import Experts
from tir_kernels.bench.cases.flex import BLOCK_MASK, FIXED_TABLE, FlexCase
from tir_kernels.bench.runner import measure
from tir_kernels.bench.suites import SUITES

pytestmark = pytest.mark.devices("cpu", "cuda")

PYTORCH = ("PyTorch",)
CASES = [
    (MatmulCase(72, 40, 136), "matmul"),
    (MatmulCase(72, 40, 136, "TN"), "matmul"),
    (MatmulCase(72, 40, 136, dtype=torch.float32), "matmul"),
    (LinearCase(72, 40, 136, "gelu"), "linear"),
    (AttentionCase(1, 2, 80, 64, bias=True, peers=PYTORCH), "scaled_dot_product_attention"),
    (AttentionCase(1, 2, 80, 64, causal=True, backward=True, peers=PYTORCH), "scaled_dot_product_attention"),
    (AttentionCase(1, 2, 80, 64, causal=True, window=16, peers=("our causal",)), "attention"),
    (
        AttentionCase(1, 2, 40, 64, key_heads=1, keys=80, dropout=0.1, backward=True, peers=PYTORCH),
        "scaled_dot_product_attention",
    ),
    (PagedCase((70, 20), heads=4, key_heads=2, dim=64, dtype=torch.float16), "kvcache_attention"),
    (PagedCase((48, 48), 20, 4, 2, 64, dtype=torch.float16, peer="our contiguous"), "kvcache_attention"),
    (DecodeCase(2, 80, heads=4, key_heads=2, dim=64, peers=PYTORCH), "kvcache_attention"),
    (QuantizedCase(3, 32, 256, peers=("F.linear", "tk.linear")), "quantized_linear"),
    (
        QuantizedCase(3, 32, 256, WeightFormat.named("mxfp4", torch.bfloat16), dense_dtype=torch.bfloat16),
        "quantized_linear",
    ),
    (AttentionChainCase((1, 2, 40, 64), torch.float16), "scaled_dot_product_attention"),
    (LinearChainCase(72, torch.float16), "linear"),
]


def label(value):
    return getattr(value, "label", None)


def timer(device):
    return meters.GRAPH_TIME if device.type == "cuda" else meters.WALL_TIME


@pytest.mark.parametrize("case", [*(case for case, _ in CASES), RepackCase(32, 256), LayerCase(32, 256)], ids=label)
def test_case_passes_its_check_and_is_timed(device, case):
    syncs = isinstance(case, RepackCase | LayerCase)
    result, _ = measure(case, meters.WALL_TIME if syncs else timer(device), device)
    assert (result.failure, result.refusals) == (None, {})
    assert min(result.values.values()) > 0


@pytest.mark.parametrize(("case", "operator"), CASES, ids=label)
def test_wrong_operator_gets_no_ratio(device, monkeypatch, case, operator):
    right = getattr(tk, operator)
    monkeypatch.setattr(tk, operator, lambda *args, **kwargs: 1.05 * right(*args, **kwargs))
    result, _ = measure(case, timer(device), device)
    assert "times the tolerance" in result.failure
    assert result.ratios == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        FlexCase("documents", peer=BLOCK_MASK, dense=True, shape=(1, 2, 200, 64), dtype=torch.float16),
        FlexCase("relative", True, FIXED_TABLE, learnt=True, shape=(1, 2, 200, 64), dtype=torch.float16),
    ],
    ids=label,
)
def test_programmable_case_passes_its_check_and_is_timed(device, case):
    result, _ = measure(case, timer(device), device)
    assert (result.failure, result.refusals) == (None, {})


TINY = Experts("tiny", 4, 2, 128, 64)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", [GroupedCase(TINY, 20), MoeCase(TINY, 1), MoeCase(TINY, 20, 4), MoeCase(TINY, 20, backward=True)], ids=label
)
def test_cases_of_experts(device, monkeypatch, case):
    test_case_passes_its_check_and_is_timed(device, case)
    test_wrong_operator_gets_no_ratio(
        device, monkeypatch, case, "moe" if isinstance(case, MoeCase) else "grouped_matmul"
    )


def test_training_step_says_that_it_needs_timm(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    result, _ = measure(TrainingStepCase("vit_base_patch16_224", 32), meters.STEP_TIME, device)
    assert "pip install timm" in result.failure


@pytest.mark.devices("cuda")
def test_memory_meters_tell_scratch_from_results(device):
    calls = [lambda: torch.ones(2**20, device=device)[: 2**18].clone()]
    assert (meters.peak_memory(calls)(), meters.kept_memory(calls)()) == (5, 1)


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_every_case_of_a_suite_has_its_own_label_and_counts_in_a_figure(suite):
    assert len({case.label for case in suite.cases}) == len(suite.cases)
    assert {case for cases in suite.groups.values() for case in cases} == set(suite.cases)
