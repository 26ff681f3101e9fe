import pytest

from tir_kernels.runtime import records, settings
from tir_kernels.specs import CARDS, Gemm, GemmConfig
from tir_kernels.tuning.journal import Journal
from tir_kernels.tuning.tasks import Task
from tir_kernels.tuning.verdict import is_faster, within_limit, write_records

pytestmark = pytest.mark.usefixtures("cold")
TASKS = [Task(CARDS["A10"], "sm_80", ((Gemm("float16"), (1, m, 512, 512)),)) for m in (256, 512, 1024)]
A, B = (TASKS[0].kernel(GemmConfig(rows, 64, 32, 2, 2)) for rows in (64, 128))
LEVEL = [1.0] * 11


@pytest.mark.parametrize(
    ("laps", "expected"),
    [
        ([[0.9] * 11, [0.9] * 11], True),
        ([[0.9] * 10 + [5.0], [0.9] * 11], True),
        ([[0.99] * 11, [0.99] * 11], False),  # within the margin
        ([[0.8] * 7 + [1.3] * 4, LEVEL], False),  # noise
        ([[0.5] * 11, [1.01] * 11], False),  # slower on one workload
    ],
)
def test_only_a_gain_beyond_noise_counts(laps, expected):
    assert is_faster({None: [LEVEL, LEVEL], A: laps}, A) == expected


def test_limit_keeps_the_kernel_that_helps_most_and_the_heuristics_own():
    own = TASKS[2].heuristic_kernels[-1]
    gains = dict(zip(TASKS, [{A: 1.3, B: 1.2}, {B: 1.2}, {A: 1.5, own: 1.5}], strict=True))
    assert [list(each) for each in within_limit(gains, 0).values()] == [[], [], [own]]
    assert [list(each) for each in within_limit(gains, 1).values()] == [[B], [B], [own]]
    assert within_limit(gains, 2) == gains


def test_record_that_loses_a_later_race_is_removed(tmp_path):
    task, journal = TASKS[0], Journal(tmp_path, TASKS)
    journal.add_trial(task, A, 0.5)
    for time, expected in ((0.5, A), (1.1, task.baseline)):
        journal.add_race(task, {None: [LEVEL], A: [[time] * 11]})
        write_records(TASKS, Journal(tmp_path, TASKS), 4, settings.tuned_file())
        assert records.choose(*task.calls[0], task.card, task.arch) == expected
