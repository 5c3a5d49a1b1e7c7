"""The errors of a detector at its score thresholds: the confusion matrix, and the worst cases."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.split_labels import SplitLabels
from .coco_matching import Indices, compute_iou
from .metrics import SplitMatches, compute_areas
from .results import ConfusionCount, DetectionError
from .sample_images import round_box

MIN_IOU = 0.5
WORST_COUNT = 6  # of each kind, from different images


class ErrorAnalysis(NamedTuple):
    confusion: tuple[ConfusionCount, ...]
    worst: tuple[DetectionError, ...]


def analyze_errors(
    split: SplitLabels, matches: SplitMatches, thresholds: NDArray[np.float64]
) -> ErrorAnalysis:
    """Classify each detection that reaches its class's entry in `thresholds`, and each object.

    The true positives are those of the COCO protocol at IoU 0.5. A false positive that overlaps a
    missed object of another class as much counts as a confusion of the two. The worst false
    positives have the highest scores, and the worst misses the largest part of their image.
    """
    boxes, scores, labels, images = matches.detections
    is_kept, object_indices = scores >= thresholds[labels], matches.object_indices
    is_scored = ~(split.difficult | split.crowd)
    found = object_indices[is_kept & (object_indices >= 0)]
    found = found[is_scored[found]]
    misses = np.setdiff1d(np.flatnonzero(is_scored), found)
    false_positives = np.flatnonzero(is_kept & (object_indices < 0))
    false_positives = false_positives[np.argsort(-scores[false_positives], kind="stable")]

    actual_labels, predicted_labels = {}, {}  # by false positive, and by miss
    is_missed = np.isin(np.arange(len(is_scored)), misses)
    for index in false_positives[
        np.isin(images[false_positives], split.box_images[misses])
    ].tolist():
        objects = slice(*split.box_starts[images[index] : images[index] + 2])
        iou = compute_iou(boxes[index : index + 1], split.boxes[objects])[0]
        iou *= is_missed[objects] & (split.labels[objects] != labels[index])
        if iou.max() >= MIN_IOU:
            is_missed[miss := int(objects.start + iou.argmax())] = False
            actual_labels[index], predicted_labels[miss] = (
                int(split.labels[miss]),
                int(labels[index]),
            )

    counts: Counter[tuple[int | None, int | None]] = Counter()
    counts.update((label, label) for label in split.labels[found].tolist())
    counts.update((actual_labels.get(i), int(labels[i])) for i in false_positives.tolist())
    counts.update((label, None) for label in split.labels[is_missed].tolist())

    fractions = compute_areas(split.boxes[misses]) / split.source_sizes[
        split.box_images[misses]
    ].prod(1)
    worst = [
        DetectionError(
            "false_positive",
            int(images[i]),
            round_box(boxes[i]),
            actual_labels.get(i),
            int(labels[i]),
            round(float(scores[i]), 4),
        )
        for i in _select_worst(false_positives, images)
    ]
    worst += [
        DetectionError(
            "miss",
            int(split.box_images[i]),
            round_box(split.boxes[i]),
            int(split.labels[i]),
            predicted_labels.get(i),
        )
        for i in _select_worst(misses[np.argsort(-fractions, kind="stable")], split.box_images)
    ]
    return ErrorAnalysis(
        tuple(ConfusionCount(*pair, n) for pair, n in counts.items()), tuple(worst)
    )


def _select_worst(ranked: Indices, image_indices: Indices) -> list[int]:
    """Return the first `WORST_COUNT` of `ranked` that are the first of their image."""
    _, first_positions = np.unique(image_indices[ranked], return_index=True)
    return ranked[np.sort(first_positions)[:WORST_COUNT]].tolist()
