"""Asks for every kernel that `tir-kernels bench` and `check` use, with no GPU and no launch: set TIR_KERNELS_RECORD."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from rich.progress import track

from tir_kernels.bench.cases import Case
from tir_kernels.bench.checks import CHECKS, check_operator
from tir_kernels.bench.suites import SUITES
from tir_kernels.cli.tracing import trace
from tir_kernels.compiler import listing
from tir_kernels.runtime import Target, settings
from tir_kernels.specs import CARDS, AttentionBackward, QueryGradient

CPU = torch.device("cpu")


def call_once(case: Case) -> None:
    contest = case.prepare(CPU)
    with contest.setting():
        contest.ours[0]()


def add_fused_gradients(path: Path) -> None:
    """Where a run on the CPU took two kernels for attention's three gradients, a GPU takes one, and one more for dq."""
    specs = listing.read_specs(path)
    for spec in specs:
        if isinstance(spec, AttentionBackward) and spec.gradients == "kv" and replace(spec, gradients="q") in specs:
            listing.add_spec(path, replace(spec, gradients="qkv"))
            listing.add_spec(path, QueryGradient(spec.dtype))


if __name__ == "__main__":
    calls = {case: partial(call_once, case) for suite in SUITES.values() for case in suite.cases}
    calls |= {name: partial(check_operator, name, CPU, torch.float16) for name in CHECKS}
    for name, call in track(calls.items(), "Recording"):
        try:
            trace(call, Target(CARDS["A100"], "sm_80"))
        except NotImplementedError as refusal:
            print(f"left out {name}: {refusal}")
    if path := settings.record_file():
        add_fused_gradients(path)
