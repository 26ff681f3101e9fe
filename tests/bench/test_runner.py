import os
from dataclasses import dataclass

import pytest
import torch

from tir_kernels.bench import runner
from tir_kernels.bench.cases import Contest
from tir_kernels.bench.meters import Meter, race
from tir_kernels.bench.suites import whole


def returned_value(calls):
    return calls[0]


def refuse():
    raise RuntimeError("no kernel for this")


@dataclass(frozen=True)
class Fixed:
    """Its contestants return their own scores."""

    label: str
    ours: float = 1

    def prepare(self, device):
        if self.label == "broken":
            raise MemoryError("too large")
        peers = {"picky": refuse, "peer": lambda: [lambda: 8]}
        return Contest([lambda: self.ours], peers, lambda: {"error": 0, "process": os.getpid()})


def run(*cases):
    return runner.Runner(torch.device("cpu")).run(whole("title", list(cases), Meter("us", returned_value)))


def test_refusal_or_failure_costs_only_itself():
    result = run(Fixed("fast", 1), Fixed("broken"), Fixed("slow", 4))
    assert [m.failure for m in result.measurements] == [None, "MemoryError: too large", None]
    assert result.measurements[0].refusals == {"picky": "RuntimeError: no kernel for this"}
    (figure,) = result.figures
    assert (figure.peer, figure.ratio) == ("peer", pytest.approx(4))
    assert (figure.worst_ratio, figure.worst_case, figure.cases, figure.out_of) == (2, "slow", 2, 3)


def test_cases_after_a_device_fault_run_in_a_fresh_process(monkeypatch):
    monkeypatch.setattr(runner, "synchronize", refuse)
    faulty, later = run(Fixed("faulty"), Fixed("later")).measurements
    assert faulty.failure and not later.failure
    assert faulty.notes["process"] == os.getpid() != later.notes["process"]


def test_contestants_take_turns_and_get_their_median():
    clock = iter([1, 10, 900, 20, 3, 30])
    assert race({"a": lambda: next(clock), "b": lambda: next(clock)}, rounds=3) == {"a": 3, "b": 20}
