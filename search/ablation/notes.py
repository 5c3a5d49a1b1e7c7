"""Caveats that accompany an ablation's tables and figures. Each function yields sentences."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from ...pipelines.energy import CUDA_GRAPH
from ..analysis.descriptions import describe_meter, describe_target
from ..storage.study_storage import StudyStorage
from .rows import AblationRow, is_confounded_by_pretraining

ESTIMATE_NOTE = "An estimate is proportional to time, so it gives no information about power."
MAX_WARMUP_FRACTION = 0.05  # of the training time; a first epoch that adds more gets a note


def describe_accuracy(rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield the notes that every table of the scores of `rows` needs."""
    yield from (*describe_seeds(rows), *_describe_test_scores(rows), *describe_pretraining(rows))


def describe_seeds(rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield what the intervals of `rows` mean, and which trials they exclude."""
    if any(len(row.finished) > 1 for row in rows):
        yield "Values with ± or a range are means over seeds, with 95% t-intervals."
    if any(len(row.finished) == 1 for row in rows):
        yield "One seed gives no interval and no test of significance. Increase --seeds."
    trials = [trial for row in rows for trial in row.trials]
    for trial in trials:
        if trial.error:
            yield f"{trial.row} failed with seed {trial.seed}, which is excluded: {trial.error}"
    if unfinished_count := sum(trial.status == "unfinished" for trial in trials):
        yield f"Trials that have not finished yet: {unfinished_count}."


def _describe_test_scores(rows: Sequence[AblationRow]) -> Iterator[str]:
    seed_counts = [len(row.get_values("test_map50_95")) for row in rows]
    if not any(seed_counts):
        return
    yield "Test columns are scored on the test split, and the other scores on the validation split."
    for row, seed_count in zip(rows, seed_counts, strict=True):
        if seed_count < len(row.finished):
            yield f"{row.name} has test scores for {seed_count} of {len(row.finished)} seeds."


def describe_pretraining(rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield a warning for each of `rows` whose change is confounded by pretraining."""
    for row in rows:
        if (parent := row.parent) and is_confounded_by_pretraining(parent.config, row.config):
            pretrained, scratch = (row, parent) if row.config["pretrained"] else (parent, row)
            yield (
                f"{row.name} also changes whether weights are pretrained: {pretrained.name} starts "
                f"from ImageNet and {scratch.name} does not, which may explain the difference. "
                "--from-scratch removes this confounder."
            )


def describe_convergence(rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield a warning if any of `rows` had not converged by its last epoch."""
    if improving := [row.name for row in rows if any(trial.still_rising for trial in row.trials)]:
        names = "Every row" if len(improving) == len(rows) else ", ".join(improving)
        yield f"{names}: still improving at the last epoch, so more epochs may change the ranking."


def describe_training_cost(study: StudyStorage, rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield how the training cost of `rows` was measured, and what distorts it."""
    trials = [trial for row in rows for trial in row.finished]
    meters = dict.fromkeys((t.train_energy_device, t.train_energy_source) for t in trials)
    for device, source in meters:
        yield f"Training energy on {device} is {describe_meter(source)}."
        if source == "estimate":
            yield ESTIMATE_NOTE
    if len(meters) > 1:
        yield "The means mix those meters. A ratio uses only seeds measured by the same meter."
    if names := ", ".join(dict.fromkeys(_find_rows_with_slow_first_epoch(study))):
        yield f"A slow first epoch added over {MAX_WARMUP_FRACTION:.0%} to a trial of {names}."


def describe_scope(study: StudyStorage, rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield whether `rows` were measured end to end or as the network alone, and on what."""
    target = describe_target(study.plan.target)
    if any(row.get_values("end_to_end_ms") for row in rows):
        yield (
            f"Inference is at batch size 1 on {target}. End to end is from image file to boxes, "
            "with decoding, resizing and NMS, and is measured for each trial."
        )
    elif study.plan.target.provider == CUDA_GRAPH:
        yield (
            f"Only the network was measured, as a CUDA graph on {target}, with no decoding, "
            "resizing, copying or NMS. The paper's figures are end to end, so they are not "
            "comparable. For end-to-end figures, run with --provider cuda or --target cpu."
        )
    else:
        yield f"Only the network has been measured, on {target}. There are no end-to-end figures."
    yield "The network is measured once per graph, and all seeds share that measurement."


def describe_inference_energy(study: StudyStorage, rows: Sequence[AblationRow]) -> Iterator[str]:
    """Yield the source of the inference energy of `rows`, and which were disturbed."""
    target = study.plan.target
    yield f"Inference energy on {target.device} is {describe_meter(target.energy_source)}."
    if target.energy_source == "estimate":
        yield ESTIMATE_NOTE
    if disturbed := [row.name for row in rows if row.trials[0].disturbed]:
        yield f"The device was under other load during the measurement of {', '.join(disturbed)}."


def _find_rows_with_slow_first_epoch(study: StudyStorage) -> Iterator[str]:
    # Profiling a trial preloads its kernels, but not if another worker then trains it.
    trials = study.read_trials()
    for score in study.read_scores():
        elapsed = [0, *(epoch.train_seconds for epoch in score.training.history)]
        first, *later = (end - start for start, end in itertools.pairwise(elapsed))
        if later and first - statistics.median(later) > MAX_WARMUP_FRACTION * elapsed[-1]:
            yield trials[score.trial].row or ""
