"""The scheduler, on synthetic learning curves in simulated time."""

import heapq
import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpsearch.blocks import Candidate, apply_overrides
from lpsearch.search.analysis.pareto import compute_pareto_mask
from lpsearch.search.config.search_space import SearchSpace
from lpsearch.search.scheduling.config import SchedulerConfig
from lpsearch.search.scheduling.scheduler import FixedScheduler, Scheduler
from lpsearch.search.scheduling.trial_state import (
    CheckpointResult,
    CostEstimate,
    CostResult,
    FailureResult,
    ProfileTask,
    ProgressResult,
    ScoreResult,
    TrainTask,
    TrialState,
)

EPOCHS = 27
SPACE = SearchSpace(
    {
        "backbone": ("plain",),
        "head": ("anchor", "free"),
        "neck": ("c3", "light"),
        "width": (0.25, 0.5, 1.0),
        "image_size": (64, 128, 256),
        "epochs": (EPOCHS,),
    },
    starts=("plain",),
)


def compute_energy(choices):
    """The energy in mJ, which is also the duration of an epoch in seconds."""
    neck_factor = 1.5 if choices["neck"] == "c3" else 1
    return choices["width"] * (choices["image_size"] / 64) ** 2 * neck_factor


def compute_score(choices, epoch=EPOCHS):
    final = 0.1 + 0.08 * math.log(4 * choices["width"]) + 0.1 * math.log(choices["image_size"] / 64)
    penalty_count = (choices["head"] == "anchor") + (choices["neck"] == "c3")
    return final * 0.75**penalty_count * (epoch / EPOCHS) ** 0.5


ALL_POINTS = [
    dict(zip(SPACE.axes, v, strict=True)) for v in itertools.product(*SPACE.axes.values())
]
EXHAUSTIVE_SECONDS = EPOCHS * sum(map(compute_energy, ALL_POINTS))


def run_simulation(
    seconds=math.inf,
    worker_count=1,
    max_energy=math.inf,
    trials=(),
    now=0.0,
    profiling_seconds=0.0,
    space=SPACE,
    should_fail=lambda task, choices: False,
    **options,
):
    """Return the trials, the time at the end, and the training tasks that succeeded."""
    scheduler = Scheduler(space, trials, **options)
    running, train_tasks, tie_breaker = [], [], itertools.count()
    while True:
        while len(running) < worker_count and now < seconds:
            if not (task := scheduler.suggest(seconds - now, worker_count)):
                break
            duration = profiling_seconds
            if isinstance(task, TrainTask):
                duration = scheduler.trials[task.index].get_seconds_to(task.target_epoch)
            heapq.heappush(running, (now + duration, next(tie_breaker), task))
        if not running:
            return scheduler.trials, now, train_tasks
        now, _, task = heapq.heappop(running)
        choices = scheduler.trials[task.index].choices
        energy = compute_energy(choices)
        if should_fail(task, choices):
            scheduler.on_result(FailureResult(task.index))
        elif isinstance(task, TrainTask):
            train_tasks.append(task)
            score = compute_score(choices, task.target_epoch)
            scheduler.on_result(ScoreResult(task.index, task.target_epoch, score, energy))
            scheduler.prune()
        else:
            cost = CostEstimate(energy, energy, max(energy / max_energy - 1, 0), profiling_seconds)
            scheduler.on_result(CostResult(task.index, cost))


def compute_front(choices):
    points = [(compute_energy(point), compute_score(point)) for point in choices]
    return set(itertools.compress(points, compute_pareto_mask(points)))


def list_complete_choices(trials):
    return [trial.choices for trial in trials if trial.state is TrialState.COMPLETE]


def add_point(scheduler, choices, is_fixed=False):
    return scheduler.add_trial(apply_overrides(Candidate(), choices), choices, is_fixed)


def test_scheduler_finds_whole_front_in_half_of_exhaustive_time():
    trials, seconds, _ = run_simulation(max_trial_count=100)
    assert compute_front(list_complete_choices(trials)) == compute_front(ALL_POINTS)
    assert seconds < 0.5 * EXHAUSTIVE_SECONDS


@settings(max_examples=6)
@given(st.floats(0.05, 0.5), st.integers(1, 4), st.integers(0, 99))
def test_scheduler_meets_deadline_with_complete_trial_and_no_duplicate_task(
    fraction, worker_count, seed
):
    budget = fraction * EXHAUSTIVE_SECONDS / worker_count
    trials, seconds, tasks = run_simulation(budget, worker_count, seed=seed)
    assert 0.5 * budget < seconds <= budget
    assert list_complete_choices(trials)
    assert len(set(tasks)) == len(tasks)
    assert len({trial.candidate for trial in trials}) == len(trials)


@pytest.mark.parametrize("seconds", [600, 700, 800])
def test_most_accurate_trial_completes_before_deadline(seconds):
    trials, *_ = run_simulation(seconds)
    assert max(ALL_POINTS, key=compute_score) in list_complete_choices(trials)


@pytest.mark.parametrize("worker_count", [1, 4])
def test_max_trial_count_counts_trials_that_started_training(worker_count):
    trials, _, tasks = run_simulation(worker_count=worker_count, max_trial_count=5)
    assert len({task.index for task in tasks}) == 5
    assert list_complete_choices(trials)


def test_infeasible_trial_is_profiled_but_not_trained():
    trials, _, tasks = run_simulation(max_trial_count=6, max_energy=1)
    assert {trial.state for trial in trials if trial.energy_mj > 1} == {TrialState.INFEASIBLE}
    assert {trials[task.index].energy_mj <= 1 for task in tasks} == {True}


def test_proposing_stops_early_if_all_violations_are_severe():
    trials, _, tasks = run_simulation(max_trial_count=6, max_energy=0.01)
    assert not tasks
    assert len(trials) <= 12
    assert min(trial.energy_mj for trial in trials) == min(map(compute_energy, ALL_POINTS))


def test_pruned_trials_lose_their_checkpoints():
    trials, *_ = run_simulation(max_trial_count=100)
    incomplete = [trial for trial in trials if trial.state is not TrialState.COMPLETE]
    assert {(trial.state, trial.epochs_done) for trial in incomplete} == {(TrialState.PRUNED, 0)}


def test_surplus_time_completes_pruned_trials():
    trials, *_ = run_simulation(3 * EXHAUSTIVE_SECONDS)
    assert len(list_complete_choices(trials)) == len(ALL_POINTS)


def test_larger_budget_extends_study_without_repeating_tasks():
    budget = 0.1 * EXHAUSTIVE_SECONDS
    trials, now, first = run_simulation(budget)
    *_, second = run_simulation(3 * budget, trials=trials, now=now)
    assert {task.index for task in second} - {task.index for task in first}
    assert not set(first) & set(second)


def test_fixed_trials_get_full_schedule_in_order():
    scheduler = FixedScheduler()
    indices = [add_point(scheduler, choices, is_fixed=True) for choices in ALL_POINTS[:4]]
    *_, tasks = run_simulation(trials=scheduler.trials, max_trial_count=4)
    assert tasks == [TrainTask(index, EPOCHS) for index in indices]


def test_budget_for_one_trial_completes_one_trial():
    trials, seconds, _ = run_simulation(8.5, max_energy=0.3, profiling_seconds=0.05)
    assert len(list_complete_choices(trials)) == 1
    assert seconds <= 8.5


def test_slow_first_rung_does_not_end_a_study_that_has_no_complete_trial():
    scheduler = Scheduler(SPACE, max_trial_count=1)
    scheduler.on_result(CostResult(scheduler.suggest(60).index, CostEstimate(1, 1, 0, 0)))
    first = scheduler.suggest(60)
    scheduler.on_result(ScoreResult(first.index, first.target_epoch, 0.1, epoch_seconds=4))
    assert not scheduler.trials[first.index].can_finish_in(48)
    assert scheduler.suggest(48, worker_count=2) == TrainTask(first.index, EPOCHS // 3)
    assert scheduler.suggest(48, worker_count=2) is None


def test_profiling_may_consume_whole_budget():
    trials, _, tasks = run_simulation(10, max_energy=0.2, profiling_seconds=2)
    assert (len(trials), tasks) == (5, [])


def test_many_workers_continue_after_infeasible_first_batch():
    *_, tasks = run_simulation(worker_count=12, max_trial_count=12, max_energy=0.25)
    assert tasks


@pytest.mark.parametrize("failing_task", [ProfileTask, TrainTask])
@pytest.mark.slow
def test_scheduler_avoids_choice_that_always_fails(failing_task):
    axes = {"attention": ("none", "se", "cbam"), "sppf": (False, True), "loss": ("ciou", "wiou")}
    trials, *_ = run_simulation(
        EXHAUSTIVE_SECONDS / 4,
        profiling_seconds=1,
        space=SearchSpace(SPACE.axes | axes, SPACE.starts),
        should_fail=lambda task, choices: (
            isinstance(task, failing_task) and choices["attention"] == "se"
        ),
    )
    attempted = [trial for trial in trials if trial.is_admitted or failing_task is ProfileTask]
    assert 0 < sum(trial.has_failed for trial in attempted) < len(attempted) / 4  # 1/3 have "se"
    assert len(list_complete_choices(trials)) > 5


def test_scheduler_prefers_profiling_over_training_prunable_trial():
    scheduler = Scheduler(SearchSpace(SPACE.axes | {"image_size": (64,)}, ("plain",)))
    stored = (EPOCHS, {"width": 0.25}), (EPOCHS, {"width": 0.5}), (9, {"head": "anchor"})
    for epoch, changes in stored:
        index = add_point(scheduler, point := ALL_POINTS[-1] | {"image_size": 64} | changes)
        energy, score = compute_energy(point), compute_score(point, epoch)
        cost = CostEstimate(energy, energy, profiling_seconds=EXHAUSTIVE_SECONDS)
        scheduler.on_result(CostResult(index, cost))
        scheduler.on_result(ScoreResult(index, epoch, score if epoch == EPOCHS else 0.01 * score))
        scheduler.on_result(CheckpointResult(index, epoch))
    starting_point = scheduler.suggest(1000)
    scheduler.on_result(CostResult(starting_point.index, CostEstimate(1, 1, 1)))
    assert isinstance(scheduler.suggest(1000), ProfileTask)


def test_trial_passes_through_states_and_earlier_snapshots_do_not_change():
    scheduler, snapshots = Scheduler(SPACE, max_trial_count=1), []
    for result in CostResult(0, CostEstimate(1, 1)), ProgressResult(0, 1.5), ScoreResult(0, 3, 0.1):
        if not isinstance(result, ScoreResult):
            scheduler.suggest(math.inf)
            snapshots.append(scheduler.trials[0])
        scheduler.on_result(result)
        snapshots.append(scheduler.trials[0])
    assert [(trial.state, trial.epochs_done, trial.scores) for trial in snapshots] == [
        (TrialState.RUNNING, 0, {}),
        (TrialState.PROFILED, 0, {}),
        (TrialState.RUNNING, 0, {}),
        (TrialState.RUNNING, 1.5, {}),
        (TrialState.PAUSED, 3, {3: 0.1}),
    ]


def test_config_sets_rungs():
    *_, tasks = run_simulation(
        max_trial_count=1, config=SchedulerConfig(rung_count=2, reduction_factor=5)
    )
    assert [task.target_epoch for task in tasks] == [5, EPOCHS]
