"""Has a teacher label `--unlabeled`, after training one if the user names none."""

import math
import shutil
import time
from pathlib import Path

import numpy as np
from msgspec import Struct

from ...blocks.config import Candidate
from ...blocks.errors import InputError
from ...blocks.overrides import apply_overrides
from ...blocks.presets import PRESETS
from ...pipelines.data.dataset import Dataset, get_scored_classes
from ...pipelines.data.image_cache import cache_images
from ...pipelines.data.model_labels import RECORD_FILE, ModelLabelRecord, iter_label_lines
from ...pipelines.inference.detectors import (
    ClassSelection,
    open_detector,
    select_options,
    select_own_classes,
)
from ...pipelines.inference.predict import format_source_name
from ...pipelines.inference.sources import list_sources
from ...pipelines.inference.teacher import choose_thresholds, write_model_labels
from ...pipelines.models.device import configure_training_process, select_device
from ...pipelines.training import schedule
from ...pipelines.training.checkpoint import read_training_record
from ...pipelines.training.job import TrainingJob, measure_seconds_per_image, run_training_job
from ...pipelines.training.sampling import DEFAULT_REPEAT_THRESHOLD
from ...pipelines.utils.formatting import pluralize
from ...pipelines.utils.serialization import (
    compute_digest,
    compute_file_signature,
    read_record,
    write_record,
)
from ...pipelines.utils.system import get_core_count
from ..config.settings import Settings
from ..storage.model_resolver import find_model
from .callbacks import Observer
from .preflight import build_changed_flags_error, choose_flip
from .training_progress import ProgressMonitor

LABEL_DIRECTORY, TEACHER_DIRECTORY, INPUTS_FILE = "model-labels", "teacher", "inputs.json"
# Fractions of a study's time budget.
TEACHER_TIME_FRACTION, LABELING_TIME_FRACTION = 0.25, 0.25
TEACHER_SCHEDULE_FACTOR = 2  # times the recommended epochs, if there is no time budget
REPORT_INTERVAL_SECONDS = 30


class _Inputs(Struct):
    """Identifies what a label directory is being written from."""

    key: str
    flags: str  # `--unlabeled` and `--teacher`


def ensure_model_labels(
    settings: Settings, labeled: Dataset | None, directory: Path, seconds: float, observer: Observer
) -> str:
    """Complete the label directory of `settings.unlabeled`, and return the teacher's name.

    Args:
        settings: The user's settings.
        labeled: The user's labels, which train the default teacher and select the thresholds.
        directory: The label directory. An interrupted run with the same inputs is resumed.
        seconds: The time budget, of which this takes a part. It may be infinite.
        observer: Receives messages and progress.

    Raises:
        InputError: The teacher lacks a class of `labeled`, or finds no object.
    """
    files = [
        file.absolute() for file in list_sources(settings.unlabeled, directory.parent).values()
    ]
    model = find_model(settings.teacher, settings.root) if settings.teacher else None
    model_files = (
        [*sorted(model.glob("model.*")), model][: -1 if model.is_dir() else None] if model else []
    )
    inputs = [
        settings.teacher and str(settings.teacher),
        settings.model_options,
        settings.classes,
        labeled and labeled.fingerprint,
    ]
    key = compute_digest([*inputs, compute_file_signature(files + model_files)])
    _reset_directory(directory, _Inputs(key, _format_flags(settings)))
    if (directory / RECORD_FILE).exists():
        return read_record(directory / RECORD_FILE, ModelLabelRecord).teacher
    if not model:
        assert labeled
        model = directory / TEACHER_DIRECTORY
        _train_teacher(settings, labeled, model, TEACHER_TIME_FRACTION * seconds, observer)

    name = str(settings.teacher or "the trained teacher")
    deadline = time.monotonic() + LABELING_TIME_FRACTION * seconds
    selection = _open_teacher(settings, model, labeled)
    thresholds = selection.own_thresholds
    if labeled:
        observer.say(f"Choosing the thresholds of {name} on the validation images.")
        thresholds = choose_thresholds(selection, labeled.splits["val"])
    observer.say(f"Labeling {pluralize(len(files), 'file')} with {name}.")
    reported_at = time.monotonic()

    def report_progress(file_count: int) -> None:
        nonlocal reported_at
        if time.monotonic() > reported_at + REPORT_INTERVAL_SECONDS:
            reported_at = time.monotonic()
            observer.say(f"Labeled {file_count:,} of {len(files):,} files.")

    def report_skip(reason: str) -> None:
        observer.say(f"Skipped {reason}")

    arguments = files, directory, deadline, report_progress, report_skip
    if (file_count := write_model_labels(selection, thresholds, *arguments)) < len(files):
        observer.say(
            f"Labeled a random {file_count:,} files, as more would take too much of --time."
        )
    found = {
        box.label for _, boxes in iter_label_lines(directory) for box in boxes if not box.crowd
    }
    if not (found or (labeled and get_scored_classes(labeled.splits.get("train", ())))):
        raise InputError(f"{name} finds no object in --unlabeled, so there is nothing to train on.")
    is_kept = np.array([bool(labeled or settings.classes) or c in found for c in selection.classes])
    classes = tuple(np.array(selection.classes, object)[is_kept])
    write_record(
        directory / RECORD_FILE,
        ModelLabelRecord(name, classes, tuple(thresholds[is_kept].tolist())),
    )
    return name


def check_same_flags(settings: Settings, directory: Path) -> None:
    """Raise `InputError` if the label `directory` has another `--unlabeled` or `--teacher`."""
    if (flags := read_record(directory / INPUTS_FILE, _Inputs).flags) != _format_flags(settings):
        raise build_changed_flags_error(directory.parent, flags)


def _format_flags(settings: Settings) -> str:
    paths = sorted({format_source_name(Path(path).resolve()) for path in settings.unlabeled})
    teacher = f"--teacher {Path(settings.teacher)}" if settings.teacher else "and no --teacher"
    return " ".join([*(f"--unlabeled {path}" for path in paths), teacher])


def _reset_directory(directory: Path, inputs: _Inputs) -> None:
    """Empty `directory` unless it was written from `inputs`."""
    if (path := directory / INPUTS_FILE).exists():
        if read_record(path, _Inputs) == inputs:
            return
        shutil.rmtree(directory)
    elif any(directory.glob("[!.]*")):
        raise InputError(f"{directory} has content that lpsearch did not write. Move it away.")
    write_record(path, inputs)


def _open_teacher(settings: Settings, model: Path, labeled: Dataset | None) -> ClassSelection:
    detector = open_detector(model, select_options(model, settings.model_options), settings.device)
    classes = labeled.classes if labeled else settings.classes
    hint = (
        "Its objects would be learned as background. Match it with --class-map "
        "TEACHER_NAME=DATASET_NAME, or leave it out with --classes."
    )
    return select_own_classes(detector, classes, "class for the teacher", hint)


def _train_teacher(
    settings: Settings, dataset: Dataset, directory: Path, seconds: float, observer: Observer
) -> None:
    device = select_device(settings.device)
    configure_training_process(get_core_count())
    if record := read_training_record(directory):
        candidate = record.candidate
    else:
        flip = settings.fixed.get("flip", choose_flip(dataset)[0])
        preset = PRESETS["deep" if settings.from_scratch else "mobile"]
        threshold = settings.fixed.get("repeat_threshold", DEFAULT_REPEAT_THRESHOLD)
        choices = {"repeat_threshold": threshold}
        candidate = apply_overrides(preset, choices | ({} if flip is None else {"flip": flip}))
        candidate = _plan_teacher(candidate, dataset, device, seconds)
    size, epochs = candidate.architecture.image_size, candidate.recipe.epochs
    observer.say(
        f"Training a teacher at {size} px for {pluralize(epochs, 'epoch')} on {device}. "
        "--teacher MODEL uses an existing one."
    )
    data = cache_images(dataset, [size])
    job = TrainingJob(candidate, settings.seed, data, directory, device, data_source=dataset.source)
    monitor = ProgressMonitor(observer, "teacher", epochs)
    try:
        accuracy = run_training_job(job, monitor, monitor.report_epoch).accuracy
    except (FloatingPointError, MemoryError) as error:
        raise InputError(f"The teacher could not be trained: {error}. Pass a --teacher.") from error
    assert accuracy
    observer.say(
        f"The teacher scores mAP50-95 {accuracy.map50_95:.3f}. It is kept for a resumed run, and "
        f"is a MODEL for any command: {directory}"
    )


def _plan_teacher(preset: Candidate, dataset: Dataset, device: str, seconds: float) -> Candidate:
    """Return `preset` at the largest size whose schedule fits `seconds`, for as long as fits."""
    image_count, usual_size = (
        len(dataset.splits["train"]),
        schedule.get_image_size_range(dataset)[-1],
    )
    recommended, maximum = (
        schedule.get_recommended_epochs(image_count),
        schedule.get_max_epochs(image_count),
    )
    size, epochs = usual_size, TEACHER_SCHEDULE_FACTOR * recommended
    if math.isfinite(seconds):
        timed = apply_overrides(preset, {"image_size": size})
        image_s = measure_seconds_per_image(timed, cache_images(dataset, [size]), device)
        sizes = schedule.get_image_size_range(dataset, schedule.LONG_UPPER_SIZE)
        affordable = {s: seconds / (image_count * image_s * (s / size) ** 2) for s in sizes}
        fitting = (
            s for s in sizes if affordable[s] >= (maximum if s > usual_size else recommended / 2)
        )
        size = max(fitting, default=sizes[0])
        epochs = max(int(affordable[size]), 1)
    return apply_overrides(preset, {"image_size": size, "epochs": min(epochs, maximum)})
