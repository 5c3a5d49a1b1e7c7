"""The time and energy that a study itself took."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.results import Result
from ..storage.study_storage import StudyStorage


class ResourceUsage(NamedTuple):
    """Totals over all runs of a study."""

    wall_seconds: float
    train_seconds: float  # summed over the workers
    train_joules: dict[tuple[str, str], float]  # by device and source, which must not be mixed
    epoch_count: int
    status_counts: Counter[str]
    inherited_count: int  # the fully trained trials that have a parent
    variant_count: int
    measured_graph_count: int


def compute_resource_usage(study: StudyStorage, results: Sequence[Result]) -> ResourceUsage:
    """Sum the records of `study`, counting each trial's training once."""
    # A later score's history contains the earlier ones', but not those of its trial's parent.
    scores = sorted(study.read_trial_scores(), key=lambda score: score.epochs)
    trainings = {score.trial: score.training for score in scores}.values()
    trials = [result for result in results if not result.is_variant]
    joules: dict[tuple[str, str], float] = defaultdict(float)
    for training in trainings:
        meter = training.energy_device, training.energy_source
        joules[meter] += training.history[-1].train_energy_j
    return ResourceUsage(
        wall_seconds=study.elapsed_seconds,
        train_seconds=sum(training.history[-1].train_seconds for training in trainings),
        train_joules=dict(joules),
        epoch_count=sum(len(training.history) for training in trainings),
        status_counts=Counter(result.status for result in trials),
        inherited_count=sum(r.status == "finished" and bool(r.parent) for r in trials),
        variant_count=len(results) - len(trials),
        measured_graph_count=len({record.key.graph for record in study.read_measurements()}),
    )
