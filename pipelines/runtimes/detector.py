"""Detection from pixels to boxes, with the settings in a model's metadata."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .decoding import convert_to_rgb8, decode_image_bytes, decode_resized_jpeg
from .postprocessing import postprocess_detections
from .resizing import compute_resized_size, letterbox_image, resize_by_halving

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .postprocessing import ImageDetections
    from .session import InferenceSession

MAX_BOXES = 1000
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".wmv"})


class Box(NamedTuple):
    label: str
    score: float
    xyxy: list[float]  # left, top, right and bottom, in pixels of the upright image


class ImageDetector(ABC):
    """Finds objects in images. Subclasses implement `compute_detections`.

    Attributes:
        classes: The class names, by index.
        min_score: The score threshold, or an array with one for each class.
        max_boxes: The maximum number of detections in an image.
        preprocessing: The keyword arguments of `convert_to_rgb8`.
    """

    classes: list[str]
    min_score: float | NDArray[np.float32]
    max_boxes = MAX_BOXES
    preprocessing: dict[str, Any]

    @abstractmethod
    def compute_detections(
        self, image: NDArray[np.uint8], size: tuple[int, int]
    ) -> ImageDetections:
        """Return the detections in the RGB `image`, in pixels of the width and height `size`."""

    def detect(self, image: NDArray[Any], size: tuple[int, int] | None = None) -> list[Box]:
        """Return the objects in `image`, by descending score.

        Args:
            image: A gray (H, W), RGB (H, W, 3) or RGBA (H, W, 4) array of any bit depth.
            size: The width and height of the original, if `image` is a downscaled copy.
        """
        if not isinstance(image, np.ndarray):  # `cv2.imread` returns None for a missing file
            raise TypeError(f"image must be a NumPy array, not {type(image).__name__}.")
        rgb_image = convert_to_rgb8(image, **self.preprocessing)
        return self.build_boxes(
            self.compute_detections(rgb_image, size or (image.shape[1], image.shape[0]))
        )

    def build_boxes(self, detections: ImageDetections) -> list[Box]:
        """Return `detections` as a list, with class names."""
        rows = zip(*(column.tolist() for column in detections))
        return [Box(self.classes[label], score, xyxy) for xyxy, score, label in rows]

    def select_confident(self, scores: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.intp]:
        """Return the indices of the `scores` that reach `min_score`, and whose class has a name."""
        kept = np.flatnonzero(scores >= np.broadcast_to(self.min_score, len(self.classes))[labels])
        return kept[[bool(self.classes[label]) for label in labels[kept].tolist()]]


class OnnxDetector(ImageDetector):
    """Runs a model that lpsearch exported, in any runtime.

    Args:
        session: The loaded model, such as an `onnxruntime.InferenceSession`.
        min_score: The score threshold. Default: those in the metadata.
    """

    def __init__(self, session: InferenceSession, min_score: float | None = None) -> None:
        metadata = session.get_modelmeta().custom_metadata_map
        self.session = session
        self.classes = json.loads(metadata["classes"])
        self.shape: dict[str, int] = json.loads(metadata["shape"])
        self.preprocessing = json.loads(metadata.get("preprocessing", '{"version": 1}'))
        self.min_score = default = float(metadata["min_score"]) if min_score is None else min_score
        if min_score is None and (by_class := json.loads(metadata.get("class_min_scores", "{}"))):
            self.min_score = np.array([by_class.get(c, default) for c in self.classes], np.float32)

    def compute_detections(
        self, image: NDArray[np.uint8], size: tuple[int, int]
    ) -> ImageDetections:
        if self.preprocessing["version"] > 1:
            image = resize_by_halving(image, compute_resized_size(size, self.shape["image_size"]))
        canvas, resized_size = letterbox_image(image, **self.shape)
        boxes, scores = self.session.run(["boxes", "scores"], {"images": canvas[None]})
        return postprocess_detections(
            boxes[0], scores[0], resized_size, size, self.min_score, self.max_boxes
        )

    def detect_file(self, path: str | Path) -> list[Box]:
        """Return the objects in the image file `path`. Raise `ValueError` if it is undecodable."""
        return self.detect_bytes(Path(path).read_bytes(), str(path))

    def detect_bytes(self, content: bytes, name: str) -> list[Box]:
        """Like `detect_file`, for the `content` of a file that errors refer to as `name`."""
        if self.preprocessing["version"] > 1:
            decoded = decode_resized_jpeg(content, self.shape["image_size"])
            if decoded:
                return self.detect(*decoded)
        image = decode_image_bytes(content)
        if image is None:
            raise ValueError(f"{name} is not an image that OpenCV can decode")
        return self.detect(image)
