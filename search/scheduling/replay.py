"""Rebuilds the state of a study's trials from its stored records."""

from collections import defaultdict
from collections.abc import Mapping

from ...pipelines.models.metadata import TrainingRecord
from ..storage.study_storage import StudyStorage
from .config import get_planned_config
from .scheduler import FixedScheduler
from .trial_state import (
    CheckpointResult,
    CostEstimate,
    CostResult,
    FailureResult,
    ScoreResult,
    Trials,
)


def build_score_result(
    index: int, training: TrainingRecord, epoch_seconds: float | None = None
) -> ScoreResult:
    """Return the result of trial `index`, whose last epoch of `training` was scored."""
    assert training.accuracy
    size_scores = {size: accuracy.map50_95 for size, accuracy in training.size_accuracies.items()}
    score = training.accuracy.map50_95
    return ScoreResult(index, len(training.history), score, epoch_seconds, size_scores)


def replay_records(
    storage: StudyStorage, costs: Mapping[int, CostEstimate], checkpoint_epochs: Mapping[int, int]
) -> Trials:
    """Replay the records of `storage` through a scheduler.

    Args:
        storage: The study.
        costs: The known costs, by trial number. They depend on the target and the limits.
        checkpoint_epochs: The epochs in each checkpoint, by trial number. The default is 0.

    Returns:
        The trials. Each one's index is its trial number.
    """
    scheduler = FixedScheduler(config=get_planned_config(storage.plan.space))
    scores = defaultdict(list)
    for score in sorted(storage.read_trial_scores(), key=lambda score: score.epochs):
        scores[score.trial].append(score)
    failures = {failure.trial: failure for failure in storage.read_failures()}
    for record in storage.read_trials():
        index = scheduler.add_trial(
            record.candidate, record.choices, record.row is not None, record.parent
        )
        if index in costs:
            scheduler.on_result(CostResult(index, costs[index]))
        for score in scores[index]:
            scheduler.on_result(build_score_result(index, score.training))
        # A trial is stored when its training starts, or when its profiling fails.
        if index not in failures or failures[index].began_training:
            scheduler.on_result(CheckpointResult(index, checkpoint_epochs.get(index, 0)))
        if index in failures:
            scheduler.on_result(FailureResult(index))
    return scheduler.trials
