"""The loader of an MLflow model from lpsearch. It needs NumPy, OpenCV, pandas and the runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...pipelines.runtimes.detector import Box, OnnxDetector
from ...pipelines.runtimes.onnx_runtime import open_session  # `assemble_script` replaces it

COLUMNS = ["image", "label", "score", "x1", "y1", "x2", "y2"]


class PyfuncDetector:
    """The object that `mlflow.pyfunc.load_model` wraps, for the model file at `path`."""

    def __init__(self, path: str) -> None:
        self._detector = OnnxDetector(open_session(path, "cpu", 0, 1))

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return one row of `COLUMNS` for each box. `image` is the index in `model_input`.

        Args:
            model_input: One image, or a list, a batch array or a DataFrame column of images. An
                image is an RGB or gray array, the path of an image file, or that file's bytes.
            params: Unused. MLflow's interface requires it.
        """
        if isinstance(model_input, pd.DataFrame):
            model_input = model_input.iloc[:, 0]
        images = [model_input] if _is_one_image(model_input) else model_input
        rows = [
            (index, box.label, box.score, *box.xyxy)
            for index, image in enumerate(images)
            for box in self._detect_objects(image, f"model_input[{index}]")
        ]
        return pd.DataFrame(rows, columns=COLUMNS)

    def _detect_objects(self, image: Any, name: str) -> list[Box]:
        if isinstance(image, (str, Path)):
            return self._detector.detect_file(image)
        if isinstance(image, bytes):
            return self._detector.detect_bytes(image, name)
        pixels = np.asarray(image)
        fits_uint8 = pixels.dtype == np.int64 and pixels.max() < 256  # as decoded from JSON
        return self._detector.detect(pixels.astype(np.uint8) if fits_uint8 else pixels)


def _is_one_image(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4)
    return not isinstance(value, (list, tuple, pd.Series))


def _load_pyfunc(path: str) -> PyfuncDetector:
    """The entry point that MLflow calls."""
    return PyfuncDetector(path)
