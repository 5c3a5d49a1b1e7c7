"""The schedulers, which suggest tasks and are the only code that changes a trial's state."""

import math
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...blocks.config import Candidate, Choices
from ..config.search_space import SearchSpace
from . import trial_state
from .acquisition import compute_ehvi, compute_promising_mask
from .config import DEFAULT_CONFIG, SchedulerConfig
from .inheritance import (
    find_parent,
    get_backbone_key,
    rank_front_trials,
    select_continuation,
    set_epochs,
)
from .surrogate import SurrogateModel
from .trial_state import (
    ProfileTask,
    ScheduledTrial,
    Task,
    TaskResult,
    TrainTask,
    Trials,
    TrialState,
    VariantTask,
)
from .variants import find_next_variant, list_front_points

MIN_EHVI = 1e-12  # breaks ties among trials without any expected improvement by their duration
TRAINABLE_STATES = TrialState.PROFILED, TrialState.PAUSED, TrialState.PRUNED


class FixedScheduler:
    """Runs given `trials` in order, such as an ablation's rows. It proposes and prunes nothing.

    Call `suggest` for each idle worker, and `on_result` with the outcome of each task.
    """

    def __init__(
        self, trials: Iterable[ScheduledTrial] = (), config: SchedulerConfig = DEFAULT_CONFIG
    ) -> None:
        self._trials, self._config = list(trials), config

    @property
    def trials(self) -> Trials:
        """The current snapshot of each trial, by its index."""
        return self._trials

    def add_trial(
        self,
        candidate: Candidate,
        choices: Choices,
        is_fixed: bool = False,
        parent: int | None = None,
    ) -> int:
        """Add `candidate` as a proposed trial, and return its index. See `ScheduledTrial`."""
        index = len(self._trials)
        self._trials.append(ScheduledTrial(candidate, choices, index, is_fixed, parent=parent))
        return index

    def suggest(self, seconds_left: float, worker_count: int = 1) -> Task | None:
        """Return the next task, and mark its trial as running.

        Args:
            seconds_left: Wall time until all training must end, or `math.inf`.
            worker_count: Number of tasks that can run at once.

        Returns:
            None if there is nothing to do, at least until the next result.
        """
        for trial in self._trials:  # fixed trials, and those that an earlier run interrupted
            if trial.is_admitted and trial.state is TrialState.PROPOSED:
                return self._start_profiling(trial.index)
            epoch = trial.candidate.recipe.epochs if trial.is_fixed else trial.target_epoch
            if trial.is_admitted and trial.state in TRAINABLE_STATES and epoch not in trial.scores:
                return self._start_training(trial.index, epoch)
        return self.suggest_variant()

    def suggest_variant(self) -> VariantTask | None:
        """Return the next task that needs no training, or None."""
        if task := find_next_variant(self._trials, self._config.min_variant_gain):
            self._update_trial(
                task.index, variants={**self._trials[task.index].variants, task.deployment: None}
            )
        return task

    def on_result(self, result: TaskResult) -> None:
        """Apply `result` to its trial, whether it is new or replayed from a stored record."""
        trial = self._trials[index := result.index]
        match result:
            case trial_state.CostResult(_, cost):
                self._update_trial(index, cost=cost)
            case trial_state.ScoreResult(_, epoch, score, epoch_seconds, size_scores):
                cost = trial.cost
                if cost and epoch_seconds is not None:
                    cost = replace(cost, epoch_seconds=epoch_seconds)
                scores = {**trial.scores, epoch: score}
                self._update_trial(
                    index, cost=cost, scores=scores, epochs_done=epoch, size_scores=size_scores
                )
            case trial_state.VariantResult(_, deployment, estimate):
                self._update_trial(index, variants={**trial.variants, deployment: estimate})
            case trial_state.ProgressResult(_, epochs_done):
                self._update_trial(
                    index, trial.state, epochs_done=max(trial.epochs_done, epochs_done)
                )
            case trial_state.CheckpointResult(_, epochs_done):
                target_epoch = self._infer_target_epoch(trial, epochs_done)
                self._update_trial(index, epochs_done=epochs_done, target_epoch=target_epoch)
            case trial_state.FailureResult():
                self._update_trial(index, TrialState.FAILED)

    def prune(self) -> list[int]:
        """Prune unpromising trials. Return their indices, whose checkpoints are to be deleted."""
        return []

    def _start_profiling(self, index: int) -> ProfileTask:
        self._update_trial(index, TrialState.RUNNING)
        return ProfileTask(index, self._trials[index].candidate)

    def _start_training(self, index: int, target_epoch: int) -> TrainTask:
        self._update_trial(index, TrialState.RUNNING, target_epoch=target_epoch)
        return TrainTask(index, target_epoch)

    def _update_trial(self, index: int, state: TrialState | None = None, **changes: Any) -> None:
        """Replace a trial. Without `state`, it is idle, and its fields determine its state."""
        trial = replace(self._trials[index], **changes)
        self._trials[index] = replace(trial, state=state or _get_idle_state(trial))

    def _infer_target_epoch(self, trial: ScheduledTrial, epochs_done: int) -> int:
        epochs, scored = trial.candidate.recipe.epochs, max(trial.scores, default=0)
        # A checkpoint behind the last score is a pruned trial that restarted for the next rung.
        minimum = scored + 1 if 0 < epochs_done < scored else max(epochs_done, scored)
        return next((rung for rung in self._get_rungs(trial) if rung >= minimum), epochs)

    def _get_rungs(self, trial: ScheduledTrial) -> list[int]:
        """A trial with inherited weights is not paused, as its early scores are its parent's."""
        epochs = trial.candidate.recipe.epochs
        return self._config.get_rungs(epochs) if trial.parent is None else [epochs]


def _get_idle_state(trial: ScheduledTrial) -> TrialState:
    if trial.final_score is not None:
        return TrialState.COMPLETE
    if not trial.cost:
        return TrialState.PROPOSED
    if not trial.is_feasible:
        return TrialState.INFEASIBLE
    if not trial.target_epoch:
        return TrialState.PROFILED
    is_pruned = trial.target_epoch in trial.scores and not trial.epochs_done
    return TrialState.PRUNED if is_pruned else TrialState.PAUSED


class Scheduler(FixedScheduler):
    """Searches a space by cost-aware, multi-fidelity, multi-objective Bayesian optimization.

    Trials pause at the rungs of successive halving (Li et al., "A system for massively parallel
    hyperparameter tuning", 2020). In place of a fixed promotion rate, each idle worker profiles
    the TPE draw or promotes the trial with the highest expected hypervolume improvement per second
    of remaining training (Snoek et al., "Practical Bayesian optimization of machine learning
    algorithms", 2012), as predicted by the `SurrogateModel`.

    A trial starts from the weights of a complete one with its backbone, if `space` allows it. The
    last part of the time budget goes to continuations, which train the best trials further.

    Args:
        space: The search space, with its epochs planned.
        trials: The trials of earlier runs, from `replay_records`.
        seed: Seeds the sampler.
        max_trial_count: The number of trials that may start training.
        budget_seconds: The time budget of all runs of the study.
        config: The tuning values.
    """

    def __init__(
        self,
        space: SearchSpace,
        trials: Iterable[ScheduledTrial] = (),
        *,
        seed: int = 0,
        max_trial_count: float = math.inf,
        budget_seconds: float = math.inf,
        config: SchedulerConfig = DEFAULT_CONFIG,
    ) -> None:
        from .sampler import ProposalQueue  # imports Optuna and torch, which a replay does not need

        super().__init__(trials, config)
        self._space, self._max_trial_count = space, max_trial_count
        has_continuations = space.varies_epochs and math.isfinite(budget_seconds)
        fraction = config.continuation_time_fraction
        self._continuation_seconds = fraction * budget_seconds if has_continuations else 0.0
        # The continuations of this run, which include those that it resumes, and their parents.
        resumed = [t for t in self._trials if t.parent is not None and not t.choices]
        self._continued = {i for t in resumed if t.final_score is None for i in (t.index, t.parent)}
        self._surrogate = SurrogateModel(space, self._trials, config)
        self._queue = ProposalQueue(space, self._trials, seed, config)

    def suggest(self, seconds_left: float, worker_count: int = 1) -> Task | None:
        if task := super().suggest(seconds_left, worker_count):
            return task
        trials_left = self._max_trial_count - sum(trial.is_admitted for trial in self._trials)
        if self._continuation_seconds and trials_left > 0:
            search_seconds = seconds_left - self._continuation_seconds
            if search_seconds > 0:
                task = self._suggest_search_task(search_seconds, worker_count, trials_left)
                if task or any(not trial.is_admitted for trial in self._list_running()):
                    return task
            if task := self._suggest_final_task(seconds_left, worker_count):
                return task
        task = self._suggest_search_task(seconds_left, worker_count, trials_left)
        return task or self._suggest_fallback_task()

    def prune(self) -> list[int]:
        paused = [t for t in self._list_idle() if t.epochs_done and t.parent is None]
        prunable = self._find_prunable(paused)
        for trial in prunable:
            self._update_trial(trial.index, epochs_done=0)
        return [trial.index for trial in prunable]

    def _suggest_search_task(
        self, seconds_left: float, worker_count: int, trials_left: float
    ) -> Task | None:
        self._assign_parents()
        trainable = self._list_trainable(seconds_left, can_admit=trials_left > 0)
        if not (selected := self._select_trial(trainable, seconds_left, worker_count, trials_left)):
            return None
        # Quick improvements must not use up the time that the most accurate trial needs.
        seconds_after = seconds_left - selected.get_seconds_to(self._get_next_rung(selected))
        margin = self._config.deadline_margin
        urgent = [trial for trial in trainable if margin * trial.remaining_seconds > seconds_after]
        if urgent and (best := self._find_best_predicted(trainable)) and best in urgent:
            selected = best
        if selected.cost:
            return self._start_training(selected.index, self._get_next_rung(selected))
        self._queue.draws.remove(selected)
        return self._start_profiling(self.add_trial(selected.candidate, selected.choices))

    def _suggest_final_task(self, seconds_left: float, worker_count: int) -> TrainTask | None:
        """Finish a trial that is predicted to be the best, or else continue a complete one."""
        best = self._find_best_predicted(self._list_trainable(seconds_left, can_admit=False))
        if best and best.state is not TrialState.RUNNING:
            return self._start_training(best.index, self._get_next_rung(best))
        ranked = rank_front_trials([trial for trial in self._trials if not trial.is_fixed])
        parents = [t for t in ranked if t.is_feasible and t.index not in self._continued]
        arguments = self._space.epochs, seconds_left, worker_count, self._config
        if not (continuation := select_continuation(parents, *arguments)):
            return None
        parent, epochs = continuation
        index = self.add_trial(set_epochs(parent.candidate, epochs), {}, parent=parent.index)
        self._continued |= {parent.index, index}
        self._update_trial(index, cost=parent.cost)
        return self._start_training(index, epochs)

    def _suggest_fallback_task(self) -> TrainTask | None:
        """Until a trial is complete, train the one closest to that, even if it is predicted late.

        Transient load during a trial's first epochs can inflate that prediction several times.
        """
        if any(t.state in (TrialState.COMPLETE, TrialState.RUNNING) for t in self._trials):
            return None
        admitted = (t for t in self._list_idle() if t.is_admitted and t.is_feasible)
        trial = min(admitted, key=lambda trial: trial.remaining_seconds, default=None)
        return trial and self._start_training(trial.index, self._get_next_rung(trial))

    def _assign_parents(self) -> None:
        """Give each draw and each untrained trial its best parent so far, and that schedule."""
        complete = [trial for trial in self._trials if trial.state is TrialState.COMPLETE]
        fraction = self._config.inherited_epoch_fraction if self._space.varies_epochs else 1
        epochs = math.ceil(fraction * self._space.epochs)
        parents = {}  # by backbone, so that the complete trials are searched once for each
        for trials in (self._trials, self._queue.draws) if self._space.inherits else ():
            for position, trial in enumerate(trials):
                if trial.is_admitted:
                    continue
                architecture = trial.candidate.architecture
                if (key := (*get_backbone_key(architecture), architecture.depth)) not in parents:
                    parents[key] = find_parent(architecture, complete)
                if (parent := parents[key]) and parent.index != trial.parent:
                    candidate = set_epochs(trial.candidate, epochs)
                    trials[position] = replace(trial, candidate=candidate, parent=parent.index)

    def _select_trial(
        self, trainable: Trials, seconds_left: float, worker_count: int, trials_left: float
    ) -> ScheduledTrial | None:
        """Select the space's starting points first, and then by the acquisition function."""
        queue, proposals = self._queue, []
        if starting_point := queue.find_starting_point(trainable):
            return starting_point
        # Profiling pauses the workers for a local meter, so it waits while a training is urgent.
        durations = [trial.get_seconds_to(trial.target_epoch) for trial in self._list_running()]
        if all(self._config.deadline_margin * seconds < seconds_left for seconds in durations):
            proposals = queue.get_proposals(seconds_left, worker_count, trials_left)
        if starting_point := queue.find_starting_point(proposals):
            return starting_point
        # Even over its budget, profiling is preferred to training a prunable trial.
        is_over_budget = not queue.has_profiling_budget(seconds_left * worker_count)
        if is_over_budget and len(self._find_prunable(trainable)) < len(trainable):
            proposals = []
        return self._select_by_ehvi_per_second([*trainable, *proposals], seconds_left)

    def _select_by_ehvi_per_second(
        self, options: Trials, seconds_left: float
    ) -> ScheduledTrial | None:
        if not options:
            return None
        points = list_front_points(self._trials)
        # Running trials count at their prediction ("kriging believer"), so no two fill one gap.
        if running := [trial for trial in self._list_running() if trial.choices]:
            believed = self._surrogate.predict(running)
            curves = believed.curve_energies.ravel(), believed.get_curve_scores(0).ravel()
            points += zip(*curves, strict=True)
        posterior = self._surrogate.predict(options)
        seconds = posterior.remaining_seconds
        rates = (compute_ehvi(posterior, points, self._config) + MIN_EHVI) / seconds
        if any(trial.is_admitted for trial in self._trials):  # until then, any draw may fit
            rates *= [trial.is_feasible for trial in options] | (seconds <= seconds_left)
        return options[int(np.argmax(rates))] if rates.any() else None

    def _find_best_predicted(self, trainable: Trials) -> ScheduledTrial | None:
        """Return the trial with the highest predicted score, unless a complete one is better."""
        active = {*trainable, *self._list_running()}
        if not (scored := [t for t in self._trials if t.choices and t.scores and t in active]):
            return None
        scores = self._surrogate.predict(scored).get_scores()
        best_final = max((score for _, score in list_front_points(self._trials)), default=0)
        return scored[scores.argmax()] if scores.max() > best_final else None

    def _find_prunable(self, trials: Trials) -> Trials:
        if not trials:
            return []
        posterior, points = self._surrogate.predict(trials), list_front_points(self._trials)
        return list(compress(trials, ~compute_promising_mask(posterior, points, self._config)))

    def _list_trainable(self, seconds_left: float, can_admit: bool) -> Trials:
        """List the trials that can finish in time. With no time limit, pruning is final."""
        trials = [trial for trial in self._list_idle() if trial.can_finish_in(seconds_left)]
        admitted = [trial for trial in trials if trial.is_admitted]
        excluded = set(self._find_prunable(admitted) if math.isinf(seconds_left) else ())
        return [t for t in trials if t not in excluded and (t.is_admitted or can_admit)]

    def _list_idle(self) -> Trials:
        return [
            t for t in self._trials if t.state in TRAINABLE_STATES and t.choices and not t.is_fixed
        ]

    def _list_running(self) -> Trials:
        return [trial for trial in self._trials if trial.state is TrialState.RUNNING]

    def _get_next_rung(self, trial: ScheduledTrial) -> int:
        return next(rung for rung in self._get_rungs(trial) if rung > trial.target_epoch)
