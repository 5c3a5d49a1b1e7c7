"""Preprocessing and decoding for the ONNX detectors that other tools export."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import cv2
import numpy as np

from ...blocks.errors import InputError
from .detector import ImageDetector
from .postprocessing import suppress_overlaps
from .resizing import PADDING

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .postprocessing import ImageDetections
    from .session import InferenceSession

    Outputs = dict[str, Any]  # by name, in the model's order, without the batch axis

SIZE_INPUT = "orig_target_sizes"
YOLOX_STRIDES = 8, 16, 32
IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _convert_to_corners(boxes: Any) -> Any:
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def _select_best_class(boxes: Any, scores: Any) -> tuple[Any, Any, Any]:
    labels = scores.argmax(1)
    return _convert_to_corners(boxes), scores[np.arange(len(scores)), labels], labels


def _get_first(outputs: Outputs) -> Any:
    return next(iter(outputs.values()))


def _decode_yolov5(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    rows = _get_first(outputs)
    return _select_best_class(rows, rows[:, 4:5] * rows[:, 5:])


def _decode_yolov8(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    rows = _get_first(outputs).T
    return _select_best_class(rows, rows[:, 4:])


def _decode_end_to_end(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    rows = _get_first(outputs)
    return rows[:, :4], rows[:, 4], rows[:, 5]


def _decode_yolox(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    rows = _get_first(outputs)
    grids = [np.indices((height // s, width // s))[::-1].reshape(2, -1).T for s in YOLOX_STRIDES]
    strides = np.repeat(YOLOX_STRIDES, [len(grid) for grid in grids])[:, None]
    boxes = np.hstack([rows[:, :2] + np.concatenate(grids), np.exp(rows[:, 2:4])]) * strides
    return _select_best_class(boxes, rows[:, 4:5] * rows[:, 5:])


def _decode_d_fine(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    return outputs["boxes"], outputs["scores"], outputs["labels"]


def _decode_rf_detr(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    logits = outputs["labels"]  # as many pairs of a query and a class are kept as there are queries
    top = np.argpartition(logits.ravel(), -len(logits))[-len(logits) :]
    queries, labels = np.divmod(top, logits.shape[1])
    boxes = _convert_to_corners(outputs["dets"][queries]) * (width, height, width, height)
    return boxes, 1 / (1 + np.exp(-logits[queries, labels].astype(np.float64))), labels


def _decode_ultralytics_detr(outputs: Outputs, width: int, height: int) -> tuple[Any, Any, Any]:
    rows = _get_first(outputs)
    return _convert_to_corners(rows) * (width, height, width, height), rows[:, 4], rows[:, 5]


class Layout(NamedTuple):
    """The conventions of one exporter.

    Attributes:
        decode: Maps the outputs and the input's width and height to boxes as corners in input
            pixels, scores and class indices.
        resize: "center" or "corner" to keep the aspect ratio and pad, or "stretch".
        nms_iou: The exporter's default, or None if the outputs need no NMS.
        min_score: The exporter's default threshold for prediction.
        mean: Subtracted from each channel, whose values are from 0 to 255.
        std: Divides each channel afterwards.
        is_bgr: Whether the blue channel comes first.
    """

    decode: Callable[[Outputs, int, int], tuple[Any, Any, Any]]
    resize: str
    nms_iou: float | None
    min_score: float
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (255, 255, 255)
    is_bgr: bool = False


LAYOUTS = {
    "yolov5": Layout(_decode_yolov5, "center", 0.45, 0.25),
    "yolov8": Layout(_decode_yolov8, "center", 0.7, 0.25),
    "end-to-end": Layout(_decode_end_to_end, "center", None, 0.25),
    "yolox": Layout(_decode_yolox, "corner", 0.45, 0.3, std=(1, 1, 1), is_bgr=True),
    "d-fine": Layout(_decode_d_fine, "stretch", None, 0.5),
    "rf-detr": Layout(_decode_rf_detr, "stretch", None, 0.5, IMAGENET_MEAN, IMAGENET_STD),
    "ultralytics-detr": Layout(_decode_ultralytics_detr, "stretch", None, 0.25),
}


def build_inputs(session: InferenceSession, planes: Any) -> dict[str, Any]:
    """Return the inputs of `session` for the image `planes` (1, 3, H, W), in their own types."""
    inputs = {}
    for spec in session.get_inputs():
        if spec.name == SIZE_INPUT:  # so that the boxes are in input pixels, as in other layouts
            inputs[spec.name] = np.array([planes.shape[:1:-1]], np.int64)
        else:
            inputs[spec.name] = planes.astype(np.float16) if "16" in spec.type else planes
    return inputs


class ThirdPartyDetector(ImageDetector):
    """Runs another tool's ONNX file as that tool's own prediction code would.

    Args:
        session: The loaded file.
        layout: A key of `LAYOUTS`.
        classes: The class names, by index. Detections of an empty name are dropped.
        output_names: Those of `session`, in its order.
        width: The input's width in pixels.
        height: The input's height in pixels.
    """

    def __init__(
        self,
        session: InferenceSession,
        layout: str,
        classes: list[str],
        output_names: list[str],
        width: int,
        height: int,
    ) -> None:
        self.session, self.classes, self._output_names = session, list(classes), list(output_names)
        self._layout, self._size = LAYOUTS[layout], (width, height)
        self.min_score, self.preprocessing = self._layout.min_score, {"version": 2}

    def prepare_inputs(self, image: NDArray[np.uint8]) -> tuple[dict[str, Any], Any, Any]:
        """Return the inputs for the RGB `image`, and the offset and size of its content there."""
        layout, canvas_size, size = self._layout, np.array(self._size), np.array(image.shape[1::-1])
        if layout.resize == "stretch":
            size = canvas_size
        else:
            size = np.rint(size * (canvas_size / size).min()).astype(int).clip(min=1)
        left, top = offset = (canvas_size - size) // 2 * (layout.resize == "center")
        canvas = np.full((*self._size[::-1], 3), PADDING, np.uint8)
        canvas[top : top + size[1], left : left + size[0]] = cv2.resize(image, tuple(size.tolist()))
        planes = canvas.transpose(2, 0, 1)[:: -1 if layout.is_bgr else 1].astype(np.float32, "C")
        if any(layout.mean):
            planes -= np.array(layout.mean, np.float32)[:, None, None]
        planes /= np.array(layout.std, np.float32)[:, None, None]
        return build_inputs(self.session, planes[None]), offset, size

    def compute_detections(
        self, image: NDArray[np.uint8], size: tuple[int, int]
    ) -> ImageDetections:
        inputs, offset, content_size = self.prepare_inputs(image)
        arrays = self.session.run(self._output_names, inputs)
        outputs = {
            n: a[0].astype(np.float32, copy=False) for n, a in zip(self._output_names, arrays)
        }
        boxes, scores, labels = self._layout.decode(outputs, *self._size)
        scores, labels = scores.astype(np.float32, copy=False), labels.astype(np.intp)
        if labels.max(initial=0) >= len(self.classes):
            problem = f"The model has a class {labels.max()}, but only {len(self.classes)} names"
            raise InputError(f"{problem}. Pass --class-names with one for each class.")
        kept = self.select_confident(scores, labels)
        if self._layout.nms_iou:
            kept = kept[
                suppress_overlaps(boxes[kept], scores[kept], labels[kept], self._layout.nms_iou)
            ]
        else:
            kept = kept[np.argsort(-scores[kept], kind="stable")]
        kept = kept[: self.max_boxes]
        boxes = (boxes[kept] - np.tile(offset, 2)) * np.tile(np.divide(size, content_size), 2)
        return boxes.clip(0, size * 2).astype(np.float32), scores[kept], labels[kept]
