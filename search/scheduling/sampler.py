"""Proposes candidates with Optuna: high mAP50-95 and low energy, within the limits."""

import itertools
import math
import random
import warnings
from collections.abc import Collection, Iterator, Sequence

import optuna
from msgspec.structs import replace
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import TPESampler

from ...blocks.config import Candidate, Choice, Choices
from ...blocks.overrides import apply_overrides
from ..config.search_space import SearchSpace, is_ordered
from .config import DEFAULT_CONFIG, SchedulerConfig
from .inheritance import rank_front_trials, set_epochs
from .surrogate import SurrogateModel
from .trial_state import CostEstimate, ScheduledTrial, Trials, TrialState


def build_distribution(axis: Sequence[Choice]) -> BaseDistribution:
    """Return an Optuna distribution over the indices of `axis`."""
    if is_ordered(axis):
        return IntDistribution(0, len(axis) - 1)
    return CategoricalDistribution(range(len(axis)))


class CandidateSampler:
    """Draws the starting points of `space`, and then samples it with multi-objective TPE.

    See Ozaki et al., "Multiobjective tree-structured Parzen estimator" (2022).

    Optuna cannot revise a trial's values, but estimates improve as trials advance. So its study is
    rebuilt from the latest estimates. A draw stays a running trial until then, which steers the
    next draws away from it ("constant liar").
    """

    def __init__(
        self, space: SearchSpace, seed: int, config: SchedulerConfig = DEFAULT_CONFIG
    ) -> None:
        self._space, self._config, self._seeds = space, config, itertools.count(seed)
        self._distributions = {key: build_distribution(axis) for key, axis in space.axes.items()}
        self.starting_points = space.get_starting_points()
        self._fallback = _iter_shuffled_points(space, seed, config.max_enumerated_count)
        self._is_exhausted = False
        self._estimates: dict[tuple[int, ...], optuna.trial.FrozenTrial] = {}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study: optuna.Study | None = self._build_study()

    def propose(self, excluded: Collection[Candidate]) -> tuple[Candidate, Choices] | None:
        """Return a candidate outside `excluded` with its choices, or None if none is left."""
        if not self._is_exhausted:
            for choices in itertools.chain(
                self.starting_points, self._sample_choices(), self._fallback
            ):
                if (candidate := apply_overrides(Candidate(), choices)) not in excluded:
                    return candidate, choices
        self._is_exhausted = True
        return None

    def tell(
        self, choices: Choices, energy_mj: float, score: float, constraint_violation: float = 0.0
    ) -> None:
        """Set or replace the estimate for `choices`.

        Args:
            choices: A point of the space.
            energy_mj: Its measured energy.
            score: Its final mAP50-95, measured or predicted.
            constraint_violation: Its constraint violation, or 0 if it is feasible.
        """
        smallest = self._space.get_smallest_point() if constraint_violation > 0 else None
        if smallest and smallest not in self.starting_points:
            self.starting_points.append(smallest)  # the point most likely to be feasible
        params = {key: axis.index(choices[key]) for key, axis in self._space.axes.items()}
        with warnings.catch_warnings(action="ignore"):
            self._estimates[*params.values()] = optuna.create_trial(
                values=[math.log(energy_mj), score],
                params=params,
                distributions=self._distributions,
                constraints={"violation": constraint_violation},
            )
        if len(self._estimates) >= self._config.random_startup_count:  # until then, TPE is unused
            self._study = None

    def _sample_choices(self) -> Iterator[Choices]:
        self._study = self._study or self._build_study()
        for _ in range(self._config.max_draw_attempts):
            params = self._study.ask(self._distributions).params
            yield {key: self._space.axes[key][index] for key, index in params.items()}

    def _build_study(self) -> optuna.Study:
        startup_count, seed = self._config.random_startup_count, next(self._seeds) % 2**32
        with warnings.catch_warnings(action="ignore"):
            sampler = TPESampler(n_startup_trials=startup_count, multivariate=True, seed=seed)
        study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
        study.add_trials(self._estimates.values())
        return study


def _iter_shuffled_points(space: SearchSpace, seed: int, max_count: int) -> Iterator[Choices]:
    """Yield distinct points, for when TPE only repeats itself. This covers a small space."""
    for flat_index in random.Random(seed).sample(range(space.size), min(space.size, max_count)):
        choices = {}
        for key, axis in space.axes.items():
            flat_index, index = divmod(flat_index, len(axis))
            choices[key] = axis[index]
        yield choices


class ProposalQueue:
    """Holds the sampler's draws until the scheduler selects one for profiling.

    Args:
        space: The search space.
        trials: The scheduler's trials. Later changes to this sequence are seen.
        seed: Seeds the sampler, together with the number of `trials`, so that a resumed study
            does not repeat its draws.
        config: The scheduler's tuning values.
    """

    def __init__(
        self, space: SearchSpace, trials: Trials, seed: int, config: SchedulerConfig
    ) -> None:
        self._space, self._trials, self._config = space, trials, config
        self._sampler = CandidateSampler(space, (seed * 1_000_003 + len(trials)) % 2**32, config)
        self._surrogate, self._reported_count = SurrogateModel(space, trials, config), 0
        self._trial_count_at_draw: int | None = None
        self.draws: list[ScheduledTrial] = []

    def find_starting_point(self, trials: Trials) -> ScheduledTrial | None:
        """Return the earliest starting point of the space that is among `trials` and untrained."""
        points = self._sampler.starting_points
        untrained = [trial for trial in trials if not trial.is_admitted and trial.choices in points]
        return min(untrained, key=lambda trial: points.index(trial.choices), default=None)

    def get_proposals(self, seconds_left: float, worker_count: int, trials_left: float) -> Trials:
        """Return the draws that may be profiled now, after drawing more if a trial was added."""
        profiling = sum(t.state is TrialState.RUNNING and not t.is_admitted for t in self._trials)
        is_full = profiling >= min(worker_count + 1, trials_left)
        if is_full or self._is_stalled(seconds_left, worker_count):
            return []
        if self._shrink_starting_points() or self._trial_count_at_draw != len(self._trials):
            self._trial_count_at_draw = len(self._trials)
            self._tell_estimates(seconds_left)
            # An inherited schedule does not make a candidate a new one.
            excluded = {
                set_epochs(t.candidate, self._space.epochs) for t in (*self._trials, *self.draws)
            }
            for choices in self._iter_reduced_points():
                if (candidate := apply_overrides(Candidate(), choices)) not in excluded:
                    self.draws.append(ScheduledTrial(candidate, choices))
                    excluded.add(candidate)
            for _ in range(math.ceil(self._config.draws_per_proposal / worker_count)):
                if proposal := self._sampler.propose(excluded):
                    self.draws.append(ScheduledTrial(*proposal))
                    excluded.add(self.draws[-1].candidate)
        del self.draws[: -self._config.max_pending_draws]
        return self.draws.copy()

    def has_profiling_budget(self, worker_seconds_left: float) -> bool:
        """Return whether profiling has used less than its allowance of the workers' time."""
        profiling = sum(trial.cost.profiling_seconds for trial in self._trials if trial.cost)
        training = sum(trial.target_epoch * trial.epoch_seconds for trial in self._trials)
        if math.isfinite(worker_seconds_left):
            training += self._config.profiling_advance_fraction * worker_seconds_left
        return profiling < self._config.profiling_time_fraction * training

    def _iter_reduced_points(self) -> Iterator[Choices]:
        """Yield each trial on the front at every smaller size and depth.

        These inherit all of their weights, so they are cheap, but TPE would rarely draw them.
        """
        searched = [trial for trial in self._trials if trial.choices and self._space.inherits]
        for trial, key in itertools.product(rank_front_trials(searched), ("image_size", "depth")):
            axis = self._space.axes.get(key, ())
            smaller = axis[: axis.index(trial.choices[key])] if axis else ()
            yield from ({**trial.choices, key: value} for value in smaller)

    def _shrink_starting_points(self) -> bool:
        """Add each infeasible starting point at the largest size that may be within the limits.

        Returns:
            Whether any point was added.
        """
        points, sizes = self._sampler.starting_points, self._space.image_sizes
        initial_count = len(points)
        for trial in self._trials:
            if trial.cost and trial.state is TrialState.INFEASIBLE and trial.choices in points:
                if any(cost.fixed_violation for cost in trial.cost.by_precision.values()):
                    continue
                size = trial.candidate.architecture.image_size
                max_size = size / math.sqrt(1 + trial.cost.constraint_violation)
                size = max((other for other in sizes if other <= max_size), default=sizes[0])
                if (point := {**trial.choices, "image_size": size}) not in points:
                    points.insert(points.index(trial.choices) + 1, point)
        return len(points) > initial_count

    def _is_stalled(self, seconds_left: float, worker_count: int) -> bool:
        """Return whether too many proposals in a row could not be trained."""
        violations = [trial.cost.constraint_violation for trial in self._trials if trial.cost]
        divisor = 3 if min(violations, default=0) > self._config.severe_violation else 1
        # At least two batches, because the first is proposed before any cost is known.
        window = max(self._config.max_infeasible_count // divisor, 2 * worker_count)
        profiled = [trial for trial in self._trials if trial.cost or trial.has_failed]
        is_trainable = (t.is_admitted or t.can_finish_in(seconds_left) for t in profiled[-window:])
        return len(profiled) >= window and not any(is_trainable)

    def _tell_estimates(self, seconds_left: float) -> None:
        """Tell the sampler each trial's final score, or else the surrogate's prediction of it."""
        trials = [t for t in self._trials if t.choices and (t.cost or t.has_failed)]
        result_count = sum(1 + len(trial.scores) + trial.has_failed for trial in trials)
        if result_count <= self._reported_count * (1 + self._config.refit_fraction):
            return
        self._reported_count, has_scores = result_count, any(trial.scores for trial in trials)
        # TPE ranks choices, so it is told what each would score without inherited weights.
        predictions = self._surrogate.predict(
            [replace(t, parent=None) for t in trials]
        ).get_scores()
        for trial, prediction in zip(trials, predictions, strict=True):
            cost = trial.cost or CostEstimate(1.0, 0.0)  # only its failure counts
            overrun = 0 if trial.is_admitted else trial.remaining_seconds / seconds_left - 1
            violation = max(cost.constraint_violation, overrun, trial.has_failed)
            if has_scores or violation > 0:  # before any score, a prediction is only the prior
                is_known = trial.final_score is not None and trial.parent is None
                score = trial.scores[self._space.epochs] if is_known else float(prediction)
                self._sampler.tell(trial.choices, cost.energy_mj, score, violation)
