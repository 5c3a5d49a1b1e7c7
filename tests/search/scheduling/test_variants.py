"""Variants, inherited weights and continuations, on a synthetic objective in simulated time."""

import heapq
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from lpsearch.blocks import Architecture, Candidate, apply_overrides
from lpsearch.pipelines.data.input_shape import list_smaller_sizes
from lpsearch.pipelines.models.deployment import AS_TRAINED, DeploymentConfig
from lpsearch.pipelines.models.precision import Precision
from lpsearch.search.analysis.pareto import compute_hypervolume, compute_pareto_mask
from lpsearch.search.config.search_space import SearchSpace
from lpsearch.search.scheduling.acquisition import compute_ehvi
from lpsearch.search.scheduling.config import SchedulerConfig
from lpsearch.search.scheduling.inheritance import find_parent
from lpsearch.search.scheduling.sampler import ProposalQueue
from lpsearch.search.scheduling.scheduler import FixedScheduler, Scheduler
from lpsearch.search.scheduling.surrogate import Posterior, SurrogateModel
from lpsearch.search.scheduling.trial_state import (
    CheckpointResult,
    CostEstimate,
    CostResult,
    ProfileTask,
    ScheduledTrial,
    ScoreResult,
    TrainTask,
    TrialState,
    VariantEstimate,
    VariantResult,
)
from lpsearch.search.scheduling.variants import list_front_points

EPOCHS, FP32, INT8 = 27, Precision.FP32, Precision.INT8
SPACE = SearchSpace(
    {
        "backbone": ("plain",),
        "width": (0.25, 0.5, 1.0),
        "neck_width": (16, 48),
        "head": ("anchor", "free"),
        "image_size": (96, 128, 192, 256),
        "min_image_size": (64,),
        "epochs": (EPOCHS,),
    },
    starts=("plain",),
    inherits=True,
    varies_epochs=True,
)


def compute_energy(architecture, size, precision=FP32):
    """In mJ. At the trained size in fp32, it is also the duration of an epoch in seconds."""
    per_pixel = architecture.width + architecture.neck_width / 200
    return (0.1 + per_pixel * (size / 64) ** 2) * (0.4 if precision == INT8 else 1)


def compute_score(architecture, size, epochs):
    capacity = 0.5 + 0.1 * math.log(architecture.width) + architecture.neck_width / 2000
    capacity *= 0.8 if architecture.head == "anchor" else 1
    return capacity * (1 - 40 / size) * epochs / (epochs + 8)


def count_inherited_epochs(trials, trial):
    if trial.parent is None:
        return 0
    parent = trials[trial.parent]
    epochs = parent.candidate.recipe.epochs + count_inherited_epochs(trials, parent)
    return epochs / 2 if trial.choices else epochs  # a new neck has to catch up


def run_task(trials, task, max_energy, precisions):
    trial = trials[task.index]
    architecture, size = trial.candidate.architecture, trial.candidate.architecture.image_size

    def estimate(size, precision, score=0.0):
        energy = compute_energy(architecture, size, precision)
        return VariantEstimate(energy, score, max(energy / max_energy - 1, 0))

    if isinstance(task, ProfileTask):
        costs = {precision: estimate(size, precision) for precision in precisions}
        best, seconds = costs[precisions[-1]], compute_energy(architecture, size)
        cost = CostEstimate(best.energy_mj, seconds, best.constraint_violation, 1.0, costs)
        return CostResult(task.index, cost)
    if isinstance(task, TrainTask):
        epochs = task.target_epoch + count_inherited_epochs(trials, trial)
        is_final = task.target_epoch == trial.candidate.recipe.epochs
        sizes = list_smaller_sizes(size, 64) if is_final else []
        scores = {other: compute_score(architecture, other, epochs) for other in sizes}
        score = compute_score(architecture, size, epochs)
        return ScoreResult(task.index, task.target_epoch, score, None, scores)
    size, precision = task.deployment.input_size or size, task.deployment.precision
    score = trial.size_scores.get(size, trial.final_score) - (0.003 if precision == INT8 else 0)
    return VariantResult(task.index, task.deployment, estimate(size, precision, score))


def run_simulation(
    seconds, worker_count=1, max_energy=math.inf, precisions=(FP32,), trials=(), now=0.0, **options
):
    """Return the trials, the time at which the last training ended, and all tasks."""
    options = {"space": SPACE, "budget_seconds": seconds} | options
    scheduler = Scheduler(trials=trials, **options)
    running, tasks, tie_breaker, trained_at = [], [], itertools.count(), now
    while True:
        while len(running) < worker_count:
            task = scheduler.suggest(seconds - now, worker_count) if now < seconds else None
            if not (task := task or scheduler.suggest_variant()):
                break
            duration = 1.0
            if isinstance(task, TrainTask):
                duration = scheduler.trials[task.index].get_seconds_to(task.target_epoch)
                trained_at = max(trained_at, now + duration)
            heapq.heappush(running, (now + duration, next(tie_breaker), task))
        if not running:
            return scheduler.trials, trained_at, tasks
        now, _, task = heapq.heappop(running)
        tasks.append(task)
        scheduler.on_result(run_task(scheduler.trials, task, max_energy, precisions))
        scheduler.prune()


def get_front(trials):
    points = list_front_points(trials)
    return sorted(itertools.compress(points, compute_pareto_mask(points)))


def get_best_score(trials):
    return get_front(trials)[-1][1]


@settings(max_examples=6)
@given(st.floats(1500, 6000), st.integers(1, 3), st.integers(0, 99))
def test_front_is_measured_and_dense_and_training_meets_the_deadline(seconds, worker_count, seed):
    trials, trained_at, tasks = run_simulation(
        seconds, worker_count, precisions=(FP32, INT8), seed=seed
    )
    assert trained_at <= seconds
    assert len(set(tasks)) == len(tasks)
    measured = {v.point for trial in trials for v in trial.variants.values() if v}
    measured |= {t.variant_estimates[AS_TRAINED].point for t in trials if t.variant_estimates}
    front = get_front(trials)
    for energy, score in front:
        assert any(mj <= energy and other >= score - 0.011 for mj, other in measured)
    assert len(measured & set(front)) >= 8
    assert all(t.parent is None or trials[t.parent].state is TrialState.COMPLETE for t in trials)


def test_architecture_is_not_trained_from_new_weights_at_several_sizes():
    trials, *_ = run_simulation(4000)
    complete = [t for t in trials if t.state is TrialState.COMPLETE and t.parent is None]
    architectures = [replace(t.candidate.architecture, image_size=64) for t in complete]
    assert len(set(architectures)) == len(architectures) > 1


def test_dominated_variants_get_no_task():
    trials, _, tasks = run_simulation(4000, precisions=(FP32, INT8))
    variant_tasks = [task for task in tasks if not isinstance(task, ProfileTask | TrainTask)]
    assert len(variant_tasks) < 0.5 * sum(len(trial.variant_estimates) for trial in trials)
    fp32_tasks = [task for task in variant_tasks if task.deployment.precision == FP32]
    assert len(fp32_tasks) < 0.2 * len(variant_tasks)


def test_model_that_fits_only_in_int8_is_trained():
    trials, *_ = run_simulation(1500, max_energy=1.0, precisions=(FP32, INT8))
    complete = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    assert any(not trial.cost.by_precision[FP32].is_feasible for trial in complete)
    assert max(energy for energy, _ in get_front(trials)) <= 1.0


def test_infeasible_starting_point_is_trained_at_the_largest_size_that_fits():
    trials, _, tasks = run_simulation(1500, max_energy=6)
    first = trials[next(task.index for task in tasks if isinstance(task, TrainTask))]
    assert first.choices == SPACE.get_starting_points()[0] | {"image_size": 128}
    assert all(trial.energy_mj <= 6 for trial in trials if trial.is_admitted)


def test_longer_budget_continues_the_best_trial_of_a_finished_study():
    trials, seconds, _ = run_simulation(2000)
    extended, _, tasks = run_simulation(3000, trials=trials, now=seconds)
    continuation = extended[next(task.index for task in tasks if isinstance(task, TrainTask))]
    assert not continuation.choices
    assert trials[continuation.parent].final_score == get_best_score(trials)
    assert get_best_score(extended) > get_best_score(trials)


def test_fixed_epochs_apply_to_inherited_trials_and_prevent_continuations():
    trials, *_ = run_simulation(4000, space=replace(SPACE, varies_epochs=False))
    assert {trial.candidate.recipe.epochs for trial in trials} == {EPOCHS}
    assert all(trial.choices for trial in trials)
    assert any(trial.parent is not None and trial.is_admitted for trial in trials)


def test_continuations_count_towards_the_trial_limit():
    trials, *_ = run_simulation(4000, max_trial_count=3)
    assert sum(trial.is_admitted for trial in trials) == 3


def test_failed_variant_is_replaced_by_its_fp32_twin():
    scheduler = FixedScheduler()
    choices = SPACE.get_starting_points()[0]
    scheduler.add_trial(apply_overrides(Candidate(), choices), choices)
    for task in ProfileTask(0, Candidate()), TrainTask(0, EPOCHS):
        scheduler.on_result(run_task(scheduler.trials, task, math.inf, (FP32, INT8)))
    while task := scheduler.suggest_variant():
        result = run_task(scheduler.trials, task, math.inf, (FP32, INT8))
        has_failed = task.deployment.precision == INT8
        scheduler.on_result(VariantResult(0, task.deployment) if has_failed else result)
    [trial] = scheduler.trials
    assert all(trial.variants[DeploymentConfig(size)] for size in trial.size_scores)
    assert len(get_front([trial])) == len(trial.size_scores) + 1


def test_parent_has_the_same_backbone_at_no_smaller_depth_and_the_best_score():
    def make_trial(score, **changes):
        candidate = Candidate(Architecture(**{"backbone": "resnet18"} | changes))
        return ScheduledTrial(candidate, {}, scores={candidate.recipe.epochs: score})

    full, shallow = make_trial(0.3), make_trial(0.4, depth=0.5)
    trials = [full, shallow, make_trial(0.5, backbone="deep"), make_trial(0.5, pretrained=True)]
    assert find_parent(Architecture("resnet18", neck="dw"), trials) is full
    assert find_parent(Architecture("resnet18", depth=0.5), trials) is shallow
    assert find_parent(Architecture("resnet18", depth=0.5), [full]) is full
    assert find_parent(Architecture("deep", width=0.5), trials) is None


@given(st.integers(0, 999))
def test_ehvi_of_a_certain_curve_is_its_hypervolume_improvement(seed):
    rng = np.random.default_rng(seed)
    energies, scores = np.sort(rng.uniform(1, 9, 5)), np.sort(rng.uniform(0.1, 0.9, 5))
    others = [(10.0, 0.05), *zip(rng.uniform(1, 9, 4), rng.uniform(0.1, 0.9, 4), strict=True)]
    curves = np.log(energies / energies[-1])[None], np.log(scores / scores[-1])[None]
    ones = np.ones(1)
    posterior = Posterior(energies[-1:], ones, ones, np.log(scores[-1:]), 0 * ones, 0, *curves)
    combined = [*others, *zip(energies, scores, strict=True)]
    expected = compute_hypervolume(combined, 20) - compute_hypervolume(others, 20)
    assert compute_ehvi(posterior, others) == pytest.approx([expected])


def test_surrogate_predicts_a_smaller_trial_from_the_variants_of_a_larger_one():
    trials, *_ = run_simulation(2000, max_trial_count=1)
    choices = trials[0].choices | {"image_size": 96}
    smaller = ScheduledTrial(apply_overrides(Candidate(), choices), choices)
    posterior = SurrogateModel(SPACE, trials[:1]).predict([smaller])
    assert posterior.get_scores() == pytest.approx([trials[0].size_scores[96]], abs=0.01)


def test_complete_trial_is_proposed_for_fine_tuning_at_each_smaller_size():
    trials, *_ = run_simulation(2000, max_trial_count=1)
    space = replace(SPACE, starts=())
    queue = ProposalQueue(space, trials[:1], 0, SchedulerConfig(draws_per_proposal=0))
    expected = [trials[0].choices | {"image_size": size} for size in (96, 128, 192)]
    assert [draw.choices for draw in queue.get_proposals(1e4, 1, 9)] == expected


def test_resumed_continuation_is_not_started_twice():
    trials, *_ = run_simulation(2000, max_trial_count=1)
    interrupted = FixedScheduler(trials)
    index = interrupted.add_trial(trials[0].candidate, {}, parent=0)
    for result in CostResult(index, trials[0].cost), CheckpointResult(index, 1):
        interrupted.on_result(result)
    scheduler = Scheduler(SPACE, interrupted.trials, budget_seconds=4000)
    assert scheduler.suggest(1000, 2) == TrainTask(index, EPOCHS)
    scheduler.suggest(1000, 2)
    assert [trial.index for trial in scheduler.trials if not trial.choices] == [index]


def test_smaller_input_size_does_not_reduce_a_parameter_violation():
    assert VariantEstimate(4.0, 0.3, 0.5).rescale(0.25, 0.2).is_feasible
    assert not VariantEstimate(4.0, 0.3, 0.5, fixed_violation=0.5).rescale(0.25, 0.2).is_feasible
