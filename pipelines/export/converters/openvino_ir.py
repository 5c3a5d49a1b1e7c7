"""Conversion to OpenVINO's IR. OpenVINO runs lpsearch's own INT8 graph in integers."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...runtimes.openvino_runtime import openvino
from ..quantization.quantizer import convert_to_int8
from .conversion import ConversionError


def write_model(source: Path, path: Path, calibration_images: NDArray[np.uint8] | None) -> None:
    """Write the ONNX file `source` as the IR `path`, in INT8 if there are `calibration_images`."""
    content = source.read_bytes()
    if calibration_images is not None:
        content = convert_to_int8(source, calibration_images).SerializeToString()
    try:
        model = openvino.Core().read_model(content)
    except RuntimeError as error:
        raise ConversionError(f"OpenVINO cannot read this model: {error}") from error
    openvino.save_model(model, path, compress_to_fp16=False)
