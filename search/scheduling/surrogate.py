"""The surrogate model, which predicts the cost and the final score of candidates.

Each quantity is a Gaussian process over the hyperparameters (Rasmussen and Williams, "Gaussian
processes for machine learning", 2006). That of the score is multi-fidelity, with epochs as the
fidelity (Swersky et al., "Freeze-thaw Bayesian optimization", 2014), so a score at any rung also
informs the predictions for every candidate that shares a choice. The effect of the input size is
fitted separately, to the variants of the complete trials.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...blocks.config import Candidate
from ..config.search_space import SearchSpace, is_ordered
from .config import DEFAULT_CONFIG, SchedulerConfig
from .size_effects import SizeEffects
from .trial_state import ScheduledTrial, Trials

type Floats = NDArray[np.float64]


class Posterior(NamedTuple):
    """The predictions for N trials. An array has the shape (N,) unless noted."""

    energy_mj: Floats
    remaining_seconds: Floats  # of training
    success_probability: Floats  # of being within the limits and not failing
    mean: Floats  # of log(final mAP50-95 + score_offset)
    std: Floats
    score_offset: float
    # (N, K) At K ascending input sizes, relative to each trial's own size, which is the last.
    size_log_energy: Floats = np.zeros((1, 1))
    size_log_score: Floats = np.zeros((1, 1))

    @property
    def curve_energies(self) -> Floats:
        """The energy (N, K) of each trial at each input size."""
        return self.energy_mj[:, None] * np.exp(self.size_log_energy)

    def get_curve_scores(self, z_score: Floats | float) -> Floats:
        """Return the final mAP50-95 at each input size. `z_score` broadcasts to (N, K)."""
        log_scores = self.mean[:, None] + self.size_log_score + self.std[:, None] * z_score
        return np.clip(np.exp(log_scores) - self.score_offset, 0, 1)

    def get_scores(self, z_score: float = 0.0) -> Floats:
        """Return the final mAP50-95 at each trial's own size, at `z_score` standard deviations."""
        return self.get_curve_scores(z_score)[:, -1]


class SurrogateModel:
    """Gaussian processes with fixed hyperparameters, which are fitted anew for each prediction.

    Args:
        space: The search space, with its epochs planned.
        trials: The observations. Later changes to this sequence are seen. Trials without
            `choices` are ignored.
        config: The priors.
    """

    def __init__(
        self, space: SearchSpace, trials: Trials, config: SchedulerConfig = DEFAULT_CONFIG
    ) -> None:
        self._sizes, self._trials, self._config = space.input_sizes, trials, config
        self._axes = {key: axis for key, axis in space.axes.items() if len(axis) > 1}
        main_variance = len(self._axes) * config.main_effect_std**2
        self._variance = main_variance + config.interaction_std**2 + config.residual_std**2
        self._features: dict[Candidate, Floats] = {}

    def predict(self, queries: Trials) -> Posterior:
        """Return the posterior for `queries`. A measured cost is returned as it is."""
        known = [trial for trial in self._trials if trial.choices]
        feasibility = {t: t.is_feasible for t in known if t.cost or t.has_failed}
        survival = {t: not t.has_failed for t in known if t.scores or t.has_failed}
        p_feasible, cost_std = self._predict_probability(queries, feasibility)
        p_success = p_feasible * self._predict_probability(queries, survival)[0]

        # The processes model each trial as if it had the largest size.
        effects = SizeEffects(self._sizes, self._trials, self._config)
        measured = {
            trial: np.log([trial.energy_mj, trial.epoch_seconds]) - effects.get_log_cost(trial)
            for trial in known
            if trial.cost
        }
        log_costs, _ = self._regress(queries, measured, prior=np.zeros(2))
        mean, std = self._predict_log_scores(queries, log_costs[:, 0], effects)
        mean += [effects.get_log_score(trial) for trial in queries]
        shifts = [effects.get_log_cost(t) for t in queries] - self._config.cost_optimism * cost_std
        energy, epoch_seconds = np.exp(log_costs + shifts[:, None]).T
        seconds = [t.candidate.recipe.epochs - t.epochs_done for t in queries] * epoch_seconds
        curves = effects.get_curves(queries)
        return Posterior(energy, seconds, p_success, mean, std, self._config.score_offset, *curves)

    def _predict_probability(
        self, queries: Trials, outcomes: Mapping[ScheduledTrial, bool]
    ) -> tuple[Floats, Floats]:
        """Return the probability of a true outcome, and the posterior standard deviation."""
        probability, std = self._regress(queries, outcomes, prior=1.0)
        return probability.clip(max=1) * (probability > self._config.min_success_probability), std

    def _regress(
        self, queries: Trials, known: Mapping[ScheduledTrial, Floats | float], prior: Floats | float
    ) -> tuple[Floats, Floats]:
        """Return the posterior mean and standard deviation of a noise-free quantity."""
        mean, explained = [prior] * len(queries), np.zeros(len(queries))
        if seen := list(known)[-self._config.max_observed_trials :]:
            kernel, cross = self._compute_kernel(seen, seen), self._compute_kernel(queries, seen)
            mean, explained = _condition(kernel, cross, np.array([known[t] for t in seen], float))
        variance = (self._variance - explained).clip(min=0) * [t not in known for t in queries]
        mean = [known.get(trial, value) for trial, value in zip(queries, mean, strict=True)]
        return np.array(mean, float), np.sqrt(variance)

    def _predict_log_scores(
        self, queries: Trials, log_energy: Floats, effects: SizeEffects
    ) -> tuple[Floats, Floats]:
        config = self._config
        scored = [trial for trial in self._trials if trial.choices and trial.cost and trial.scores]
        # If there are too many, the pruned trials are the first to be left out.
        scored = sorted(scored, key=lambda t: t.epochs_done > 0)[-config.max_observed_trials :]
        if not scored:
            return np.full(len(queries), math.log(0.1)), np.full(len(queries), self._variance**0.5)

        seen = [trial for trial in scored for _ in trial.scores]
        epochs, scores = np.array([pair for trial in scored for pair in trial.scores.items()]).T
        gap = np.log([trial.candidate.recipe.epochs for trial in seen] / epochs)
        length_scale = config.fidelity_length_scale
        seen_log_energy = np.array([math.log(t.energy_mj) - effects.get_log_cost(t) for t in seen])
        seen_trend = config.energy_slope_std * (seen_log_energy - seen_log_energy.mean())
        query_trend = config.energy_slope_std * (log_energy - seen_log_energy.mean())
        # ImageNet weights converge sooner, so each initialization also has its own growth rate.
        pretrained = np.array([trial.candidate.architecture.pretrained for trial in seen])
        growth = config.growth_std**2 * np.outer(gap, gap)
        growth *= 1 + (pretrained[:, None] == pretrained)
        # Inheritance has an effect of its own, so that it is not credited to a trial's choices.
        seen_inherits, query_inherits = (
            config.inheritance_std * np.array([trial.parent is not None for trial in side])
            for side in (seen, queries)
        )

        kernel = self._compute_kernel(seen, seen) + np.outer(seen_trend, seen_trend)
        kernel = kernel * np.exp(-abs(gap[:, None] - gap) / length_scale) + growth
        kernel += np.outer(seen_inherits, seen_inherits)
        kernel += np.diag((config.noise_std + config.noise_std_per_gap * gap) ** 2)
        cross = self._compute_kernel(queries, seen) + np.outer(query_trend, seen_trend)
        extrapolated = np.log(scores + config.score_offset) + config.growth_mean * gap
        extrapolated -= [effects.get_log_score(trial) for trial in seen]
        cross = cross * np.exp(-gap / length_scale) + np.outer(query_inherits, seen_inherits)
        mean, explained = _condition(kernel, cross, extrapolated)
        variance = self._variance + query_trend**2 + query_inherits**2 - explained
        return mean, np.sqrt(variance.clip(min=0))

    def _compute_kernel(self, rows: Trials, columns: Trials) -> Floats:
        """Return the sum of a linear, a radial basis function and a white noise kernel."""
        a, b = (np.array([self._encode(trial) for trial in side]) for side in (rows, columns))
        squared_distance = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T
        main_effects = self._config.main_effect_std**2 * (len(self._axes) - squared_distance)
        interactions = self._config.interaction_std**2 * np.exp(-squared_distance / 2)
        residual = self._config.residual_std**2 * (squared_distance < 1e-9)
        return main_effects + interactions + residual

    def _encode(self, trial: ScheduledTrial) -> Floats:
        """Return features in which two categories, or an ordered axis's two ends, are 1 apart."""
        if trial.candidate not in self._features:
            parts, config = [np.zeros(0)], trial.candidate.config
            for key, axis in self._axes.items():
                # The normalized value, so that a choice that the backbone ignores has no effect.
                value = config[key] if config[key] in axis else trial.choices[key]
                steps = np.arange(len(axis)) - axis.index(value)
                parts += [(steps < 0) / (len(axis) - 1) if is_ordered(axis) else (steps == 0) / 2]
            self._features[trial.candidate] = np.sqrt(np.concatenate(parts))
        return self._features[trial.candidate]


def _condition(kernel: Floats, cross: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the posterior mean, and the prior variance that `values` explain.

    A constant 1 is added to the (M, M) `kernel` and the (N, M) `cross`, as the offset is unknown.
    """
    weights = np.linalg.solve(kernel + 1 + 1e-6 * np.eye(len(kernel)), (cross + 1).T).T
    offset = values.mean(0)
    return offset + weights @ (values - offset), (weights * (cross + 1)).sum(1) - 1
