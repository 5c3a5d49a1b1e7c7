"""Estimates the effect of one hyperparameter on an outcome, from observational data."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...blocks.config import Choice, Choices
from .intervals import estimate_mean

MIN_SAMPLE_COUNT = 3  # pairs for an interval, or observations of a level for a regression
MIN_DEGREES_OF_FREEDOM = 10  # residual degrees of freedom of a regression
TOLERANCE = 1e-6

Observation = tuple[Choices, float]  # hyperparameters and outcome
Level = tuple[str, Choice]  # a hyperparameter and one of its values


class Effect(NamedTuple):
    """The estimated change in an outcome, from matched pairs or from a regression fit."""

    value: float
    interval: tuple[float, float] | None  # 95% confidence interval
    basis: Literal["pairs", "fit"]
    sample_count: int  # the number of pairs, or of observations in the regression

    @property
    def is_significant(self) -> bool:
        """Whether the confidence interval excludes zero."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def estimate_paired_effect(differences: Sequence[float]) -> Effect | None:
    """Return the mean of the paired `differences`, or None if there are none."""
    if not (mean := estimate_mean(differences)):
        return None
    interval = mean.interval if len(differences) >= MIN_SAMPLE_COUNT else None
    return Effect(mean.value, interval, "pairs", len(differences))


class EffectEstimator:
    """Estimates effects from `observations` that have the same keys and comparable outcomes."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self._observations = observations
        self._level_counts = Counter(level for c, _ in observations for level in c.items())

    def estimate_effect(self, key: str, before: Choice, after: Choice) -> Effect | None:
        """Return the effect of changing `key` from `before` to `after`, or None if not estimable.

        Matched pairs are preferred, since they do not assume additivity. With too few pairs for an
        interval, the regression is used if it can estimate the effect.
        """
        paired = estimate_paired_effect(self._compute_paired_differences(key, before, after))
        if paired and paired.interval:
            return paired
        return self._estimate_by_regression((key, before), (key, after)) or paired

    def _compute_paired_differences(self, key: str, before: Choice, after: Choice) -> list[float]:
        """Return the outcome difference of each pair of observations that differ only in `key`."""
        groups: dict[frozenset[Level], dict[Choice, float]] = defaultdict(dict)
        for choices, outcome in self._observations:
            if key in choices and choices[key] in (before, after):
                other_levels = frozenset(level for level in choices.items() if level[0] != key)
                groups[other_levels][choices[key]] = outcome
        return [pair[after] - pair[before] for pair in groups.values() if len(pair) == 2]

    def _estimate_by_regression(self, before: Level, after: Level) -> Effect | None:
        if min(self._level_counts[before], self._level_counts[after]) < MIN_SAMPLE_COUNT:
            return None
        contrast = [(level == after) - (level == before) for level in self._level_counts]
        return self._regression.estimate_contrast(np.array(contrast, float))

    @cached_property
    def _regression(self) -> _AdditiveRegression:
        design = [[c[k] == v for k, v in self._level_counts] for c, _ in self._observations]
        outcomes = [outcome for _, outcome in self._observations]
        return _AdditiveRegression(np.array(design, float), np.array(outcomes))


class _AdditiveRegression:
    """Ordinary least squares on one-hot levels, with HC3 standard errors (MacKinnon & White, 1985).

    Args:
        design: Indicator matrix of shape (observations, levels). It may be rank deficient.
        outcomes: Shape (observations,).
    """

    def __init__(self, design: NDArray[np.float64], outcomes: NDArray[np.float64]) -> None:
        self._design, self._outcomes = design, outcomes
        self._pseudoinverse = np.linalg.pinv(design, rtol=TOLERANCE)
        self._residuals = outcomes - design @ (self._pseudoinverse @ outcomes)
        self._leverage_complement = 1 - np.einsum("ij,ji->i", design, self._pseudoinverse)

    def estimate_contrast(self, contrast: NDArray[np.float64]) -> Effect | None:
        """Estimate the linear combination `contrast` of the coefficients, of shape (levels,).

        Returns None if it is confounded with other levels, or if its variance cannot be estimated.
        """
        from scipy.special import stdtrit

        weights = contrast @ self._pseudoinverse
        used = np.abs(weights) > TOLERANCE
        is_estimable = np.allclose(weights @ self._design, contrast, atol=TOLERANCE)
        complement, dof = self._leverage_complement[used], round(self._leverage_complement.sum())
        if not is_estimable or dof < MIN_DEGREES_OF_FREEDOM or complement.min() < TOLERANCE:
            return None
        error = np.linalg.norm((weights * self._residuals)[used] / complement)
        value, margin = float(weights @ self._outcomes), float(stdtrit(dof, 0.975) * error)
        return Effect(value, (value - margin, value + margin), "fit", len(weights))
