"""Conversion to a LiteRT FlatBuffer, and to full INT8 with LiteRT's own calibrator."""

from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .conversion import ConversionError
from .litert_graph import translate_graph
from .raw_graph import extract_raw_graph

CALIBRATION_MODULE = "ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper"


def write_model(source: Path, path: Path, calibration_images: NDArray[np.uint8] | None) -> None:
    """Write the ONNX file `source` as the FlatBuffer `path`.

    With `calibration_images`, the input is uint8 and every other tensor is int8, as Coral needs.
    """
    content = translate_graph(extract_raw_graph(source))
    if calibration_images is not None:
        content = _quantize_model(content, calibration_images)
    path.write_bytes(content)


def _quantize_model(content: bytes, images: NDArray[np.uint8]) -> bytes:
    calibrator = import_module(CALIBRATION_MODULE).CalibrationWrapper(content, [], [])
    calibrator.Prepare()
    for index, image in enumerate(images.astype(np.float32)):
        if not index:  # the full range gives the input a scale of 1, so it takes pixels as they are
            image[0, 0, :2] = 0, 255
        calibrator.FeedTensor([image[None]])
    uint8, int8, int32 = (np.dtype(name).num for name in ("uint8", "int8", "int32"))
    try:
        return calibrator.QuantizeModel(uint8, int8, False, int8, int32, False, False)
    except RuntimeError as error:
        raise ConversionError(f"LiteRT cannot quantize this model: {error}") from error
