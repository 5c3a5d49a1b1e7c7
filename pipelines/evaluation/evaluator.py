"""Batched inference over a cached split, and the assessment of its detections."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched, chain, starmap

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..data.image_cache import CachedSplit
from ..data.input_shape import InputShape
from ..data.split_labels import SplitLabels
from ..runtimes.postprocessing import postprocess_detections
from ..runtimes.resizing import letterbox_image
from .average_precision import bootstrap_map_intervals, compute_map
from .errors import analyze_errors
from .metrics import MIN_SCORE, ImageDetections, SplitMatches, get_max_detections, match_split
from .operating_points import select_operating_point
from .results import (
    CURVE_RECALLS,
    Accuracy,
    Assessment,
    ClassAccuracy,
    EmptyImageErrors,
    OperatingPoint,
    PredictedBox,
    SampleDetections,
    SizeAccuracy,
)
from .sample_images import round_box, select_sample_indices

BATCH_PIXEL_COUNT = 1 << 20
COCO_AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}
MAX_SAMPLE_BOXES = 50
DECIMALS = 4

Network = Callable[[NDArray[np.uint8]], tuple[NDArray[np.float32], NDArray[np.float32]]]
"""Maps images (batch, height, width, 3) to boxes (batch, N, 4) and scores (batch, N, classes)."""

type MapFunction = Callable[[Callable, Iterable], Iterable]  # `map`, or a parallel one in order


def letterbox_batch(
    images: Iterable[NDArray[np.uint8]], shape: InputShape
) -> tuple[NDArray[np.uint8], Sequence[tuple[int, int]]]:
    """Resize and pad RGB `images` to `shape`.

    Images that were cached at `shape.image_size` give the same input as in the exported detector.

    Returns:
        The batch (images, height, width, 3), and each image's width and height without padding.
    """
    size = shape.image_size, shape.height, shape.width
    inputs, resized_sizes = zip(*(letterbox_image(image, *size) for image in images), strict=True)
    return np.stack(inputs), resized_sizes


def detect_split(
    network: Network, shape: InputShape, split: CachedSplit, map_batches: MapFunction = map
) -> list[ImageDetections]:
    """Run `network` at `shape` on each image of `split`, keeping scores of at least `MIN_SCORE`."""
    batch_size = max(1, BATCH_PIXEL_COUNT // (shape.height * shape.width))
    max_count = get_max_detections(split)

    def detect_batch(indices: Sequence[int]) -> list[ImageDetections]:
        batch, resized_sizes = letterbox_batch(map(split.get_image, indices), shape)
        source_sizes = map(tuple, split.source_sizes[list(indices)].tolist())
        outputs = zip(*network(batch), resized_sizes, source_sizes, strict=True)
        return [postprocess_detections(*output, MIN_SCORE, max_count) for output in outputs]

    batches = batched(range(len(split)), batch_size)
    return list(chain.from_iterable(map_batches(detect_batch, batches)))


def evaluate_network(network: Network, shape: InputShape, split: CachedSplit) -> Accuracy:
    """Compute the accuracy of `network` at `shape` on `split`, at the best-F1 score threshold."""
    return match_split(split, detect_split(network, shape, split)).compute_accuracy()


def assess_detections(
    split: SplitLabels,
    detections: Sequence[ImageDetections],
    class_names: Sequence[str],
    min_score: float | None = None,
    class_min_scores: Mapping[str, float] | None = None,
    min_recall: Mapping[str, float] | None = None,
) -> Assessment:
    """Compute accuracy with confidence intervals, its breakdown by class and size, and the errors.

    Args:
        split: The ground truth.
        detections: One entry for each image of `split`.
        class_names: Indexed by label.
        min_score: The score threshold for all but AP. Defaults to the one with the best F1.
        class_min_scores: By class name, thresholds that replace `min_score`.
        min_recall: By class name, a recall for which the threshold is lowered, if any reaches it.

    Raises:
        InputError: `split` has no boxes to score.
    """
    matches = match_split(split, detections)
    accuracy = matches.compute_accuracy(min_score)
    classes = []
    for label, name in enumerate(class_names):
        threshold = (class_min_scores or {}).get(name, accuracy.min_score)
        entry = _assess_class(matches, label, name, threshold)
        if point := select_operating_point(entry, (min_recall or {}).get(name, math.inf)):
            entry = _assess_class(matches, label, name, point.min_score)
        classes.append(entry)
    thresholds = np.array([entry.min_score for entry in classes], np.float64)
    confusion, errors = analyze_errors(split, matches, thresholds)
    true_count = sum(cell.count for cell in confusion if cell.actual == cell.predicted)
    detection_count = sum(cell.count for cell in confusion if cell.predicted is not None)
    precision, recall = (
        true_count / max(detection_count, 1),
        true_count / sum(c.boxes for c in classes),
    )
    kept = [_filter_by_score(entry, thresholds) for entry in detections]
    map50, map50_95 = map(_round_all, bootstrap_map_intervals(matches.classes.values(), len(split)))
    alarm_counts = [len(kept[index][1]) for index in np.flatnonzero(split.box_counts == 0)]
    return Assessment(
        accuracy=replace(accuracy, precision=precision, recall=recall),
        map50_interval=(map50[0], map50[1]),
        map50_95_interval=(map50_95[0], map50_95[1]),
        classes=tuple(classes),
        sizes=tuple(_assess_size(matches, name, len(split)) for name in COCO_AREA_RANGES),
        precisions=_subsample_curve(np.mean(list(matches.curves.values()), axis=0)),
        false_alarms=EmptyImageErrors(
            len(alarm_counts), sum(map(bool, alarm_counts)), sum(alarm_counts)
        ),
        samples=tuple(_build_sample(i, kept[i]) for i in select_sample_indices(len(split))),
        image_count=len(split),
        confusion=confusion,
        errors=errors,
    )


def _assess_class(matches: SplitMatches, label: int, name: str, min_score: float) -> ClassAccuracy:
    if not (own := matches.classes.get(label)):
        return ClassAccuracy(name, 0, None, (), min_score)
    scores, precisions, recalls = own.compute_operating_points()
    count = np.count_nonzero(scores >= min_score)
    precision, recall = (
        (float(precisions[count - 1]), float(recalls[count - 1])) if count else (None, 0.0)
    )
    if (curves := matches.curves.get(label)) is None:
        return ClassAccuracy(name, 0, None, (), min_score, precision)
    indices = np.unique(np.searchsorted(recalls, np.arange(1, 101) / 100))
    points = np.column_stack([scores, precisions.round(DECIMALS), recalls])[
        indices[indices < len(scores)]
    ]
    ap, curve = round(float(curves.mean()), DECIMALS), _subsample_curve(curves)
    operating_points = tuple(starmap(OperatingPoint, points.tolist()))
    return ClassAccuracy(
        name, own.ground_truth_count, ap, curve, min_score, precision, recall, operating_points
    )


def _assess_size(matches: SplitMatches, name: str, image_count: int) -> SizeAccuracy:
    classes = [each.filter_by_area(*COCO_AREA_RANGES[name]) for each in matches.classes.values()]
    mean_aps = compute_map(classes, np.ones(image_count, np.intp))
    box_count = sum(each.ground_truth_count for each in classes)
    return SizeAccuracy(name, box_count, round(mean_aps[1], DECIMALS) if mean_aps else None)


def _subsample_curve(curves: NDArray[np.float64]) -> tuple[float, ...]:
    """Return the precision at IoU 0.5 and `CURVE_RECALLS`."""
    return _round_all(curves[0, :: (curves.shape[1] - 1) // (len(CURVE_RECALLS) - 1)])


def _filter_by_score(
    detections: ImageDetections, thresholds: NDArray[np.float64]
) -> ImageDetections:
    boxes, scores, labels = detections
    kept = scores >= thresholds[labels]
    return boxes[kept], scores[kept], labels[kept]


def _build_sample(index: int, detections: ImageDetections) -> SampleDetections:
    boxes, scores, labels = detections
    top = np.argsort(-scores, kind="stable")[:MAX_SAMPLE_BOXES]
    columns = labels[top].tolist(), _round_all(scores[top]), map(round_box, boxes[top])
    return SampleDetections(index, tuple(map(PredictedBox, *columns)))


def _round_all(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(round(float(value), DECIMALS) for value in values)
