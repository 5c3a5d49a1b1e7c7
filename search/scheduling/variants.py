"""Selects the variants of complete trials that are worth building and measuring."""

import math

from ..analysis.pareto import Point
from .trial_state import Trials, VariantTask


def list_front_points(trials: Trials) -> list[Point]:
    """Return the energy and score of each variant of `trials` that may be within the limits."""
    return [v.point for trial in trials for v in trial.variant_estimates.values() if v.is_feasible]


def find_next_variant(trials: Trials, min_gain: float) -> VariantTask | None:
    """Return the task for an unmeasured variant that may improve the Pareto front, if any.

    The estimate of an unmeasured variant is optimistic, so one that is dominated needs no task.
    The costliest comes first, as its measurement tightens the estimates of its smaller sizes.

    Args:
        trials: All trials.
        min_gain: The mAP50-95 by which a variant must exceed those with less energy.
    """
    variants = [
        (estimate, trial, deployment)
        for trial in trials
        for deployment, estimate in trial.variant_estimates.items()
        if estimate.is_feasible
    ]
    task, best_score = None, -math.inf
    for estimate, trial, deployment in sorted(
        variants, key=lambda v: (v[0].energy_mj, -v[0].score)
    ):
        if deployment in trial.variants:
            best_score = max(best_score, estimate.score)
        elif estimate.score > best_score + min_gain:
            task, best_score = VariantTask(trial.index, deployment), estimate.score
    return task
