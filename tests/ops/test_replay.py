"""A second call of the same form skips the checks and the choices. It must not be told from a first."""

import gc
import weakref

import pytest
import torch

import tir_kernels as tk
from tests.ops.calls import CALLS
from tests.ops.inputs import BF16, F32, qkv, randn, shifted, transposed
from tests.ops.marks import cpu_only, native
from tests.ops.tolerance import assert_same
from tir_kernels.cli.tracing import trace
from tir_kernels.runtime import Target, plans
from tir_kernels.specs import CARDS, CPU


def afresh(function, *inputs, **options):
    kept = dict(plans.PLANS)
    plans.PLANS.clear()
    try:
        return function(*inputs, **options)
    finally:
        plans.PLANS.clear()
        plans.PLANS.update(kept)


@native
@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_replay_on_other_tensors_equals_a_first_call(device, name):
    function, inputs = CALLS[name](device)
    first = function(*inputs)
    function, inputs = CALLS[name](device)
    again, expected = function(*inputs), afresh(function, *inputs)
    assert_same(again, expected)
    torch.testing.assert_close(again, expected, check_stride=True)
    assert again is not first


@cpu_only
@pytest.mark.parametrize(
    "name", ["linear", "linear, split", "sdpa, transposed", "attention, split", "kvcache", "paged", "quantized"]
)
@torch.no_grad()
def test_common_calls_on_a_gpu_are_replayed_launch_for_launch(device, name):
    function, inputs = CALLS[name](device)

    def twice():
        function(*inputs), function(*inputs)
        assert len(plans.PLANS) == 1 and all(plans.PLANS.values())

    launched = trace(twice, Target(CARDS["H200"], "sm_80"))
    assert launched and launched[: len(launched) // 2] == launched[len(launched) // 2 :]


@native
def test_boolean_mask_is_read_anew(device):
    inputs = qkv(device, 20, 48, grad=False)
    for mask in (torch.rand(2, 20, 48) < 0.5).to(device):
        assert_same(tk.attention(*inputs, mask=mask), afresh(tk.attention, *inputs, mask=mask))
        assert list(plans.PLANS.values())[-1]


@native
def test_arguments_that_were_one_tensor_may_be_several_later(device):
    q, k, v = qkv(device, 40, 40, grad=False)
    for inputs in ((q, q, q), (k, k, k), (q, k, k), (q, k, v), (v, v, q)):
        assert_same(tk.attention(*inputs), afresh(tk.attention, *inputs))


@native
def test_same_shape_in_another_form(device):
    x, weight = randn(device, 40, 72), randn(device, 24, 72)
    for other in (x, shifted(x, 1), shifted(x, 8), transposed(x), x._neg_view()):
        assert_same(tk.linear(other, weight), afresh(tk.linear, other, weight))


@native
def test_autocast_and_autograd_are_not_skipped(device):
    x, weight = randn(device, 40, 72, dtype=F32), randn(device, 24, 72, dtype=F32, grad=True)
    with torch.no_grad():
        assert tk.linear(x, weight).dtype == F32
        with torch.autocast(device.type, BF16):
            assert tk.linear(x, weight).dtype == BF16
        assert tk.linear(x, weight).dtype == F32
    assert tk.linear(x, weight).requires_grad


def test_a_change_of_float32_precision_is_seen():
    def both():
        tk.linear(x, x)
        torch.set_float32_matmul_precision("high")
        try:
            tk.linear(x, x)
        finally:
            torch.set_float32_matmul_precision("highest")

    x = torch.ones(8, 8)
    assert [kernel.spec.tf32 for kernel in trace(both, Target(CARDS["H200"], "sm_80"))] == [False, True]


def test_a_bad_argument_that_equals_a_good_one_is_still_refused():
    inputs = qkv("cpu", grad=False)
    tk.attention(*inputs, scale=1, window=(1, 2))
    for options in ({"scale": True, "window": (1, 2)}, {"scale": 1, "window": (1.0, 2)}):
        with pytest.raises(TypeError):
            tk.attention(*inputs, **options)


def test_plans_keep_no_tensor_alive():
    inputs = qkv("cpu", grad=False)
    storages = [weakref.ref(x.untyped_storage()) for x in (*inputs, afresh(tk.attention, *inputs))]
    tk.attention(*inputs)
    del inputs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4


def test_ever_new_sizes_do_not_pile_up(monkeypatch):
    def calls():
        for rows in range(1, 30):
            tk.linear(torch.ones(rows, 8), torch.ones(8, 8))
            assert 0 < len(plans.PLANS) <= 8

    monkeypatch.setattr(plans, "MOST_FORMS", 8)
    trace(calls, Target(CPU, "cpu"))
