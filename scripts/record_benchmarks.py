"""Asks for every kernel that `tir-kernels bench` and `check` use, with no GPU and no launch: set TIR_KERNELS_RECORD."""

from functools import partial

import torch
from rich.progress import track

from tir_kernels.bench.cases import Case
from tir_kernels.bench.checks import CHECKS, check_operator
from tir_kernels.bench.suites import SUITES
from tir_kernels.cli.tracing import trace
from tir_kernels.runtime import Target
from tir_kernels.specs import CARDS

CPU = torch.device("cpu")


def call_once(case: Case) -> None:
    contest = case.prepare(CPU)
    with contest.setting():
        contest.ours[0]()


if __name__ == "__main__":
    calls = [partial(call_once, case) for case in dict.fromkeys(c for suite in SUITES.values() for c in suite.cases)]
    calls += [partial(check_operator, name, CPU, torch.float16) for name in CHECKS]
    for call in track(calls, "Recording"):
        trace(call, Target(CARDS["A100"], "sm_80"))
