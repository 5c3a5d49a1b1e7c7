"""Prepares a run's training data: the parent in `--init`, and the teacher's labels."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...blocks.config import Candidate
from ...blocks.detector import Detector, match_classes
from ...blocks.errors import InputError
from ...pipelines.data.config import DataChoice, Preprocessing
from ...pipelines.data.dataset import Dataset, get_scored_classes
from ...pipelines.data.inherited_images import inherit_memberships
from ...pipelines.data.membership import SplitMembership
from ...pipelines.inference.detectors import is_third_party
from ...pipelines.inference.model_loader import load_membership
from ...pipelines.models.deployment import AS_TRAINED
from ...pipelines.models.metadata import METADATA_FILE, WEIGHTS_FILE, Lineage, TrainingRecord
from ...pipelines.models.serialization import read_tensors
from ...pipelines.utils.serialization import read_record
from ..config.settings import Settings
from ..scheduling.inheritance import get_backbone_key
from ..storage.model_resolver import OnnxModel, PresetModel, find_model, resolve_model
from .callbacks import Observer
from .preflight import build_changed_flags_error, reload_dataset, resolve_data
from .teaching import LABEL_DIRECTORY, check_same_flags, ensure_model_labels


class Parent(NamedTuple):
    """The trained model that `--init` names."""

    name: str
    directory: Path
    training: TrainingRecord

    @property
    def weights(self) -> Path:
        return self.directory / WEIGHTS_FILE


class TrainingData(NamedTuple):
    source: DataChoice
    dataset: Dataset
    lineage: Lineage


def resolve_parent(settings: Settings) -> Parent | None:
    """Return the model of `settings.init`, or None. A variant stands for its trained weights.

    Raises:
        InputError: It has no PyTorch weights, or `settings.from_scratch` is set too.
    """
    if (name := settings.init) is None:
        return None
    if settings.from_scratch:
        raise InputError("--init starts from trained weights, so it excludes --from-scratch.")
    model = resolve_model(name, settings.root, allow_preset=not Path(name).exists())
    if isinstance(model, OnnxModel):
        raise InputError(
            f"--init {name} has no PyTorch weights. Pass a trial, or the output of `train`."
        )
    directory = (
        model if isinstance(model, PresetModel) else replace(model, deployment=AS_TRAINED)
    ).path
    return Parent(
        str(name), directory.absolute(), read_record(directory / METADATA_FILE, TrainingRecord)
    )


def check_backbone(parent: Parent, candidate: Candidate) -> None:
    """Raise `InputError` unless the backbone of `parent` contains that of `candidate`."""
    own, other = candidate.architecture, parent.training.candidate.architecture
    if get_backbone_key(own) != get_backbone_key(other) or own.depth > other.depth:
        values = (f"{a.backbone} at width {a.width:g} and depth {a.depth:g}" for a in (other, own))
        raise InputError(
            "--init {} has the backbone {}, so nothing can be inherited by {}. Leave the backbone, "
            "its width and `pretrained` as they are.".format(parent.name, *values)
        )


def describe_inheritance(parent: Parent, candidate: Candidate, classes: tuple[str, ...]) -> str:
    """Return what `candidate` with `classes` inherits from `parent`, and what it does not."""
    parent_classes = parent.training.classes
    detector = Detector(candidate.architecture, len(classes))
    components = detector.inherit_weights(read_tensors(parent.weights), classes, parent_classes)
    labels = match_classes(classes, parent_classes)
    parts = {
        "New classes": [name for name, label in zip(classes, labels, strict=True) if label is None],
        "Dropped, as the data lacks them": [
            n for i, n in enumerate(parent_classes) if i not in labels
        ],
        "Not inherited, as their shapes or inputs differ": components,
    }
    sentences = [f"{title}: {', '.join(names)}." for title, names in parts.items() if names]
    return " ".join([f"Starting from the weights of {parent.name}.", *sentences])


def load_labeled_data(settings: Settings) -> Dataset | None:
    """Load the user's labels. With `settings.unlabeled`, they may lack training images, or be none.

    Raises:
        InputError: The dataset is invalid, or the settings of the teacher are.
    """
    if settings.teacher and not settings.unlabeled:
        raise InputError("--teacher labels the images in --unlabeled. Pass that too.")
    if not settings.unlabeled:
        return resolve_data(settings.data).load()
    dataset = settings.data and settings.data.make_absolute().load(for_training=False)
    if dataset and (
        "val" not in dataset.splits or get_scored_classes(dataset.splits.get("train", ()))
    ):
        return resolve_data(settings.data).load()
    if not settings.teacher:
        raise InputError("Without labeled training images, --unlabeled needs a --teacher.")
    return dataset


def prepare_training_data(
    settings: Settings,
    parent: Parent | None,
    labeled: Dataset | None,
    directory: Path,
    seconds: float,
    observer: Observer,
) -> TrainingData:
    """Exclude the images that ancestors have seen from validation, and add the teacher's labels.

    Args:
        settings: The user's settings.
        parent: The result of `resolve_parent`.
        labeled: The result of `load_labeled_data`.
        directory: That of the study or the model, whose lock is held.
        seconds: The run's time budget, or infinity.
        observer: Receives messages and progress.
    """
    source = _get_source(settings, directory)
    models = [parent.directory] if parent else []
    if settings.teacher and not is_third_party(
        teacher := find_model(settings.teacher, settings.root)
    ):
        models.append(teacher)
    data = labeled and labeled.source
    ancestors: list[SplitMembership] = [*filter(None, (load_membership(m, data) for m in models))]
    dataset, teacher_name = labeled and inherit_memberships(labeled, ancestors), None
    if settings.unlabeled:
        label_directory = directory / LABEL_DIRECTORY
        teacher_name = ensure_model_labels(settings, dataset, label_directory, seconds, observer)
        # Agreement with a teacher stays valid on the images that it was trained on.
        dataset = inherit_memberships(
            source.load(), ancestors[: len(ancestors) if labeled else bool(parent)]
        )
    assert dataset
    return TrainingData(source, dataset, _build_lineage(parent, teacher_name, dataset))


def reload_training_data(
    settings: Settings,
    parent: Parent | None,
    directory: Path,
    preprocessing: Preprocessing,
    stored: Lineage,
) -> TrainingData:
    """Like `prepare_training_data`, for a run that resumes with its split and model labels.

    Raises:
        InputError: `--init`, `--unlabeled` or `--teacher` differs from the earlier run's.
    """
    if bool(settings.unlabeled) != bool(stored.teacher):
        flags = "--unlabeled" if stored.teacher else "no --unlabeled"
        raise build_changed_flags_error(directory, flags)
    if settings.unlabeled:
        check_same_flags(settings, directory / LABEL_DIRECTORY)
    source = _get_source(settings, directory)
    dataset = reload_dataset(source, directory, preprocessing)
    lineage = _build_lineage(parent, stored.teacher, dataset)
    if lineage.init_digest != stored.init_digest:
        flags = f"the weights of --init {stored.init}" if stored.init else "no --init"
        raise build_changed_flags_error(directory, flags)
    return TrainingData(source, dataset, lineage)


def _get_source(settings: Settings, directory: Path) -> DataChoice:
    if not settings.unlabeled:
        return resolve_data(settings.data)
    labels = str((directory / LABEL_DIRECTORY).resolve())
    return replace((settings.data or DataChoice(labels)).make_absolute(), model_labels=labels)


def _build_lineage(parent: Parent | None, teacher: str | None, dataset: Dataset) -> Lineage:
    digest = parent and hashlib.sha256(parent.weights.read_bytes()).hexdigest()[:16]
    return Lineage(parent and parent.name, digest, teacher, dataset.model_label_digest)
