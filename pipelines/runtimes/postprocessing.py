"""Score thresholds and non-maximum suppression (NMS)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    # Boxes (N, 4) as x1, y1, x2, y2 in source pixels, scores (N,) and class indices (N,).
    ImageDetections = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.intp]]

NMS_IOU = 0.6
CANDIDATES_PER_BOX = 10


def postprocess_detections(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    resized_size: tuple[int, int],
    source_size: tuple[int, int],
    min_score: float | NDArray[np.float32],
    max_boxes: int,
) -> ImageDetections:
    """Apply the score threshold and per-class non-maximum suppression to one image's outputs.

    Args:
        boxes: Shape (cells, 4), as (x1, y1, x2, y2) in input pixels.
        scores: Shape (cells, classes).
        resized_size: The width and height that `letterbox_image` returned.
        source_size: The width and height of the original image.
        min_score: The score threshold, or one for each class.
        max_boxes: The maximum number of detections.

    Returns:
        Boxes of shape (N, 4) in source pixels, scores and class indices, by descending score.
    """
    flat_scores, candidates = scores.ravel(), np.flatnonzero(scores >= min_score)
    limit = CANDIDATES_PER_BOX * max_boxes
    if len(candidates) > limit:
        candidates = candidates[np.argpartition(flat_scores[candidates], -limit)[-limit:]]
    cells, labels = np.divmod(candidates, scores.shape[1])
    xyxy, scores = boxes[cells].clip(0, resized_size * 2), flat_scores[candidates]
    kept = suppress_overlaps(xyxy, scores, labels, NMS_IOU, max_boxes)
    scale = np.divide(source_size * 2, resized_size * 2)
    return (xyxy[kept] * scale).astype(np.float32), scores[kept], labels[kept]


def suppress_overlaps(
    xyxy: NDArray[Any],
    scores: NDArray[np.float32],
    labels: NDArray[np.intp],
    max_iou: float,
    max_boxes: int | None = None,
) -> NDArray[np.intp]:
    """Return the first `max_boxes` indices that greedy NMS keeps per class, by descending score.

    Boxes without an area, such as those that were clipped to the padding, are not kept.
    """
    if not len(xyxy):
        return np.empty(0, np.intp)
    xywh = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).astype(np.float64)
    # Each class is shifted to a region of its own, as OpenCV has no batched NMS before 4.7.
    xywh[:, 0] += labels * (float(xyxy.max() - xyxy.min()) + 1)
    # NMS takes quadratic time. Only higher scores suppress a box, so a prefix often suffices.
    order, max_boxes = np.argsort(-scores, kind="stable"), max_boxes or len(scores)
    count = 2 * max_boxes
    while True:
        prefix = order[:count]
        indices = cv2.dnn.NMSBoxes(xywh[prefix].tolist(), scores[prefix].tolist(), 0, max_iou)
        kept = prefix[np.asarray(indices, np.intp).ravel()]
        kept = kept[xywh[kept, 2:].all(1)]
        if len(kept) >= max_boxes or count >= len(order):
            return kept[:max_boxes]
        count *= 2
