"""What every operator promises about where and how it runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops.calls import CALLS
from tests.ops.graphs import captured
from tests.ops.marks import cpu_only, gpu_only, native
from tests.ops.tolerance import assert_same
from tir_kernels.bench.accuracy import evaluate

pytestmark = pytest.mark.parametrize("name", CALLS)

PYTORCHS_OWN = re.compile(r"aten::(b?mm|addmm|baddbmm|mv|dot|matmul|linear|einsum|.*scaled_dot_product.*)")


def step(function, inputs):
    """The outputs and gradients, by work on the device alone."""
    returned = function(*inputs)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    leaves = [x for x in floats(inputs) if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, [y.detach().cos() for y in outputs]) if leaves else ()
    return [x.detach() for x in (*outputs, *gradients)]


def floats(inputs):
    return [x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point()]


def negate(inputs):
    for x in floats(inputs):
        x.detach().neg_()


@cpu_only
def test_never_calls_pytorchs_products_or_attention(device, name):
    function, inputs = CALLS[name](device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        evaluate(function, inputs, {})
    called = {event.name for event in profile.events()}
    assert called and not list(filter(PYTORCHS_OWN.fullmatch, called))


@native
def test_inputs_are_left_alone(device, name):
    function, inputs = CALLS[name](device)
    before = [x.clone() for x in floats(inputs)]
    step(function, inputs)
    assert_same(floats(inputs), before)


@native
def test_inference_mode_in_a_fresh_thread(device, name):
    function, inputs = CALLS[name](device)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(torch.inference_mode()(function), *inputs).result(), torch.no_grad()(function)(*inputs))


@gpu_only
def test_side_stream_behind_a_long_sleep(device, name):
    """A launch on any other stream would run early, and read the inputs while they are still negated."""
    function, inputs = CALLS[name](device)
    expected = step(function, inputs)
    negate(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        negate(inputs)
        actual = step(function, inputs)
    torch.cuda.synchronize()
    assert_same(actual, expected)


@gpu_only
def test_graph_replays_with_new_inputs(device, name):
    """A capture also fails if the operator synchronizes."""
    function, inputs = CALLS[name](device)
    replay = captured(lambda: step(function, inputs))
    for _ in range(2):
        negate(inputs)
        assert_same(replay(), step(function, inputs))


@gpu_only
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(device, name):
    results = []
    for index in range(2):
        torch.manual_seed(0)
        results.append([x.cpu() for x in step(*CALLS[name](torch.device("cuda", index)))])
    assert_same(*results)
