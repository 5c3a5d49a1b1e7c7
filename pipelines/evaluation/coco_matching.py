"""Greedy matching of detections to ground truth boxes, as in pycocotools' `COCOeval`."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from ..data.split_labels import SplitLabels

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)

type Indices = NDArray[np.intp]


class Detections(NamedTuple):
    """All D detections on a split, sorted by image."""

    boxes: NDArray[np.float32]  # (D, 4) as x1, y1, x2, y2 in source pixels
    scores: NDArray[np.float32]
    labels: NDArray[np.intp]
    image_indices: NDArray[np.intp]

    def select(self, indices: Indices) -> Detections:
        """Return the detections at `indices`."""
        return self._make(field[indices] for field in self)


def match_detections(split: SplitLabels, detections: Detections) -> Indices:
    """Match `detections` to the ground truth of `split` at each of `IOU_THRESHOLDS`.

    By descending score, each detection takes the unmatched box of its class with the highest IoU.
    A difficult or crowd box is taken only if there is no other, and any number of times.
    `COCOeval` loops over detections in Python. Here, one step matches the next detection of every
    (image, class) group.

    Returns:
        (10, D) Indices into `split.boxes`, with -1 for an unmatched detection.
    """
    is_scored = ~(split.difficult | split.crowd)
    indices, objects, iou = _find_overlaps(split, detections)
    distinct, inverse = np.unique(indices, return_inverse=True)
    ranks = rank_detections(detections.select(distinct))[inverse]
    # The overlaps of one detection are adjacent, with the preferred box last.
    order = np.lexsort((objects, iou, is_scored[objects], indices, ranks))
    matches = np.full((len(IOU_THRESHOLDS), len(detections.scores)), -1)
    is_taken = np.zeros((len(IOU_THRESHOLDS), len(is_scored)), bool)
    for start, end in pairwise([0, *np.bincount(ranks).cumsum()]):
        pairs = order[start:end]
        is_available = (iou[pairs] >= IOU_THRESHOLDS[:, None]) & ~is_taken[:, objects[pairs]]
        positions = np.where(is_available, np.arange(len(pairs)), -1)
        best = np.maximum.reduceat(positions, np.unique(indices[pairs], return_index=True)[1], 1)
        thresholds, selected = np.nonzero(best >= 0)[0], pairs[best[best >= 0]]
        matches[thresholds, indices[selected]] = objects[selected]
        is_taken[thresholds, objects[selected]] = is_scored[objects[selected]]
    return matches


def _find_overlaps(split: SplitLabels, detections: Detections) -> tuple[Indices, Indices, NDArray]:
    """Return the detection index, box index and IoU of each pair that can match."""
    overlaps = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    boxes, true_boxes = _convert_to_xywh(detections.boxes), _convert_to_xywh(split.boxes)
    starts = np.searchsorted(detections.image_indices, np.arange(len(split) + 1))
    for index in np.flatnonzero(np.diff(starts) * split.box_counts):
        rows, columns = (slice(*bounds[index : index + 2]) for bounds in (starts, split.box_starts))
        iou = np.asarray(mask.iou(boxes[rows], true_boxes[columns], split.crowd[columns].tolist()))
        is_same_class = detections.labels[rows, None] == split.labels[columns]
        row, column = np.nonzero(is_same_class & (iou >= IOU_THRESHOLDS[0]))
        overlaps.append((rows.start + row, columns.start + column, iou[row, column]))
    indices, objects, iou = map(np.concatenate, zip(*overlaps, strict=True))
    return indices, objects, iou


def rank_detections(detections: Detections) -> Indices:
    """Return each detection's rank by descending score, among those of its image and class."""
    _, scores, labels, image_indices = detections
    groups = image_indices * (labels.max(initial=0) + 1) + labels
    order = np.lexsort((-scores, groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def compute_iou(boxes: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the IoU (N, M) of `boxes` and `others`, which are x1, y1, x2, y2 and not empty."""
    return np.asarray(
        mask.iou(_convert_to_xywh(boxes), _convert_to_xywh(others), [0] * len(others))
    )


def _convert_to_xywh(boxes: NDArray[np.float32]) -> Any:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dtype=np.float64)
