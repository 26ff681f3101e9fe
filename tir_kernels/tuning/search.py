"""One task as MetaSchedule sees it.

A definition depends on its tile sizes, so no single module holds all candidates. The workload is therefore a small
module that names the task, and a trace samples each field of the config and annotates that module with it. Those
decisions make a `Kernel`, which `compiler.emit` gives its one definition and schedule.
"""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.schedule import Trace
from tvm.target import Target

from tir_kernels.specs import Kernel
from tir_kernels.tuning.features import features
from tir_kernels.tuning.journal import Outcome, drop_partial_line
from tir_kernels.tuning.tasks import Task

FAILED = 1e10  # seconds, as MetaSchedule's database marks a failure
WARMUP = 8  # trials before the cost model is trusted
POPULATION = 64

Point = tuple[int, ...]  # a trace's decisions: for each field, an index into its values


def open_database(folder: Path) -> ms.Database:
    paths = [folder / f"database_{name}.json" for name in ("workload", "tuning_record")]
    for path in paths:
        drop_partial_line(path)
    return ms.database.JSONDatabase(*map(str, paths))


class Sampling:
    """Between a task's configs and MetaSchedule's traces."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.values = {name: sorted({getattr(c, name) for c in task.configs}) for name in task.space.values}
        self.kernels = {
            tuple(values.index(getattr(config, name)) for name, values in self.values.items()): task.kernel(config)
            for config in task.configs
        }
        self.points = {kernel: point for point, kernel in self.kernels.items()}
        self.places = range(1, 2 * len(self.values), 2)  # of the sampling instructions in a trace
        self.matrix = np.array(list(self.kernels))
        # Values are drawn as often as valid configs have them, so that few draws are wasted.
        self.odds = [(np.bincount(column) / len(column)).tolist() for column in self.matrix.T]
        self.features = cache(lambda point: np.array([features(self.kernels[point], task.sizes, task.card)], "float64"))

    def module(self, name: str) -> tvm.IRModule:
        """Its identity covers the space, so the database never replays the traces of another."""
        x = te.placeholder((1,), name="x")
        function = te.create_prim_func([x, te.compute((1,), lambda i: x[i], name="y")])
        space = hashlib.sha256(repr(self.task.configs).encode()).hexdigest()[:12]
        return tvm.IRModule({"main": function.with_attr("task", f"{self.task}, {name}, {self.task.key}, {space}")})

    def sample(self, sch: Schedule, point: Point | None = None) -> None:
        block = sch.get_sblock("root")
        for index, (name, values) in enumerate(self.values.items()):
            value = sch.sample_categorical(list(map(int, values)), self.odds[index], point and point[index])
            sch.annotate(block, name, value)

    def point(self, trace: Trace) -> Point:
        instructions = trace.insts
        return tuple(int(trace.get_decision(instructions[index])) for index in self.places)


class Stateless:
    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass


@derived_object
class Fits(ms.postproc.PyPostproc):
    """In place of VerifyGPUCode: the space's rule, and the card's shared memory."""

    _initialize_with_tune_context = Stateless._initialize_with_tune_context

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling

    def clone(self) -> "Fits":
        return Fits(self.sampling)

    def apply(self, sch: Schedule) -> bool:
        return self.sampling.point(sch.trace) in self.sampling.kernels


@derived_object
class MutateFields(ms.mutator.PyMutator):
    """The stock mutators redraw only choices that they know. A tile and its warps must often change together."""

    _initialize_with_tune_context = Stateless._initialize_with_tune_context

    def __init__(self, sampling: Sampling, seed: int) -> None:
        self.sampling, self.seed, self.random = sampling, seed, np.random.default_rng(seed)

    def clone(self) -> "MutateFields":
        return MutateFields(self.sampling, self.seed)

    def apply(self, trace: Trace, _: object) -> Trace | None:
        distances = (self.sampling.matrix != self.sampling.point(trace)).sum(1)
        near = np.flatnonzero((distances > 0) & (distances <= self.random.integers(1, 4)))
        if not len(near):
            return None
        point = self.sampling.matrix[self.random.choice(near)].tolist()
        instructions = trace.insts[: self.sampling.places.stop + 1]  # without the start of postprocessing
        return Trace(instructions, dict(zip(instructions[1::2], point, strict=True)))


@derived_object
class Geometry(ms.feature_extractor.PyFeatureExtractor):
    """In place of PerStoreFeature, to which an mma is no store and a pipeline a mere annotation."""

    def __init__(self, samplings: dict[str, Sampling]) -> None:
        self.samplings = samplings

    def extract_from(self, context: ms.TuneContext, candidates: list[ms.MeasureCandidate]) -> list[tvm.runtime.Tensor]:
        sampling = self.samplings[context.task_name]
        return [tvm.runtime.tensor(sampling.features(sampling.point(each.sch.trace))) for each in candidates]


class Model:
    """XGBoost, for any number of tasks of one space."""

    def __init__(self) -> None:
        self.samplings: dict[str, Sampling] = {}
        self.xgboost = ms.cost_model.XGBModel(
            extractor=Geometry(self.samplings),
            config=ms.cost_model.xgb_model.XGBConfig(max_depth=6, gamma=1e-4, eta=0.3),
            num_warmup_samples=WARMUP,
            early_stopping_rounds=5,
            num_tuning_cores=1,
        )


class Search:
    """Evolutionary search under the model, or with no model MetaSchedule's random search."""

    def __init__(self, task: Task, database: ms.Database, model: Model | None, seed: int = 1) -> None:
        self.task, self.database, self.model, self.sampling = task, database, model, Sampling(task)
        self.asked: dict[Kernel, None] = {}  # in order, whether measured yet or not
        self.known: dict[Kernel, Outcome] = {}
        self.exhausted, self.proposals = False, 0
        space = ms.space_generator.ScheduleFn(
            self.sampling.sample, [], [Fits(self.sampling)], {MutateFields(self.sampling, seed): 1.0}
        )
        strategy = ms.search_strategy.ReplayTrace(max_fail_count=1000)
        if model:
            model.samplings[task.key] = self.sampling
            strategy = ms.search_strategy.EvolutionarySearch(
                population_size=POPULATION,
                init_min_unmeasured=8,
                max_fail_count=50,
                genetic_num_iters=2,
                eps_greedy=0.25,
            )
        module = self.sampling.module(f"{'xgboost' if model else 'random'} {seed}")
        target = Target("llvm" if task.baseline.arch == "cpu" else {"kind": "cuda", "arch": task.baseline.arch})
        # TuneContext's constructor first spends a minute on parsing TVM's stock intrinsics, none of which is used here.
        self.context = _ffi_api.TuneContext(module, target, space, strategy, task.key, 1, seed, lambda *message: None)
        _ffi_api.TuneContextInitialize(self.context)
        self.workload = database.commit_workload(self.context.mod)
        stored = (record for record in database.get_all_tuning_records() if record.workload.same_as(self.workload))
        self.stored = {self.sampling.point(record.trace) for record in stored}

    def admits(self, kernel: Kernel) -> bool:
        return kernel in self.sampling.points

    def learn(self, outcomes: dict[Kernel, Outcome]) -> None:
        """Into the database and the cost model."""
        new = {k: outcome for k, outcome in outcomes.items() if k not in self.known and self.admits(k)}
        self.known |= outcomes
        # The model weighs a sample by its speed, so it would learn nothing from a failure that took for ever.
        slowest = max((each for each in self.known.values() if not isinstance(each, str)), default=FAILED)
        candidates, results = [], []
        for kernel, outcome in new.items():
            self.sampling.sample(sch := Schedule(self.context.mod), point := self.sampling.points[kernel])
            failed = isinstance(outcome, str)
            candidates.append(ms.MeasureCandidate(sch, []))
            results.append(ms.runner.RunnerResult([2 * slowest if failed else outcome], None))
            if point not in self.stored:
                seconds = [FAILED if failed else outcome]
                record = ms.database.TuningRecord(sch.trace, self.workload, seconds, self.context.target, [])
                self.database.commit_tuning_record(record)
        if self.model:
            self.model.xgboost.update(self.context, candidates, results)

    def _draw(self, count: int) -> list[Kernel]:
        """The strategy's favourites in order, then its random picks. It is not told of trials that it did not ask
        for, so it starts afresh each time, from the database, and is asked for enough to leave some that are new.
        """
        count += min(len(self.asked), POPULATION)
        self.context.pre_tuning(count, count, database=self.database, cost_model=self.model and self.model.xgboost)
        candidates = self.context.generate_measure_candidates() or ()
        self.context.post_tuning()
        kernels = (self.sampling.kernels[self.sampling.point(candidate.sch.trace)] for candidate in candidates)
        return [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.asked]

    def propose(self, count: int) -> list[Kernel]:
        """Up to `count` new candidates. Every eighth is a random one."""
        fresh = self._draw(2 * count) or self._draw(POPULATION)
        self.exhausted = not fresh
        picks: list[Kernel] = []
        while fresh and len(picks) < count:
            self.proposals += 1
            picks.append(fresh.pop(0 if self.proposals % 8 else -1))
        self.asked |= dict.fromkeys(picks)
        return picks


def searches_for(tasks: list[Task], database: ms.Database) -> list[Search]:
    models = {space: Model() for space in {task.space for task in tasks}}
    return [Search(task, database, models[task.space]) for task in tasks]


def rivals(task: Task, seed: int) -> list[Search]:
    """XGBoost's search and a random one, neither of which knows anything yet."""
    return [Search(task, ms.database.MemoryDatabase(), model, seed) for model in (Model(), None)]
