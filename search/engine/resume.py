"""Restores the trials of earlier runs from a study's records and checkpoints."""

from msgspec.structs import replace

from ...pipelines.models.metadata import TrainingRecord
from ...pipelines.runtimes.registry import Runtime
from ...pipelines.training.checkpoint import read_training_record
from ..scheduling.replay import replay_records
from ..scheduling.scheduler import FixedScheduler
from ..scheduling.trial_state import Trials, VariantResult
from .profiling_queue import EPOCH_OVERHEAD_FACTOR
from .study_profiler import StudyProfiler


def compute_epoch_seconds(training: TrainingRecord) -> float:
    """Return the mean duration of an epoch of `training`, with scoring and checkpointing."""
    return training.history[-1].train_seconds / len(training.history) * EPOCH_OVERHEAD_FACTOR


def restore_trials(profiler: StudyProfiler) -> Trials:
    """Replay the study of `profiler`, with each trial's checkpoint and its costs on that target."""
    storage, costs, checkpoint_epochs = profiler.storage, {}, {}
    trainings = {score.trial: score.training for score in storage.read_scores()}
    for trial in (records := storage.read_trials()):
        if saved := read_training_record(storage.get_model_path(trial.number)):
            trainings[trial.number], checkpoint_epochs[trial.number] = saved, len(saved.history)
        if training := trainings.get(trial.number):
            seconds = compute_epoch_seconds(training)
            if cost := profiler.get_cost_estimate(trial.candidate, seconds):
                costs[trial.number] = cost
    scheduler = FixedScheduler(replay_records(storage, costs, checkpoint_epochs))
    for score in storage.read_scores():
        for deployment in (each.deployment for each in score.expand_sizes() if score.is_final):
            deployment = replace(
                deployment, runtime=Runtime.ONNX_RUNTIME
            )  # as the scheduler has it
            if estimate := profiler.get_variant_estimate(records[score.trial], deployment):
                scheduler.on_result(VariantResult(score.trial, deployment, estimate))
    return scheduler.trials
