import pytest
import torch

from tir_kernels.bench.accuracy import errors, evaluate
from tir_kernels.specs import CARDS, Attention, AttentionBackward, Gemm, QuantizedMatmul
from tir_kernels.tuning.forcing import companions, forcing
from tir_kernels.tuning.problems import problem, ragged
from tir_kernels.tuning.tasks import Task

CPU = torch.device("cpu")
SPECS = [
    Gemm("float16"),
    Gemm("bfloat16", "bias", "gelu"),
    Gemm("float16", "source", b_transposed=True),
    Gemm("float16", a_transposed=True, b_transposed=True, a_alignment=2, b_alignment=8),
    Gemm("float16", a_alignment=4),
    Gemm("bfloat16", a_dtype="float32", b_dtype="float32"),
    Gemm("float32", tf32=True),
    QuantizedMatmul("float16"),
    QuantizedMatmul("bfloat16", "bias", "relu", 8, None, True, "bfloat16"),
    Attention("float16", 96, 32, mask="bool", softcap=True, sinks=True),
    Attention("float32", mask="float32", mask_by_row=True),
    *(Attention("float16", layout=layout) for layout in ("varlen", "cache", "paged")),
    *(AttentionBackward("float16", gradients=names) for names in ("qkv", "q", "kv", "v")),
    AttentionBackward("float16", mask="float16", gradients="mask"),
    AttentionBackward("float16", layout="varlen"),
]


def task_for(spec):
    return Task(CARDS["A100"], "sm_80", ((spec, ragged(spec)[0].sizes),))


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_ragged_calls_ask_for_just_their_spec(spec):
    task = task_for(spec)
    for workload in ragged(spec):
        with forcing(task, task.baseline, None, CPU) as target:
            call = problem(workload, CPU)
            result = evaluate(call.operator, call.inputs, {})["output 0"]
        assert spec in target.asked
        expected = call.formula(*call.inputs)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("spec", [SPECS[n] for n in (0, 7, 13)], ids=str)
def test_formula_is_what_the_operator_computes(spec):
    call = problem(ragged(spec)[1], CPU)
    assert max(errors(call.operator, call.formula, *call.inputs).values()) <= 1


def test_companions_are_all_that_a_call_launches_besides():
    def operators(spec, split=False):
        task = task_for(spec)
        kernel = next(each for each in task.heuristic_kernels if getattr(each.config, "split", False) == split)
        return {each.spec.operator for each in companions(task, kernel)}

    assert operators(Gemm("float16")) == set()
    assert operators(Gemm("float16"), split=True) == {"sum_parts"}
    assert operators(Attention("float16"), split=True) == {"merge"}
    assert operators(AttentionBackward("float16")) == {"attention", "row_statistics", "query_gradient"}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "call",
    [(Gemm("float16"), (1, size, size, 1024)) for size in (16, 1024, 4096)]
    + [(Attention("float16"), (4, 8, 8, 1, 4096))],
    ids=str,
)
def test_forcing_the_heuristics_own_kernel_runs_that_kernel(call, arch):
    """It is the baseline of every race."""
    task = Task(CARDS["H100"], arch, (call,))
    with forcing(task, task.baseline, None, torch.device("cpu")) as target:
        assert target.choose(*call) == task.baseline
