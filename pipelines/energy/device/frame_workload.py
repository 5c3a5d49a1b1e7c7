"""The exported detector's work on one decoded frame, independent of the model's weights."""

from __future__ import annotations

import json
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...runtimes.session import InferenceSession

CANDIDATES_PER_OBJECT = 5  # boxes above the score threshold, which NMS reduces to one
MIN_SCORE = 0.5


def create_frame(width: int, height: int) -> np.ndarray:
    """Return a seeded RGB image. The cost of resizing does not depend on its content."""
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


class SyntheticOutputSession:
    """An `InferenceSession` that runs a network, but returns synthetic outputs.

    The scores of an untrained or quantized network are often tied, so no threshold would pass a
    realistic number of candidates to NMS.

    Args:
        session: The network.
        image_size: The longer side of the resized frame, in pixels.
        frame_size: The width and height of the frame, in pixels.
        object_count: The number of objects in the outputs.
        preprocessing_version: Selects the detector's resizing.
    """

    def __init__(
        self,
        session: InferenceSession,
        image_size: int,
        frame_size: tuple[int, int],
        object_count: int,
        preprocessing_version: int,
    ) -> None:
        self._session, self.get_inputs = session, session.get_inputs
        _, height, width, _ = session.get_inputs()[0].shape
        inputs = {"images": np.zeros((1, height, width, 3), np.uint8)}
        boxes, scores = map(np.zeros_like, session.run(["boxes", "scores"], inputs))
        _, cell_count, num_classes = scores.shape

        # One object per cell of a square grid that covers the resized frame.
        scale = min(image_size / max(frame_size), width / frame_size[0], height / frame_size[1])
        column_count = math.ceil(math.sqrt(object_count))
        box_size = np.multiply(frame_size, scale / column_count)
        candidates = np.arange(min(CANDIDATES_PER_OBJECT * object_count, cell_count))
        objects = candidates // CANDIDATES_PER_OBJECT
        corners = np.stack(np.divmod(objects, column_count), axis=1) * box_size
        boxes[0, candidates] = np.hstack([corners, corners + box_size])
        random_scores = np.random.default_rng(0).uniform(MIN_SCORE, 1, len(candidates))
        scores[0, candidates, objects % num_classes] = random_scores
        self._outputs = [boxes, scores]

        metadata = {
            "classes": [str(label) for label in range(num_classes)],
            "shape": {"image_size": image_size, "height": height, "width": width},
            "min_score": MIN_SCORE,
            "preprocessing": {"version": preprocessing_version},
        }
        self._metadata = {key: json.dumps(value) for key, value in metadata.items()}

    def get_modelmeta(self) -> Any:
        return SimpleNamespace(custom_metadata_map=self._metadata)

    def run(self, output_names: list[str] | None, inputs: dict[str, Any]) -> list[np.ndarray]:
        self._session.run(output_names, inputs)
        return self._outputs
