"""Evaluation of a stored model, on a study's cached dataset or on any dataset with its classes."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ...blocks.errors import InputError, build_unknown_name_error
from ..data.config import DataChoice
from ..data.dataset import Dataset, Sample, get_scored_classes
from ..data.image_cache import CachedDataset, cache_images
from ..data.split_labels import SplitLabels, stack_labels
from ..data.splits import NotTrainableError
from ..data.unseen_images import ALL_IMAGES_SPLIT, is_automatic_split, select_unseen_samples
from ..evaluation.evaluator import MapFunction, assess_detections, detect_split
from ..evaluation.metrics import MIN_SCORE, ImageDetections
from ..evaluation.operating_points import check_min_recall
from ..evaluation.results import Assessment
from ..export.metadata import ExportMetadata
from ..export.onnx_model import ThirdPartyModelError
from ..models.metadata import TrainingRecord
from ..models.precision import Precision
from ..runtimes.third_party import ThirdPartyDetector
from ..utils.concurrency import map_in_parallel
from ..utils.serialization import compute_digest
from .detectors import (
    ClassSelection,
    detect_image_file,
    is_hub_model,
    open_detector,
    reject_options,
    rename_classes,
)
from .model_loader import LoadedModel, open_model, recover_membership
from .options import DEFAULT_OPTIONS, ModelOptions
from .predict import format_source_name
from .third_party import list_caveats

MAX_THIRD_PARTY_BOXES = 300  # per image, as in the exporters' own evaluation
# The largest difference in mAP50-95 between processors.
MAP_TOLERANCES = {Precision.FP32: 0.003, Precision.INT8: 0.025}


def load_split(data: DataChoice, split: str | None = None) -> tuple[Dataset, str]:
    """Load a dataset, and resolve the name of the split to evaluate.

    Args:
        data: The dataset to load.
        split: Defaults to "val", or else "test". For a dataset without splits it defaults to
            "all", and "val" is the automatic split.

    Returns:
        The dataset and the split's name, which are the arguments of `score_model`.

    Raises:
        InputError: The dataset cannot be read, or has no such split.
    """
    dataset = data.load(for_training=False)
    names = [name for name, samples in dataset.splits.items() if samples]
    if split in (None, ALL_IMAGES_SPLIT) and names == ["train"]:
        splits = {ALL_IMAGES_SPLIT: dataset.splits["train"]}
        return dataclasses.replace(dataset, splits=splits), ALL_IMAGES_SPLIT
    lacks_validation = split == "val" and "val" not in names
    if "train" in names and (lacks_validation or (len(data.paths) > 1 and split in (None, "val"))):
        return data.load(), "val"  # the automatic split, as in training
    split = split or ("val" if "val" in names else "test")
    if split not in names:
        raise build_unknown_name_error("--split", split, names)
    return dataset, split


def score_model(
    model: Path,
    dataset: Dataset,
    split: str,
    device: str | None = None,
    *,
    options: ModelOptions = DEFAULT_OPTIONS,
    min_recall: Mapping[str, float] | None = None,
) -> Assessment:
    """Evaluate a model on the images of a split that it was not trained on.

    Precision, recall and the errors are at the model's own score thresholds.

    Args:
        model: A model from lpsearch, another tool's ONNX file, or `hf:NAME`. The last two are
            scored on all images, and on the classes that they share with `dataset`.
        dataset: Its classes are matched to the model's by name.
        split: The split's name. No image is excluded from "train".
        device: The PyTorch device for a trained directory. See `open_model` for None.
        options: What the model leaves open.
        min_recall: By class name, a recall for which the threshold is lowered on these images.

    Raises:
        InputError: No remaining image has boxes, or `dataset` has classes that the model lacks.
    """
    check_min_recall(min_recall := min_recall or {}, dataset.classes)
    try:
        loaded = None if is_hub_model(model) else open_model(model, device)
    except ThirdPartyModelError:
        loaded = None
    if not loaded:
        selection = ClassSelection(open_detector(model, options, device), dataset.classes)
        return _score_third_party(model, selection, dataset.splits[split], min_recall)
    reject_options(model, options, "layout", "class_names", "input_size")
    loaded = loaded._replace(metadata=_rename_classes(loaded.metadata, options))
    return _score_own_model(model, loaded, dataset, split, min_recall)


def _rename_classes(
    metadata: TrainingRecord | ExportMetadata, options: ModelOptions
) -> TrainingRecord | ExportMetadata:
    classes = tuple(rename_classes(metadata.classes, options.class_map))
    if len(set(classes)) < len(classes):
        raise InputError("--class-map cannot merge classes of a model from lpsearch in `eval`.")
    return replace(metadata, classes=classes)


def detect_samples(selection: ClassSelection, samples: Sequence[Sample]) -> list[ImageDetections]:
    """Run the detector of `selection` on the files of `samples`, with a threshold for mAP."""
    selection.set_thresholds(MIN_SCORE)
    detector, max_boxes = selection.detector, selection.detector.max_boxes
    detector.max_boxes = max(MAX_THIRD_PARTY_BOXES, *(len(sample.labels) for sample in samples))
    try:
        results = map_in_parallel(partial(detect_image_file, detector), (s.image for s in samples))
        return [selection.convert_detections(detections) for detections, _ in results]
    finally:
        detector.max_boxes = max_boxes


def _score_third_party(
    model: Path, selection: ClassSelection, samples: list[Sample], min_recall: Mapping[str, float]
) -> Assessment:
    detector, classes, notes = selection.detector, selection.classes, []
    is_shared = np.array([name in selection.shared for name in classes])
    scored = [s.select_boxes(is_shared[s.labels]) for s in samples]
    own_names = ", ".join(dict.fromkeys(filter(None, detector.classes)))
    if not get_scored_classes(scored):
        raise InputError(
            f"{model} has none of the dataset's labeled classes, {', '.join(classes)}. Its own "
            f"are {own_names}. Match them with --class-map MODEL_NAME=DATASET_NAME."
        )
    if missing := [name for name in classes if name not in selection.shared]:
        notes.append(
            f"It is scored on {', '.join(selection.shared)} only, as it has no class named "
            f"{' or '.join(missing)}. --class-map MODEL_NAME=DATASET_NAME matches other names."
        )
    notes += list_caveats(detector.session) if isinstance(detector, ThirdPartyDetector) else []
    min_score, detections = (
        float(selection.own_thresholds.min()),
        detect_samples(selection, samples),
    )
    labels = SplitLabels(stack_labels(scored))
    assessment = assess_detections(labels, detections, classes, min_score, min_recall=min_recall)
    notes.append("Its training images are unknown, so none is excluded.")
    return replace(
        _add_image_paths(assessment, samples), excluded_image_count=0, notes=tuple(notes)
    )


def _add_image_paths(assessment: Assessment, samples: Sequence[Sample]) -> Assessment:
    errors = (
        replace(e, image=format_source_name(samples[e.index].image)) for e in assessment.errors
    )
    return replace(assessment, errors=tuple(errors))


def _score_own_model(
    model: Path, loaded: LoadedModel, dataset: Dataset, split: str, min_recall: Mapping[str, float]
) -> Assessment:
    assess_samples = partial(_assess_samples, loaded, min_recall)
    metadata, training, membership = loaded.metadata, loaded.training, loaded.membership
    if split == "train":
        return assess_samples(dataset, split, dataset.splits[split], excluded_count=0)
    if membership := membership or (training and recover_membership(training, dataset.source)):
        samples, excluded_count = select_unseen_samples(dataset, split, membership)
        if excluded_count and not get_scored_classes(samples):
            raise InputError(
                f"No labeled image is left to score: {model} was, or may have been, trained on "
                f"{excluded_count:,} of these images or on their near-duplicates. Pass other "
                "--data, or --split train to score training images."
            )
        return assess_samples(dataset, split, samples, excluded_count)

    # An export in format version 1 can identify its dataset only by reproducing its validation mAP.
    if dataset.source and metadata.accuracy and is_automatic_split(dataset, split):
        with suppress(NotTrainableError):
            original = dataset.source.load(format_version=1)
            assessment = assess_samples(original, split, original.splits["val"])
            error = abs(assessment.accuracy.map50_95 - metadata.accuracy.map50_95)
            if error <= MAP_TOLERANCES[getattr(metadata, "dtype", Precision.FP32)]:
                excluded_count = len(original.splits["train"]) if split == ALL_IMAGES_SPLIT else 0
                return replace(assessment, excluded_image_count=excluded_count)
            if split == "val":
                return assessment
    return assess_samples(dataset, split, dataset.splits[split])


def assess(model: Path, data: CachedDataset, split: str, device: str) -> Assessment:
    """Evaluate a model on a whole split of a cached dataset.

    Args:
        model: A trained directory, an export directory or an ONNX file from lpsearch.
        data: Cached at the model's image size, with the same classes in the same order.
        split: "val" selects the score threshold with the best F1. Other splits use the model's.
        device: The PyTorch device for a trained directory.

    Raises:
        InputError: The classes of `data` differ from the model's.
    """
    loaded = open_model(model, device)
    if loaded.metadata.classes != data.classes:
        raise InputError(
            f"{model} has the classes {', '.join(loaded.metadata.classes)}, but the dataset has "
            f"{', '.join(data.classes)}. `lpsearch eval` matches classes by name."
        )
    return _assess_split(loaded, data, split, tune_threshold=split == "val")


def _assess_split(
    model: LoadedModel,
    data: CachedDataset,
    split: str,
    tune_threshold: bool,
    min_recall: Mapping[str, float] | None = None,
    map_batches: MapFunction = map,
) -> Assessment:
    shape, accuracy = model.metadata.shape, model.metadata.accuracy
    min_score = accuracy.min_score if accuracy and not tune_threshold else None
    cached_split = data.open_split(split, shape.image_size)
    detections = detect_split(model.network, shape, cached_split, map_batches)
    thresholds = getattr(model.metadata, "class_min_scores", None)
    return assess_detections(
        cached_split, detections, data.classes, min_score, thresholds, min_recall
    )


def _assess_samples(
    model: LoadedModel,
    min_recall: Mapping[str, float],
    dataset: Dataset,
    split: str,
    samples: list[Sample],
    excluded_count: int | None = None,
) -> Assessment:
    """Cache `samples` of `dataset` with the model's classes and preprocessing, and assess them."""
    classes = model.metadata.classes
    digests = [sample.digest for sample in samples]
    subset = dataclasses.replace(
        dataset,
        classes=classes,
        splits={"val": _remap_labels(samples, dataset.classes, classes)},
        fingerprint=compute_digest([dataset.fingerprint, classes, split, digests]),
        preprocessing=model.metadata.preprocessing,
    )
    data = cache_images(subset, [model.metadata.shape.image_size], ["val"])
    map_batches = map_in_parallel if model.is_single_threaded else map
    assessment = _assess_split(
        model, data, "val", tune_threshold=False, min_recall=min_recall, map_batches=map_batches
    )
    return replace(_add_image_paths(assessment, samples), excluded_image_count=excluded_count)


def _remap_labels(
    samples: list[Sample], dataset_classes: tuple[str, ...], model_classes: tuple[str, ...]
) -> list[Sample]:
    """Convert the labels of `samples` from indices into `dataset_classes` to `model_classes`."""
    model_labels = {name: label for label, name in enumerate(model_classes)}
    mapping = np.array([model_labels.get(name, -1) for name in dataset_classes])
    labels = np.unique(np.concatenate([sample.labels for sample in samples])).tolist()
    if unknown_classes := [dataset_classes[label] for label in labels if mapping[label] < 0]:
        raise InputError(
            f"The dataset has boxes of {', '.join(unknown_classes)}, but the model's classes are "
            f"{', '.join(model_classes)}. Pass --classes with the names that both have."
        )
    return [dataclasses.replace(sample, labels=mapping[sample.labels]) for sample in samples]
