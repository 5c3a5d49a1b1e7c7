"""mAP, precision and recall by the COCO protocol (Lin et al., 2014, arXiv:1405.0312)."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...blocks.errors import InputError
from ..data.split_labels import SplitLabels
from .average_precision import ClassMatches
from .coco_matching import Detections, match_detections, rank_detections
from .results import Accuracy

MIN_SCORE = 0.001  # of the detections that count toward AP
COCO_MAX_DETECTIONS = 100

type ImageDetections = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.intp]]
"""One image's boxes (N, 4) as x1, y1, x2, y2 in source pixels, scores (N,) and labels (N,)."""


def get_max_detections(split: SplitLabels) -> int:
    """Return COCO's detection limit, or the largest box count of an image in `split` if greater."""
    return max(COCO_MAX_DETECTIONS, int(split.box_counts.max()))


@dataclass(frozen=True, eq=False)
class SplitMatches:
    """The detections on a split, matched to its ground truth. Dictionaries are by label."""

    classes: dict[int, ClassMatches]
    curves: dict[int, NDArray[np.float64]]  # precision (IoUs, recalls) of classes with ground truth
    detections: Detections
    object_indices: NDArray[np.intp]  # each detection's match at IoU 0.5, or -1

    def compute_accuracy(self, min_score: float | None = None) -> Accuracy:
        """Compute mAP, and precision and recall at `min_score`, which defaults to the best F1."""
        curves = np.stack(list(self.curves.values()), axis=-1)
        operating_point = _find_operating_point(self.classes.values(), min_score)
        return Accuracy(float(curves[0].mean()), float(curves.mean()), *operating_point)


def compute_accuracy(
    split: SplitLabels, detections: Sequence[ImageDetections], min_score: float | None = None
) -> Accuracy:
    """Compute the accuracy of `detections`, which has one entry for each image of `split`.

    Precision and recall are at `min_score`, which defaults to the threshold with the best F1.
    """
    return match_split(split, detections).compute_accuracy(min_score)


def match_split(split: SplitLabels, image_detections: Sequence[ImageDetections]) -> SplitMatches:
    """Match `image_detections`, one entry for each image, to the ground truth of `split`.

    Raises:
        InputError: `split` has no boxes, other than difficult and crowd boxes.
    """
    ignored = split.difficult | split.crowd
    if ignored.all():
        raise InputError("The split has no ground truth boxes to score. Choose a labeled split.")
    detections = _select_top_detections(image_detections, get_max_detections(split))
    all_matches = match_detections(split, detections)
    areas, true_areas = compute_areas(detections.boxes), compute_areas(split.boxes)
    classes, curves = {}, {}
    for label in np.union1d(split.labels, detections.labels).astype(int).tolist():
        indices = np.flatnonzero(detections.labels == label)
        indices = indices[np.argsort(-detections.scores[indices], kind="stable")]
        matches, is_ground_truth = all_matches[:, indices], (split.labels == label) & ~ignored
        classes[label] = ClassMatches(
            image_indices=detections.image_indices[indices],
            scores=detections.scores[indices].astype(np.float64),
            true_positives=(matches >= 0) & ~ignored[matches],
            ignored=(matches >= 0) & ignored[matches],
            areas=np.where(matches >= 0, true_areas[matches], areas[indices]),
            ground_truth_image_indices=split.box_images[is_ground_truth],
            ground_truth_areas=true_areas[is_ground_truth],
        )
        if is_ground_truth.any():
            curves[label] = classes[label].compute_precision_curves(np.ones(len(split), np.intp))
    return SplitMatches(classes, curves, detections, all_matches[0])


def _select_top_detections(detections: Sequence[ImageDetections], max_count: int) -> Detections:
    """Keep the `max_count` highest scores of each class in each image, as COCO does."""
    boxes, scores, labels = map(np.concatenate, zip(*detections, strict=True))
    image_indices = np.repeat(np.arange(len(detections)), [len(entry[1]) for entry in detections])
    merged = Detections(boxes, scores, labels, image_indices)
    return merged.select(np.flatnonzero(rank_detections(merged) < max_count))


def compute_areas(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the areas of `boxes` (N, 4), which are x1, y1, x2, y2."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _find_operating_point(
    classes: Collection[ClassMatches], min_score: float | None
) -> tuple[float, float, float]:
    """Return micro-averaged precision and recall at IoU 0.5, and their score threshold."""
    scores = np.concatenate([matches.scores[~matches.ignored[0]] for matches in classes])
    is_true = np.concatenate([each.true_positives[0, ~each.ignored[0]] for each in classes])
    ground_truth_count = sum(matches.ground_truth_count for matches in classes)
    if min_score is None:  # maximize F1 = 2 * true positives / (detections + ground truth)
        thresholds = np.unique(scores) if is_true.any() else np.ones(1)
        kept_counts = len(scores) - np.searchsorted(np.sort(scores), thresholds)
        true_counts = is_true.sum() - np.searchsorted(np.sort(scores[is_true]), thresholds)
        min_score = float(thresholds[np.argmax(true_counts / (kept_counts + ground_truth_count))])
    kept = is_true[scores >= min_score]
    return int(kept.sum()) / max(len(kept), 1), int(kept.sum()) / ground_truth_count, min_score
