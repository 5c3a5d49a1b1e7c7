"""The detailed evaluation of the models that a study reports."""

from collections.abc import Sequence

from ...pipelines.data.dataset import Dataset
from ...pipelines.data.image_cache import cache_images
from ...pipelines.evaluation.sample_images import load_sample_image
from ...pipelines.export.variants import store_model_file
from ...pipelines.inference.evaluate import assess
from ...pipelines.utils.formatting import pluralize
from ..analysis.results import Result, select_effective_front
from ..executors import Executor, JobError
from ..storage.schema import AssessmentRecord
from ..storage.study_storage import StudyStorage
from .callbacks import Observer


def list_scored_splits(dataset: Dataset) -> list[str]:
    """Return "val", and "test" if `dataset` has labels there."""
    has_test_labels = any(len(sample.labels) for sample in dataset.splits.get("test", ()))
    return ["val", "test"] if has_test_labels else ["val"]


def select_reported(results: list[Result]) -> list[Result]:
    """Return those of `results` that are on either front, or are a named row."""
    recommendable = select_effective_front(results)
    rows = [r for r in results if r.point and r.row and not r.is_variant]
    return [r for r in results if r.pareto or r in recommendable or r in rows]


def assess_models(
    storage: StudyStorage,
    dataset: Dataset,
    executor: Executor,
    results: Sequence[Result],
    observer: Observer,
) -> None:
    """Store the model files and assessments that `results` lack, and their errors' images."""
    splits = list_scored_splits(dataset)
    done = {
        (record.trial, record.deployment, record.split)
        for record in storage.read_assessments()
        if record.assessment.confusion or not storage.min_recall  # format 1 has no thresholds
    }
    models = [(r.trial, r.deployment) for r in results if r.trial is not None]
    # Profiling builds no file for a trial as trained, or for a graph that was already measured.
    files = [(storage.get_model_path(number), deployment) for number, deployment in models]
    executor.map(store_model_file, [(p, d) for p, d in files if not (p / d.file_name).exists()])
    pending = [(*m, split) for m in models for split in splits if (*m, split) not in done]
    if not pending:
        return
    observer.say(f"Scoring {pluralize(len(models), 'model')} on {' and '.join(splits)}.")
    sizes = {*storage.plan.space.image_sizes, *(r.input_size for r in results if r.input_size)}
    data = cache_images(dataset, sizes, splits)
    calls = [
        (storage.get_model_path(n, d), data, split, executor.device) for n, d, split in pending
    ]
    for (trial, deployment, split), job in zip(pending, executor.map(assess, calls), strict=True):
        if isinstance(error := job.exception(), JobError):
            observer.say(
                f"Trial {trial}{deployment.suffix} could not be scored on {split}: {error}"
            )
            continue
        for index in {error.index for error in job.result().errors if split == "val"}:
            if not storage.read_image(index):
                storage.add_image(load_sample_image(dataset, split, index))
        dtype, size, runtime = deployment.precision, deployment.input_size, deployment.runtime
        storage.add_assessment(AssessmentRecord(trial, dtype, split, job.result(), size, runtime))
