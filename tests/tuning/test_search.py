"""MetaSchedule on an A100's space, against a made-up time whose best is known."""

from dataclasses import replace

import numpy as np
import pytest

from tir_kernels.specs import CARDS, Attention, AttentionBackward, Gemm, QuantizedMatmul
from tir_kernels.tuning import search
from tir_kernels.tuning.features import features
from tir_kernels.tuning.tasks import tasks_for

CALLS = [
    (Gemm("float16"), (1, 1024, 1024, 1024)),
    (QuantizedMatmul("float16"), (1, 16, 4096, 4096)),
    (Attention("float16", 128, 128), (4, 16, 16, 4096, 4096)),
    (Attention("float16", 128, 128, "cache"), (1, 32, 8, 1, 8192)),
    (AttentionBackward("float16"), (4, 16, 16, 4096, 4096)),
]


def task_for(call, card="A100", arch="sm_80"):
    (task,), _ = tasks_for([call], CARDS[card], arch)
    return task


def seconds(kernel):
    config = kernel.config
    return 1e-5 * (1 + 40 / config.rows + 40 / config.cols) * (1 + 0.2 * abs(config.stages - 3)) * (1 + config.split)


@pytest.mark.parametrize(("card", "arch"), [("L4", "sm_80"), ("H100", "sm_90a")])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_space_fits_the_card_and_its_features_tell_candidates_apart(call, card, arch):
    task = task_for(call, card, arch)
    assert task.configs[0] == task.baseline.config and len(task.configs) >= 8
    assert max(config.shared_bytes(call[0]) for config in task.configs) <= CARDS[card].shared_bytes
    rows = {tuple(features(task.kernel(config), task.sizes, task.card)) for config in task.configs}
    assert len(rows) == len(task.configs) and np.isfinite(list(rows)).all()


def test_xgboost_proposes_better_candidates_than_chance():
    np.random.seed(0)
    task, means = task_for(CALLS[0]), []
    for each in search.rivals(task, seed=1):
        for _ in range(5):
            each.learn({kernel: seconds(kernel) for kernel in each.propose(8)})
        assert len(each.known) == 40 and {kernel.config for kernel in each.known} <= set(task.configs)
        means.append(np.mean(list(each.known.values())[-16:]))
    assert means[0] < 0.8 * means[1]


def test_database_keeps_each_trial_once_as_sampling_decisions_and_survives_a_kill(tmp_path):
    task = task_for(CALLS[3])
    outcomes = {task.baseline: 2e-5, task.kernel(task.configs[1]): "wrong: by far"}
    search.searches_for([task], search.open_database(tmp_path))[0].learn(outcomes)
    with (tmp_path / "database_tuning_record.json").open("a") as file:
        file.write("[0,[[[")
    (again,) = search.searches_for([task], database := search.open_database(tmp_path))
    again.learn(outcomes)
    (best,) = database.get_top_k(again.workload, 5)
    assert len(database) == 2 and again.sampling.kernels[again.sampling.point(best.trace)] == task.baseline
    assert str(best.trace).count("sample_categorical") == len(task.space.values)


def test_small_space_is_exhausted_without_repeats():
    task = task_for(CALLS[3])
    each, seen = search.rivals(task, seed=1)[0], []
    while proposed := each.propose(16):
        seen += proposed
    assert sorted(map(str, seen)) == sorted(str(task.kernel(config)) for config in task.configs)


def test_calls_of_one_bucket_make_one_task_and_others_say_why_they_make_none():
    spec, dropout = Gemm("float16"), replace(CALLS[2][0], dropout=True)
    calls = [(spec, (1, m, 64, 64)) for m in (100, 128, 129, 0)] + [(dropout, CALLS[2][1])]
    tasks, skipped = tasks_for(calls, CARDS["A100"], "sm_80")
    assert [len(task.calls) for task in tasks] == [2, 1]
    assert list(skipped) == calls[3:]
