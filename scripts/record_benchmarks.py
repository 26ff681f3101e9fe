"""Asks for the kernels of the benchmarks, with no GPU and no launch: set TIR_KERNELS_RECORD."""

from functools import partial
from typing import Annotated

import torch
import typer
from rich.progress import track

from tir_kernels.bench.cases import TrainingStepCase
from tir_kernels.bench.checks import CHECKS, check_operator
from tir_kernels.bench.runner import call_once
from tir_kernels.bench.suites import SUITES
from tir_kernels.cli.bench import select
from tir_kernels.cli.tracing import trace
from tir_kernels.runtime import Target
from tir_kernels.specs import CARDS

CPU = torch.device("cpu")


def main(suites: Annotated[list[str] | None, typer.Argument(help="By default all, and `check` too.")] = None) -> None:
    cases = dict.fromkeys(case for name in select(suites, SUITES) for case in SUITES[name].cases)
    # A whole model would take minutes on the CPU, and asks for no kernel that the attention chain does not.
    calls = [partial(call_once, case, CPU) for case in cases if not isinstance(case, TrainingStepCase)]
    checks = [] if suites else [partial(check_operator, name, CPU, torch.float16) for name in CHECKS]
    for call in track(calls + checks, "Recording"):
        trace(call, Target(CARDS["A100"], "sm_80"))


if __name__ == "__main__":
    typer.run(main)
