"""Selects the complete trials whose weights new trials start from."""

import math

from msgspec.structs import replace

from ...blocks.config import Architecture, Candidate
from ..analysis.pareto import compute_hypervolume
from .config import SchedulerConfig
from .trial_state import ScheduledTrial, Trials
from .variants import list_front_points


def set_epochs(candidate: Candidate, epochs: int) -> Candidate:
    """Return `candidate` with a schedule of `epochs`."""
    return replace(candidate, recipe=replace(candidate.recipe, epochs=epochs))


def get_backbone_key(architecture: Architecture) -> tuple[str, bool, float]:
    """Return what a parent's backbone must share with that of `architecture`."""
    return architecture.backbone, architecture.pretrained, architecture.width


def find_parent(architecture: Architecture, complete: Trials) -> ScheduledTrial | None:
    """Return the most accurate of `complete` whose backbone contains that of `architecture`."""
    parents = [
        trial
        for trial in complete
        if get_backbone_key(trial.candidate.architecture) == get_backbone_key(architecture)
        and trial.candidate.architecture.depth >= architecture.depth
    ]
    return max(parents, key=lambda trial: trial.final_score or 0, default=None)


def rank_front_trials(trials: Trials) -> list[ScheduledTrial]:
    """Return those of `trials` that have a variant on the Pareto front.

    The most accurate comes first, and the others follow by the hypervolume that each one adds.
    """
    points = {trial: own for trial in trials if (own := list_front_points([trial]))}
    remaining = sorted(points, key=lambda trial: -max(score for _, score in points[trial]))
    max_energy = 2 * max((energy for own in points.values() for energy, _ in own), default=math.inf)
    ranked, covered = remaining[:1], list_front_points(remaining[:1])
    while volumes := {
        trial: compute_hypervolume(covered + points[trial], max_energy) for trial in remaining
    }:
        volume = compute_hypervolume(covered, max_energy)
        if not (remaining := [trial for trial in remaining if volumes[trial] > volume + 1e-9]):
            break
        ranked.append(max(remaining, key=volumes.__getitem__))
        covered += points[ranked[-1]]
    return ranked


def select_continuation(
    parents: Trials,
    full_epochs: int,
    seconds_left: float,
    worker_count: int,
    config: SchedulerConfig,
) -> tuple[ScheduledTrial, int] | None:
    """Return the first of `parents` that can be trained further in time, and for how many epochs.

    Args:
        parents: Complete trials, in order of preference.
        full_epochs: The study's full schedule.
        seconds_left: Wall time until all training must end.
        worker_count: A single worker leaves part of that time to the next parent.
        config: The tuning values.
    """
    min_epochs, max_epochs = (max(f * full_epochs, 1) for f in config.continuation_epoch_range)
    for parent in parents:
        epochs = seconds_left / config.deadline_margin / parent.epoch_seconds
        if epochs >= min_epochs:
            if worker_count == 1 and parent is not parents[-1]:
                epochs = max(config.first_continuation_fraction * epochs, min_epochs)
            return parent, int(min(epochs, max_epochs))
    return None
