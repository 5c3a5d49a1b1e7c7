"""The entry point that turns the paths of `--data` into a `Dataset`."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from ...blocks.errors import InputError, build_unknown_name_error
from ..utils.formatting import pluralize
from .annotations import Annotations
from .config import DataChoice, Preprocessing, ValueRange
from .dataset import BOX_FIELDS, Dataset, Splits, get_scored_classes
from .formats.registry import build_no_labels_error, read_annotations
from .image_metadata import ImageMetadata
from .membership import SplitMembership
from .merging import Part, merge_class_names, merge_splits
from .model_labels import add_model_labeled_samples, read_model_labels
from .path_names import SPLITS, is_generic_directory
from .review_file import MODEL_LABELED_NOTE, is_label_output
from .source import Source
from .splits import add_validation_split, check_trainable, collect_splits, note_leaks
from .validation import validate_annotations

PUBLIC_DATASET = "voc2007"
OUTLIER_FRACTION = 0.01  # of the images, whose extreme values may be clipped


def load_dataset(
    data: str | Path | Sequence[str | Path],
    *,
    images: Path | None = None,
    classes: Sequence[str] | None = None,
    for_training: bool = True,
    format_version: int = 2,
    membership: SplitMembership | None = None,
    model_labels: Path | None = None,
) -> Dataset:
    """Read a dataset, or several merged by class name, each with its own splits.

    Args:
        data: A directory, a YAML, JSON or XML file, a zip or `voc2007`; or a list of those.
        images: The directory of the images, if it is separate from the labels.
        classes: Keep the boxes of these classes, in this order. No image is removed.
        for_training: Ensure a "train" and a "val" split. Otherwise no split is created, and
            images without a split are returned as "train".
        format_version: 1 reproduces the splits and preprocessing of a result in that format.
        membership: The splits of an earlier run, which replace a new automatic split.
        model_labels: As in `DataChoice`. With them, the dataset needs no training images.

    Raises:
        InputError: The data is missing or ambiguous, or has too many errors.
    """
    arguments = [data] if isinstance(data, str | Path) else data
    paths = {_make_absolute(argument): str(argument) for argument in arguments}
    if images and not (images := _make_absolute(images)).is_dir():
        raise InputError(f"--images {images} is not a directory.")

    # Parse the labels, and map each dataset's class names to shared class ids.
    sources = [Source(_fetch(path), images, format_version) for path in paths.values()]
    extra_labels = None if model_labels in paths else model_labels
    formats, annotations = zip(*(_read_source(s, model_labels) for s in sources), strict=True)
    class_names, class_ids = _assign_class_ids(annotations, classes)

    # Validate and split each dataset separately.
    parts, notes, metadata = [], [], {}
    for path, source, labels, ids in zip(paths, sources, annotations, class_ids, strict=True):
        samples, source_metadata = validate_annotations(labels, ids, source)
        if not samples or not _list_classes(labels):
            raise build_no_labels_error(source)
        splits = collect_splits(samples, source)
        if is_validation_only := bool(extra_labels) and _is_validation_only(splits):
            splits.pop("train", None)
        has_automatic_split = (
            for_training
            and not is_validation_only
            and add_validation_split(splits, source, membership)
        )
        parts.append(Part(splits, set(ids.values()), has_automatic_split))
        prefix = f"{_get_name(path)}: " if len(paths) > 1 else ""
        notes += [prefix + note for note in source.diagnostics.notes]
        metadata |= source_metadata

    # Merge them, and check the result.
    splits = merge_splits(parts, notes, membership) if len(parts) > 1 else parts[0].splits
    if format_version > 1:
        note_leaks(splits, notes)
    fingerprint, model_label_digest = _compute_fingerprint(class_names, splits, metadata), None
    if extra_labels and "val" in splits:
        sources.append(source := Source(extra_labels, None, format_version))
        ids = {name: index for index, name in enumerate(class_names)}
        samples, extra_metadata = validate_annotations(read_model_labels(extra_labels), ids, source)
        splits = add_model_labeled_samples(splits, samples.get(None, []), class_names, notes)
        model_label_digest = _compute_fingerprint(
            class_names, splits, metadata := extra_metadata | metadata
        )
    if for_training:
        check_trainable(splits, class_names, notes)

    splits = {name: splits[name] for name in SPLITS if name in splits}
    train_metadata = [metadata[sample.image] for sample in splits.get("train", ())]
    preprocessing = _fit_preprocessing(train_metadata, format_version)
    choice = DataChoice(
        tuple(paths.values()),
        images and str(images),
        tuple(classes or ()) or None,
        model_labels and str(model_labels),
    )
    return Dataset(
        name=get_dataset_name(paths),
        format="+".join(dict.fromkeys(formats)),
        classes=class_names,
        splits=splits,
        problems=tuple(problem for source in sources for problem in source.diagnostics.problems),
        notes=(*notes, *_describe_ranges(preprocessing)),
        fingerprint=fingerprint,
        preprocessing=preprocessing,
        source=choice.make_absolute(),
        automatic_validation=frozenset(
            s.digest for part in parts if part.has_automatic_split for s in part.splits["val"]
        ),
        model_label_digest=model_label_digest,
    )


def _read_source(source: Source, model_labels: Path | None) -> tuple[str, Annotations]:
    if source.path == model_labels:
        return "model-labelled", read_model_labels(source.path)
    root = source.path if source.path.is_dir() else source.path.parent
    if is_label_output(root) or (root.name == "annotations" and is_label_output(root.parent)):
        source.diagnostics.notes.append(MODEL_LABELED_NOTE)
    return read_annotations(source)


def _is_validation_only(splits: Splits) -> bool:
    return "val" in splits and not get_scored_classes(splits.get("train", ()))


def get_dataset_name(paths: Iterable[str | Path]) -> str:
    """Return a short name for the dataset at `paths`, without reading it."""
    return "+".join(_get_name(path) for path in dict.fromkeys(map(_make_absolute, paths)))


def summarize_dataset(dataset: Dataset) -> list[str]:
    """Return lines for the terminal with the size, notes and first problem of `dataset`."""
    sizes = []
    for name, samples in dataset.splits.items():
        box_count = sum(len(sample.boxes) for sample in samples)
        sizes.append(f"{name} {pluralize(len(samples), 'image')}, {pluralize(box_count, 'box')}")
    title = f"{dataset.name} ({dataset.format}, {pluralize(len(dataset.classes), 'class')})"
    lines = [f"{title}: {'; '.join(sizes)}", *dataset.notes]
    if problems := dataset.problems:
        count = pluralize(len(problems), "problem")
        lines.append(f"Skipped {count}, which `lpsearch data PATH` lists. The first: {problems[0]}")
    return lines


def _make_absolute(path: str | Path) -> Path:
    """Symlinks are not resolved, so that related files are searched next to the link."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _fetch(argument: str) -> Path:
    """Return the local path for a `--data` argument, after any download or extraction."""
    # The imports are lazy because both modules import filelock, which is slow.
    if not (path := _make_absolute(argument)).exists():
        if argument.lower() != PUBLIC_DATASET:
            expected = f"a directory, a YAML, JSON or XML file, a zip, or {PUBLIC_DATASET}"
            raise InputError(f"{argument} does not exist. Pass {expected}.")
        from .public_datasets import fetch_voc2007

        return fetch_voc2007()
    if path.is_file() and path.suffix.lower() == ".zip":
        from .archives import extract_archive

        return extract_archive(path)
    return path


def _get_name(path: Path) -> str:
    """Return the name of the zip or directory. File names such as `data.yaml` are generic."""
    if path.suffix.lower() == ".zip":
        return path.stem
    names = (parent.name for parent in (path.parents if path.is_file() else (path, *path.parents)))
    return next(name for name in names if not is_generic_directory(name)) or "data"


def _list_classes(annotations: Annotations) -> list[str]:
    used = {box.label for entry in annotations.entries for box in entry.labels.boxes}
    return list(dict.fromkeys([*annotations.classes, *sorted(used)]))


def _assign_class_ids(
    annotations: Sequence[Annotations], requested: Sequence[str] | None
) -> tuple[tuple[str, ...], list[dict[str, int]]]:
    """Return the merged class names, and for each dataset the ids of its own class names."""
    mappings = merge_class_names([_list_classes(labels) for labels in annotations])
    names = tuple(dict.fromkeys(name for mapping in mappings for name in mapping.values()))
    if requested and names:
        for name in requested:
            if name not in names:
                raise build_unknown_name_error("class", name, names)
        names = tuple(dict.fromkeys(requested))
    ids = {name: index for index, name in enumerate(names)}
    return names, [{old: ids[new] for old, new in m.items() if new in ids} for m in mappings]


def _fit_preprocessing(images: Sequence[ImageMetadata], format_version: int) -> Preprocessing:
    """Return preprocessing with the value ranges of the high-bit-depth training `images`."""

    def fit_range(is_float: bool) -> ValueRange | None:
        if not (extrema := [i.extrema for i in images if i.extrema and i.is_float == is_float]):
            return None
        from ..runtimes.decoding import choose_value_range

        lows, highs = zip(*extrema, strict=True)
        low = np.quantile(lows, OUTLIER_FRACTION, method="higher")
        high = np.quantile(highs, 1 - OUTLIER_FRACTION, method="lower")
        return choose_value_range(float(low), float(high))

    return Preprocessing(format_version, fit_range(is_float=False), fit_range(is_float=True))


def _describe_ranges(preprocessing: Preprocessing) -> Iterator[str]:
    ranges = {"16-bit": preprocessing.integer_range, "Float": preprocessing.float_range}
    for kind, value_range in ranges.items():
        if value_range:
            yield "{} pixels from {:g} to {:g} are scaled to 8 bits.".format(kind, *value_range)


def _compute_fingerprint(
    classes: Sequence[str], splits: Splits, metadata: Mapping[Path, ImageMetadata]
) -> str:
    hasher = hashlib.sha256(msgspec.json.encode(classes))
    for name in filter(splits.__contains__, SPLITS):
        hasher.update(name.encode())
        for sample in splits[name]:
            hasher.update(b"%b%d:" % (metadata[sample.image].file_hash, len(sample.boxes)))
            hasher.update(b"".join(getattr(sample, field).tobytes() for field in BOX_FIELDS))
    return hasher.hexdigest()[:16]
