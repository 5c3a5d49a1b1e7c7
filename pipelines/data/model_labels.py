"""The labels that a teacher wrote for unlabeled images, and their addition to a training split.

A label directory has one JSON line for each image, the frames that were taken from videos, and a
record that is written last.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from msgspec import Struct

from ..utils.formatting import pluralize
from ..utils.serialization import read_record
from .annotations import Annotations, Box, Entry, Labels
from .dataset import Sample, Splits
from .membership import build_training_membership
from .near_duplicates import group_near_duplicates
from .splits import sort_by_path

RECORD_FILE, LINES_FILE = "teacher.json", "labels.jsonl"
# Of the images with objects. More empty frames would only dilute the labeled data.
MAX_EMPTY_FRACTION = 0.1
# A group with more unlabeled images than this for each held-out one is a static scene.
MAX_COPIES_PER_IMAGE = 20


class ModelLabelRecord(Struct, frozen=True):
    """Describes a label directory.

    Attributes:
        teacher: The MODEL argument of the teacher.
        classes: The class names.
        min_scores: For each class, the score from which a box is an object.
    """

    teacher: str
    classes: tuple[str, ...]
    min_scores: tuple[float, ...]


def encode_label_line(image: str, boxes: Sequence[Box]) -> bytes:
    """Return the line for `image`. A `crowd` box is uncertain: neither object nor background."""
    rows = [[box.label, box.corners, box.crowd] for box in boxes]
    return json.dumps([image, rows]).encode() + b"\n"


def iter_label_lines(directory: Path) -> Iterator[tuple[str, list[Box]]]:
    """Yield the arguments of `encode_label_line` for each complete line in `directory`."""
    with (directory / LINES_FILE).open("rb") as file:
        for image, rows in map(json.loads, (line for line in file if line.endswith(b"\n"))):
            yield image, [Box(label, tuple(xyxy), crowd=crowd) for label, xyxy, crowd in rows]


def read_model_labels(directory: Path) -> Annotations:
    """Return the images in `directory` that have an object, and a few of the others."""
    record, entries, empty = read_record(directory / RECORD_FILE, ModelLabelRecord), [], []
    for image, boxes in iter_label_lines(directory):
        entry = Entry(directory / image, directory / LINES_FILE, Labels(boxes), None)
        (empty if all(box.crowd for box in boxes) else entries).append(entry)
    return Annotations(entries + empty[: int(MAX_EMPTY_FRACTION * len(entries))], record.classes)


def add_model_labeled_samples(
    splits: Splits, samples: list[Sample], classes: Sequence[str], notes: list[str]
) -> Splits:
    """Return `splits` with `samples` in train, but for duplicates of held-out or labeled images."""
    held_out, train = splits["val"] + splits.get("test", []), splits.get("train", [])
    labeled_digests = {sample.digest for sample in train}
    samples = [sample for sample in samples if sample.digest not in labeled_digests]
    duplicates = _find_duplicates(samples, held_out) if samples else set()
    added = [sample for sample in samples if sample not in duplicates]
    counts = Counter(label for sample in added for label in sample.labels[~sample.crowd].tolist())
    uncertain_count = sum(int(sample.crowd.sum()) for sample in added)
    notes.append(
        f"Train includes {pluralize(len(added), 'model-labelled image')}, with "
        f"{pluralize(counts.total(), 'box')}, and {uncertain_count:,} more that the loss ignores "
        "as uncertain."
    )
    if added and (missing := [name for label, name in enumerate(classes) if not counts[label]]):
        notes.append(
            f"The teacher labeled no object of: {', '.join(missing)}. Any in those images is "
            "learned as background, so label more of that class, or pass another --teacher."
        )
    if duplicates:
        count = pluralize(len(duplicates), "unlabeled image")
        notes.append(f"Left out as duplicates of validation or test images: {count}.")
    return splits | {"train": train + added} if train or added else splits


def _find_duplicates(samples: list[Sample], held_out: list[Sample]) -> set[Sample]:
    """Return the near-duplicates of `held_out`, or in a static scene only its direct copies."""
    everything, is_held_out = sort_by_path([*samples, *held_out]), set(held_out).__contains__
    groups, mask = group_near_duplicates(everything), np.array([*map(is_held_out, everything)])
    held_counts, own_counts = (np.bincount(groups[m], minlength=len(groups)) for m in (mask, ~mask))
    is_duplicate = (own_counts <= MAX_COPIES_PER_IMAGE * held_counts)[groups] & ~mask
    is_copy = build_training_membership(held_out).find_training_images(samples)
    return {*compress(everything, is_duplicate), *compress(samples, is_copy)}
