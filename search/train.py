"""The entry point for training one model outside a study."""

import math
import os
import tempfile
from pathlib import Path

from ..blocks.config import Choice
from ..blocks.errors import InputError
from ..blocks.overrides import apply_overrides
from ..blocks.plugins import load_plugins
from ..pipelines.data.dataset import Dataset
from ..pipelines.data.frame_spec import derive_frame_spec, override_frame_size
from ..pipelines.data.image_cache import cache_images
from ..pipelines.data.input_shape import list_smaller_sizes
from ..pipelines.data.membership import read_membership
from ..pipelines.energy import TargetSettings, open_target
from ..pipelines.export.onnx_model import open_model_file
from ..pipelines.export.variants import ensure_variant
from ..pipelines.models.deployment import DeploymentConfig
from ..pipelines.models.device import configure_training_process, select_device
from ..pipelines.models.metadata import METADATA_FILE, WEIGHTS_FILE
from ..pipelines.models.serialization import read_tensor_metadata
from ..pipelines.profiling.measurement import GraphSpec
from ..pipelines.profiling.profiler import build_artifact, measure_network_and_frame, select_runtime
from ..pipelines.training import schedule
from ..pipelines.training.checkpoint import read_training_record
from ..pipelines.training.job import MAX_CURVE_POINTS, TrainingJob, run_training_job
from ..pipelines.training.sampling import DEFAULT_REPEAT_THRESHOLD
from ..pipelines.utils.filesystem import (
    acquire_exclusive_lock,
    get_cache_directory,
    open_scratch_directory,
)
from ..pipelines.utils.serialization import compute_digest
from ..pipelines.utils.system import get_core_count
from .analysis.recommendation import diagnose_low_accuracy, has_learned
from .analysis.results import Result, get_measurement_fields, get_training_fields
from .config.settings import Settings
from .engine.callbacks import Observer
from .engine.lineage import (
    check_backbone,
    describe_inheritance,
    load_labeled_data,
    prepare_training_data,
    reload_training_data,
    resolve_parent,
)
from .engine.preflight import choose_flip, report_dataset
from .engine.training_progress import ProgressMonitor
from .storage.model_resolver import (
    ModelReference,
    PresetModel,
    get_training_candidate,
    has_explicit_flip,
    resolve_trainable_model,
    resolve_trial,
)
from .tracking.training_run import log_training

FINE_TUNING_EPOCH_FRACTION = 1 / 3  # of the default schedule
MAX_EVALUATION_FRACTION = 0.3  # in images; up to this, every point of the curve is scored


def train_model(
    model: str | Path | None, out: Path, settings: Settings, observer: Observer | None = None
) -> Result:
    """Train one model, or resume from the checkpoint in `out`, and log it to MLflow.

    Args:
        model: A preset, trial, trained directory or exported ONNX file. Its hyperparameters are
            used, not its weights. A preset takes precedence over a directory of the same name.
            None selects those of `settings.init`.
        out: The output directory.
        settings: The dataset, parent, teacher, overrides, training device and measurement target.
        observer: Receives messages and progress.

    Returns:
        The validation accuracy, with costs from a quick measurement.

    Raises:
        InputError: `model` is unknown or quantized, `out` is locked or has foreign content, or
            training diverges or runs out of memory.
    """
    # The lock file is in the cache, so that `out` contains only the model.
    lock = get_cache_directory("locks") / compute_digest(os.fsencode(out.resolve()))
    with acquire_exclusive_lock(lock, f"Another process is training into {out}. Wait for it."):
        return _train_model(model, out, settings, observer or Observer())


def _has_foreign_content(out: Path) -> bool:
    if (out / WEIGHTS_FILE).exists() and not (out / METADATA_FILE).exists():
        try:
            # Succeeds for lpsearch's own weights, left by a kill before the metadata was written.
            read_tensor_metadata(out / WEIGHTS_FILE)
        except InputError:
            return True
    return out.is_file()


def _train_model(
    model: str | Path | None, out: Path, settings: Settings, observer: Observer
) -> Result:
    load_plugins(settings.config.plugins)
    parent = resolve_parent(settings)
    if not (name := model or (parent and parent.directory)):
        raise InputError("Name a MODEL to train, such as the preset `mobile`, or pass --init.")
    if parent and parent.directory.resolve() == out.resolve():
        raise InputError(
            f"--out {out} is the model in --init, which would be lost. Choose another."
        )
    reference = resolve_trainable_model(name, settings.root, usage="lpsearch train {}")
    candidate = apply_overrides(reference.candidate, settings.fixed)  # before loading the dataset
    if parent:
        check_backbone(parent, candidate)
    device, checkpoint = select_device(settings.device), read_training_record(out)
    _check_output_directory(out)
    if checkpoint:
        prepared = reload_training_data(
            settings, parent, out, checkpoint.preprocessing, checkpoint.lineage
        )
    else:
        prepared = prepare_training_data(
            settings, parent, load_labeled_data(settings), out, math.inf, observer
        )
    source, dataset, lineage = prepared
    report_dataset(dataset, settings.is_synthetic, observer)

    defaults = _choose_defaults(
        reference, dataset, is_fine_tuning=bool(parent), has_own_schedule=bool(model)
    )
    if isinstance(reference, PresetModel):
        stored = checkpoint and checkpoint.candidate.recipe
        defaults["repeat_threshold"] = (
            stored.repeat_threshold if stored else DEFAULT_REPEAT_THRESHOLD
        )
    if "flip" not in settings.fixed and not has_explicit_flip(reference):
        flip, flip_note = (
            (checkpoint.candidate.recipe.flip, None) if checkpoint else choose_flip(dataset)
        )
        defaults |= {} if flip is None else {"flip": flip}
        if flip_note:
            observer.say(flip_note)
    candidate = apply_overrides(get_training_candidate(reference), defaults | settings.fixed)
    size, epochs, title = (
        candidate.architecture.image_size,
        candidate.recipe.epochs,
        str(model or out),
    )
    if parent:
        observer.say(describe_inheritance(parent, candidate, dataset.classes))
    resumed = f", from epoch {len(checkpoint.history)}" if checkpoint else ""
    observer.say(f"Training {title} at {size} px for {epochs} epochs on {device}{resumed}.")

    frame = override_frame_size(derive_frame_spec(dataset), settings.frame_size)
    target = settings.target or TargetSettings()
    with open_target(target) as connection, open_scratch_directory(out) as scratch:
        configure_training_process(get_core_count())
        data = cache_images(dataset, [size])
        cache_images(dataset, list_smaller_sizes(size, candidate.recipe.min_image_size), ["val"])
        graph = GraphSpec(candidate.architecture, len(data.classes), data.aspect)
        select_runtime(connection, graph, observer.say)
        deployment = DeploymentConfig(runtime=connection.runtime)
        artifact = build_artifact(graph, scratch, runtime=deployment.runtime)
        artifact = artifact._replace(frame=frame, preprocessing=dataset.preprocessing)
        [costs] = measure_network_and_frame([artifact], connection, precise=False)
        if connection.frame_warning:
            observer.say(connection.frame_warning)
    train_count, val_count = (len(dataset.splits[split]) for split in ("train", "val"))
    job = TrainingJob(
        candidate,
        settings.seed,
        data,
        out,
        device,
        target=target,
        data_source=source,
        frame=frame,
        scores_full_curve=MAX_CURVE_POINTS * val_count
        <= MAX_EVALUATION_FRACTION * epochs * train_count,
        scores_sizes=True,
        parent_weights=parent and parent.weights,
        parent_classes=parent and parent.training.classes,
        lineage=lineage,
    )
    monitor = ProgressMonitor(observer, title, epochs)
    try:
        training = run_training_job(job, monitor, monitor.report_epoch)
    except FloatingPointError as error:
        raise InputError(f"{error}, with another --out.") from error
    except MemoryError as error:
        raise InputError(f"{error}\nTry a smaller --image-size, or a smaller model.") from error
    accuracy = (
        training.accuracy
        if deployment.is_onnx
        else open_model_file(ensure_variant(out, deployment, data))[1].accuracy
    )
    assert accuracy
    fields = get_training_fields(training, accuracy) | get_measurement_fields(*costs, frame)
    result = Result(model=f"{out}{deployment.suffix}", runtime=deployment.runtime, **fields)
    if not has_learned(result):
        observer.say(diagnose_low_accuracy(result, train_count, source.paths))
    if better := model and find_better_trial(model, out, settings.root):
        observer.say(
            f"This training ended at mAP50-95 {result.map50_95:.3f}, below the "
            f"{better.map50_95:.3f} of {better.model} on the same images. Deploy that trial."
        )
    if error := log_training(settings.root, out, result):
        observer.say(f"MLflow could not be updated ({error}).")
    return result


def _check_output_directory(out: Path) -> None:
    read_membership(out)  # raises if lpsearch did not write that file
    if _has_foreign_content(out):
        raise InputError(f"--out {out} has content that lpsearch did not write. Choose another.")
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()  # fail before training if `out` is not writable


def _choose_defaults(
    reference: ModelReference, dataset: Dataset, is_fine_tuning: bool, has_own_schedule: bool
) -> dict[str, Choice]:
    """Return the size and epochs that suit `dataset`, unless `reference` has its own."""
    fraction = FINE_TUNING_EPOCH_FRACTION if is_fine_tuning else 1
    epochs = math.ceil(fraction * schedule.get_max_epochs(len(dataset.splits["train"])))
    if isinstance(reference, PresetModel):
        return {"image_size": schedule.get_image_size_range(dataset)[-1], "epochs": epochs}
    return {} if has_own_schedule else {"epochs": epochs}


def find_better_trial(model: str | Path, out: Path, root: Path = Path()) -> Result | None:
    """Return the trial `model` under `root` if it scores above its retraining in `out`.

    The result is None if `model` is not a finished trial, or has other data or another size.
    """
    training, reference = read_training_record(out), resolve_trial(str(model), root)
    if not (reference and training and training.accuracy):
        return None
    study, number = reference.study, reference.trial.number
    if study.plan.resume_keys.get("data") != training.data_fingerprint:
        return None
    deployment = DeploymentConfig(training.shape.image_size).normalize(
        reference.candidate.architecture.image_size
    )
    score = study.find_final_score(number, deployment)
    if not score or score.accuracy.map50_95 <= training.accuracy.map50_95:
        return None
    return Result(
        model=f"{study.name}/{number}{deployment.suffix}", map50_95=score.accuracy.map50_95
    )
