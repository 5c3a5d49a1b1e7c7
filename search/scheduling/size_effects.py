"""How cost and score change with the input size, averaged over the complete trials."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .config import SchedulerConfig
from .trial_state import ScheduledTrial, Trials

type Floats = NDArray[np.float64]


class SizeEffects:
    """The changes in log cost and in log score from the largest input size to each smaller one.

    Args:
        sizes: The ascending input sizes. If there are none, the size has no effect here.
        trials: The observations are their measured variants, and their scores at each size.
        config: The priors, which apply between two sizes that no trial has covered yet.
    """

    def __init__(self, sizes: Sequence[int], trials: Trials, config: SchedulerConfig) -> None:
        self._sizes = np.array(sizes or [1])
        relative_sizes = self._sizes / self._sizes[-1]
        log_scores, log_energies = [], []
        for trial in (trial for trial in trials if trial.size_scores):
            own_size = trial.candidate.architecture.image_size
            scores = {**trial.size_scores, own_size: trial.final_score or 0}
            log_scores.append({s: math.log(x + config.score_offset) for s, x in scores.items()})
            by_precision = {}
            for deployment, variant in trial.variants.items():
                if variant and math.isfinite(variant.energy_mj):
                    curve = by_precision.setdefault(deployment.precision, {})
                    curve[deployment.input_size or own_size] = math.log(variant.energy_mj)
            log_energies += by_precision.values()
        cost_prior = config.size_cost_exponent * np.log(relative_sizes)
        self._log_cost = np.maximum.accumulate(self._fit_curve(log_energies, cost_prior))
        self._log_score = self._fit_curve(log_scores, -config.size_score_slope / relative_sizes)

    def get_log_cost(self, trial: ScheduledTrial) -> float:
        """Return the effect of the size of `trial` on its log energy and log training time."""
        return float(np.interp(_get_size(trial), self._sizes, self._log_cost))

    def get_log_score(self, trial: ScheduledTrial) -> float:
        """Return the effect of the size of `trial` on its log score."""
        return float(np.interp(_get_size(trial), self._sizes, self._log_score))

    def get_curves(self, trials: Trials) -> tuple[Floats, Floats]:
        """Return log energy and log score at each size, relative to each trial's own size.

        Both have the shape (trials, sizes). A size above a trial's own stands for its own.
        """
        sizes = np.minimum(self._sizes, np.array([_get_size(trial) for trial in trials])[:, None])
        cost, score = (np.interp(sizes, self._sizes, y) for y in (self._log_cost, self._log_score))
        return cost - cost[:, -1:], score - score[:, -1:]

    def _fit_curve(self, curves: Sequence[Mapping[int, float]], prior: Floats) -> Floats:
        """Chain the mean steps between adjacent sizes, since `curves` cover different ranges."""
        steps = [
            statistics.fmean([c[b] - c[a] for c in curves if a in c and b in c] or [prior_step])
            for (a, b), prior_step in zip(
                pairwise(self._sizes.tolist()), np.diff(prior), strict=True
            )
        ]
        return np.cumsum([0.0, *steps]) - sum(steps)


def _get_size(trial: ScheduledTrial) -> int:
    return trial.candidate.architecture.image_size
