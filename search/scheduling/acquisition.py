"""Acquisition functions: how much a candidate may add to the Pareto front."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..analysis.pareto import Point, compute_pareto_mask
from .config import DEFAULT_CONFIG, SchedulerConfig
from .surrogate import Floats, Posterior

# A quadrature rule for the standard normal distribution.
Z_SCORES = np.linspace(-4, 4, 25)
Z_WEIGHTS = np.exp(-(Z_SCORES**2) / 2)


def compute_promising_mask(
    posterior: Posterior, points: Sequence[Point], config: SchedulerConfig = DEFAULT_CONFIG
) -> NDArray[np.bool_]:
    """Return which trials of `posterior` reach the front of `points`, given `config`'s margins."""
    energies, levels = _compute_attainment(points)
    optimistic_mj = (1 - config.prune_energy_margin) * posterior.curve_energies
    front_scores = levels[np.searchsorted(energies, optimistic_mj, "right")]
    return (posterior.get_curve_scores(config.prune_score_margin) >= front_scores).any(1)


def compute_ehvi(
    posterior: Posterior, points: Sequence[Point], config: SchedulerConfig = DEFAULT_CONFIG
) -> Floats:
    """Compute the expected hypervolume improvement (EHVI) over log energy and mAP50-95.

    See Emmerich et al., "Single- and multiobjective evolutionary optimization assisted by Gaussian
    random field metamodels" (2006). It is weighted by the probability of success, as in Gardner et
    al., "Bayesian optimization with inequality constraints" (2014). Only the score is uncertain.
    A trial adds its whole curve over the input sizes, whose scores rise and fall together.

    Args:
        posterior: The predictions for N trials.
        points: The (energy in mJ, mAP50-95) pairs whose hypervolume is to be improved.
        config: Sets the reference energy. The reference score is 0.

    Returns:
        The improvements, of shape (N,).
    """
    energies, levels = _compute_attainment(points)
    max_energy = max([*posterior.energy_mj, *(energy for energy, _ in points)])
    edges = np.array([-math.inf, *np.log([*energies, config.reference_energy_factor * max_energy])])
    # Each size sets the trial's score from its own energy up to that of the next size.
    starts = np.log(posterior.curve_energies)[..., None]
    ends = np.concatenate([starts[:, 1:], np.full_like(starts[:, :1], math.inf)], axis=1)
    widths = (np.minimum(edges[1:], ends) - np.maximum(edges[:-1], starts)).clip(min=0)
    trial_index, size_index, level_index = np.nonzero(widths)
    scores = posterior.get_curve_scores(Z_SCORES[:, None, None])[:, trial_index, size_index]
    heights = np.average((scores - levels[level_index]).clip(min=0), 0, Z_WEIGHTS)
    areas = heights * widths[trial_index, size_index, level_index]
    return np.bincount(trial_index, areas, len(starts)) * posterior.success_probability


def _compute_attainment(points: Sequence[Point]) -> tuple[Floats, Floats]:
    """Return the front as a step function: its K ascending energies, and its K + 1 score levels."""
    front = sorted(itertools.compress(points, compute_pareto_mask(points)))
    return np.array([energy for energy, _ in front]), np.array([0, *(score for _, score in front)])
