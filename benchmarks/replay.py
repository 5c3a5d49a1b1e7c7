"""Replays learning curves through lpsearch's scheduler, in simulated time.

The curves are those that `grid.py` recorded, or `synthetic` ones for a large space.

python benchmarks/replay.py highway [--cases ...]
python benchmarks/replay.py synthetic
"""

import argparse
import bisect
import functools
import itertools
import math
import random
import statistics
import sys
import warnings
from typing import NamedTuple

import figures
import grid
import numpy as np
import optuna
from optuna import samplers
from scipy import stats

from lpsearch.search.analysis.pareto import Point, compute_hypervolume, compute_pareto_mask
from lpsearch.search.config.search_space import WIDE, SearchSpace
from lpsearch.search.scheduling.config import DEFAULT_CONFIG, SchedulerConfig
from lpsearch.search.scheduling.sampler import build_distribution
from lpsearch.search.scheduling.scheduler import Scheduler
from lpsearch.search.scheduling.trial_state import (
    CostEstimate,
    CostResult,
    ProfileTask,
    ScoreResult,
    TrialState,
)

SEEDS, SYNTHETIC_SEEDS = range(30), range(16)  # a synthetic replay takes 20 times as long
GOALS = 0.95, 0.98  # fractions of the best possible hypervolume
BUDGET_STEP = 1.03
MAX_REPEAT_COUNT = 8  # in a row, after which an Optuna sampler is given an unseen candidate
SAMPLERS = {
    "random": samplers.RandomSampler,
    "tpe": samplers.TPESampler,
    "nsga2": functools.partial(samplers.NSGAIISampler, population_size=10),  # 50 would be random
    "gp": functools.partial(samplers.GPSampler, deterministic_objective=True),
}
UNIFORM_DRAWS = SchedulerConfig(random_startup_count=sys.maxsize)  # TPE never takes over
# The budget at which TPE and uniform draws are compared, in full trainings of average duration.
SAMPLER_BUDGETS = {"highway": 6, "bccd": 6, "synthetic": 8}


class Run(NamedTuple):
    """The outcome of training one candidate."""

    energy_mj: float
    train_s: float
    profiling_s: float
    scores: dict[int, float]  # mAP50-95 by epoch

    @property
    def point(self) -> Point:
        return self.energy_mj, self.scores[max(self.scores)]


class RecordedGrid:
    def __init__(self, name: str) -> None:
        self.space, rows = grid.get_space(name), grid.load_rows(name)
        assert len(rows) == self.space.size, "grid.py has not finished"
        self.choices = [row["choices"] for row in rows]
        curves = [{int(epoch): score for epoch, score in row["curve"].items()} for row in rows]
        self.runs = [
            Run(row["energy_mj"], row["train_s"], row["profiling_s"], curve)
            for row, curve in zip(rows, curves, strict=True)
        ]
        self.points = [run.point for run in self.runs]
        self.mean_train_s = statistics.mean(run.train_s for run in self.runs)

    def get_run(self, choices: dict) -> Run:
        return self.runs[self.choices.index(choices)]


class SyntheticGrid:
    """An analytic objective on 129,600 candidates. `seed` draws its coefficients.

    Log energy is additive over the axes. The score saturates with energy, times random main
    effects, pairwise interactions and noise. Each backbone has its own rate of convergence.
    """

    EPOCHS = 27
    space = SearchSpace(
        {key: axis for key, axis in WIDE.axes.items() if key not in ("pretrained", "depth")}
        | {"backbone": ("csp", "shuffle", "shuffle-one-stem", "plain", "deep")}
        | {"image_size": (96, 128, 192, 256), "epochs": (EPOCHS,)},
        starts=("deep",),
    )

    def __init__(self, seed: int) -> None:
        rng, axes = np.random.default_rng(seed), self.space.axes
        shape = [len(axis) for axis in axes.values()]

        def draw_effect(std: float, *dimensions: int) -> np.ndarray:
            return rng.normal(0, std, [n if d in dimensions else 1 for d, n in enumerate(shape)])

        index = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
        exponents = {"image_size": 2, "width": 1, "neck_width": 0.5, "finest_stride": -0.5}
        log_size = sum(power * np.log(axes[key])[index[key]] for key, power in exponents.items())
        log_size = log_size - log_size.mean()
        varying = [dimension for dimension, length in enumerate(shape) if length > 1]
        self._energy = np.exp(log_size + sum(draw_effect(0.15, d) for d in varying))
        effects = sum(draw_effect(0.08, d) for d in varying) + draw_effect(0.02, *varying)
        effects += sum(draw_effect(0.02, *pair) for pair in itertools.combinations(varying, 2))
        self._score = (0.4 / (1 + np.exp(-log_size - 1)) * np.exp(effects)).clip(max=1)
        self._growth = 0.6 + draw_effect(0.15, 0) + draw_effect(0.05, *varying)
        self._train_s = 100 * (0.5 + 0.5 * self._energy)
        self.mean_train_s = self._train_s.mean()
        self.points = list(zip(self._energy.flat, self._score.flat, strict=True))

    def get_run(self, choices: dict) -> Run:
        at = tuple(axis.index(choices[key]) for key, axis in self.space.axes.items())
        rungs = DEFAULT_CONFIG.get_rungs(self.EPOCHS)
        scores = {e: self._score[at] * (e / self.EPOCHS) ** self._growth[at] for e in rungs}
        return Run(self._energy[at], self._train_s[at], 2.0, scores)


type Grid = RecordedGrid | SyntheticGrid


@functools.lru_cache(1)
def compute_reference(table: Grid) -> tuple[float, float]:
    """Return the reference energy, and the hypervolume of all candidates."""
    max_energy = max(energy for energy, _ in table.points)
    return max_energy, compute_hypervolume(table.points, max_energy)


def compute_hypervolume_fraction(table: Grid, runs: list[Run]) -> float:
    max_energy, best = compute_reference(table)
    return compute_hypervolume([run.point for run in runs], max_energy) / best


def replay_scheduler(
    table: Grid, seed: int, seconds: float, config: SchedulerConfig = DEFAULT_CONFIG
) -> float:
    """Return the hypervolume fraction that one worker reaches in `seconds`, profiling included."""
    scheduler = Scheduler(table.space, seed=seed, config=config)
    while seconds > 0 and (task := scheduler.suggest(seconds)):
        trial = scheduler.trials[task.index]
        run = table.get_run(trial.choices)
        if isinstance(task, ProfileTask):
            seconds -= run.profiling_s
            cost = CostEstimate(run.energy_mj, run.train_s / table.space.epochs, 0, run.profiling_s)
            scheduler.on_result(CostResult(task.index, cost))
        else:
            seconds -= trial.get_seconds_to(epoch := task.target_epoch)
            scheduler.on_result(ScoreResult(task.index, epoch, run.scores[epoch]))
            scheduler.prune()
    complete = [trial for trial in scheduler.trials if trial.state is TrialState.COMPLETE]
    return compute_hypervolume_fraction(table, [table.get_run(t.choices) for t in complete])


def measure_scheduler(name: str) -> dict:
    """Find the smallest budget at which the median seed reaches each goal."""
    table = RecordedGrid(name)
    total_s = sum(run.train_s for run in table.runs)
    budgets = [round(total_s / BUDGET_STEP**step) for step in range(130, -15, -1)]

    @functools.cache
    def compute_median(seconds: int) -> float:
        return statistics.median(replay_scheduler(table, seed, seconds) for seed in SEEDS)

    indices = {goal: bisect.bisect_left(budgets, goal, key=compute_median) for goal in GOALS}
    return {f"seconds_to_{goal:.0%}": budgets[index] for goal, index in indices.items()}


def compare_draws(name: str) -> dict:
    """Compare the scheduler with TPE and with uniform draws, paired by seed."""
    fractions = {"tpe": [], "uniform": []}
    for seed in SYNTHETIC_SEEDS if name == "synthetic" else SEEDS:
        table = SyntheticGrid(seed) if name == "synthetic" else RecordedGrid(name)
        seconds = SAMPLER_BUDGETS[name] * table.mean_train_s
        fractions["tpe"].append(replay_scheduler(table, seed, seconds))
        fractions["uniform"].append(replay_scheduler(table, seed, seconds, UNIFORM_DRAWS))
    differences = np.subtract(fractions["tpe"], fractions["uniform"]).tolist()
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return {
        "seeds": len(differences),
        "full_trainings": SAMPLER_BUDGETS[name],
        **{key: round(float(np.mean(values)), 4) for key, values in fractions.items()},
        "difference": round(statistics.mean(differences), 4),
        "margin_95%": round(float(margin), 4),
        "seeds_that_differ": sum(map(bool, differences)),
    }


def replay_optuna(table: RecordedGrid, sampler: samplers.BaseSampler, seed: int) -> dict:
    """Return the seconds of full training until each goal. A repeated candidate costs nothing."""
    axes, rng = table.space.axes, random.Random(seed)
    distributions = {key: build_distribution(axis) for key, axis in axes.items()}
    study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
    complete, seconds_to, repeat_count = [], {}, 0
    while len(seconds_to) < len(GOALS):
        if repeat_count >= MAX_REPEAT_COUNT:
            unseen = rng.choice([c for c in table.choices if table.get_run(c) not in complete])
            study.enqueue_trial({key: axes[key].index(value) for key, value in unseen.items()})
        trial = study.ask(distributions)
        run = table.get_run({key: axes[key][index] for key, index in trial.params.items()})
        study.tell(trial, [math.log(run.energy_mj), run.point[1]])
        repeat_count = repeat_count + 1 if run in complete else 0
        if not repeat_count:
            complete.append(run)
        for goal in GOALS:
            if compute_hypervolume_fraction(table, complete) >= goal:
                seconds_to.setdefault(goal, sum(run.train_s for run in complete))
    return seconds_to


def measure_optuna(name: str, sampler_name: str) -> dict:
    table = RecordedGrid(name)
    runs = [replay_optuna(table, SAMPLERS[sampler_name](seed=seed), seed) for seed in SEEDS]
    return {f"seconds_to_{g:.0%}": round(statistics.median(r[g] for r in runs)) for g in GOALS}


def measure_rungs(name: str) -> dict:
    """Measure how well the score at each early rung predicts the final score."""
    table = RecordedGrid(name)
    finals = np.array([score for _, score in table.points])
    pretrained = np.array([c["backbone"].startswith(("mobile", "resnet")) for c in table.choices])
    result = {"candidates": len(finals), "train_s": round(sum(run.train_s for run in table.runs))}
    for rung in DEFAULT_CONFIG.get_rungs(table.space.epochs)[:-1]:
        scores = np.array([run.scores[rung] for run in table.runs])
        result[f"epoch {rung}"] = {
            "kendall_tau": round(stats.kendalltau(scores, finals)[0], 2),
            "fraction_of_final_pretrained": round(np.median((scores / finals)[pretrained]), 2),
            "fraction_of_final_from_scratch": round(np.median((scores / finals)[~pretrained]), 2),
        }
    return result | {"on_front": sum(compute_pareto_mask(table.points))}


if __name__ == "__main__":
    cases = {"rungs": measure_rungs, "lpsearch": measure_scheduler, "sampler": compare_draws}
    cases |= {name: functools.partial(measure_optuna, sampler_name=name) for name in SAMPLERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", choices=SAMPLER_BUDGETS)
    parser.add_argument("--cases", nargs="+", choices=cases, help="default: all that apply")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    for case in arguments.cases or (["sampler"] if arguments.grid == "synthetic" else cases):
        figures.record(f"replay-{arguments.grid}", case, cases[case](arguments.grid))
