"""Summary statistics of a dataset."""

import msgspec
import numpy as np

from .dataset import Dataset, Problem


class SplitSize(msgspec.Struct):
    """The number of images and boxes in a split."""

    images: int
    boxes: int


class BoxSizes(msgspec.Struct):
    """Percentiles of the square root of box area, as a fraction of the image's longer side."""

    p5: float
    p50: float
    p95: float


class DatasetDescription(msgspec.Struct):
    """The statistics that `lpsearch data` prints. The field names are its JSON keys."""

    format: str
    classes: tuple[str, ...]
    splits: dict[str, SplitSize]
    boxes_per_class: dict[str, dict[str, int]]  # by class, then by split
    box_sizes: dict[str, BoxSizes]  # by class, for those that have boxes
    notes: tuple[str, ...]
    problems: tuple[Problem, ...]


def describe_dataset(dataset: Dataset) -> DatasetDescription:
    """Return the image counts, box counts and box sizes of `dataset`."""
    splits = dataset.splits
    labels = {name: np.concatenate([sample.labels for sample in splits[name]]) for name in splits}
    counts = {name: np.bincount(labels[name], minlength=len(dataset.classes)) for name in labels}
    samples = [sample for split in splits.values() for sample in split]
    boxes = np.concatenate([s.boxes / max(s.width, s.height) for s in samples])
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1), dtype=float)
    all_labels = np.concatenate(list(labels.values()))
    return DatasetDescription(
        format=dataset.format,
        classes=dataset.classes,
        splits={name: SplitSize(len(dataset.splits[name]), len(labels[name])) for name in labels},
        boxes_per_class={
            name: {split: int(counts[split][index]) for split in counts}
            for index, name in enumerate(dataset.classes)
        },
        box_sizes={
            name: BoxSizes(*np.percentile(class_sizes, (5, 50, 95)).round(4).tolist())
            for index, name in enumerate(dataset.classes)
            if len(class_sizes := sizes[all_labels == index])
        },
        notes=dataset.notes,
        problems=dataset.problems,
    )
