"""Converts an fp32 ONNX file from lpsearch into the model directory of another runtime."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....blocks.errors import InputError
from ...runtimes.adapters import PROPERTIES_FILE
from ...runtimes.registry import RUNTIMES, Runtime

# Each has `write_model`, with the first arguments of `convert_model`.
CONVERTER_MODULES = {
    Runtime.OPENVINO: "openvino_ir",
    Runtime.NCNN: "ncnn_param",
    Runtime.LITERT: "litert_flatbuffer",
}


class ConversionError(InputError):
    """A runtime cannot represent this model. It may still run others."""


def convert_model(
    source: Path,
    directory: Path,
    calibration_images: NDArray[np.uint8] | None,
    runtime: Runtime,
    properties: Mapping[str, str],
) -> Path:
    """Write the files of `source` for `runtime` to `directory`, and return the one that it opens.

    Args:
        source: An fp32 ONNX file from `write_onnx` or `write_trained_onnx`.
        directory: Is created if necessary.
        calibration_images: Letterboxed images (N, height, width, 3) for INT8, or None for fp32.
        runtime: Any but ONNX Runtime.
        properties: The metadata of `source`.

    Raises:
        ConversionError: The model has a block that `runtime` cannot run.
        InputError: The converter is not installed.
    """
    require_converter(runtime)
    if runtime != Runtime.OPENVINO:
        require_head_description(properties, RUNTIMES[runtime].title)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / RUNTIMES[runtime].model_file
    write_properties(directory, properties)
    converter = import_module(f".{CONVERTER_MODULES[runtime]}", __package__)
    converter.write_model(source, path, calibration_images)
    return path


def require_converter(runtime: Runtime) -> None:
    """Raise `InputError` unless this machine can convert and score models for `runtime`."""
    try:
        if runtime in CONVERTER_MODULES:
            import_module(f".{CONVERTER_MODULES[runtime]}", __package__)
    except ImportError as error:
        raise InputError(
            f"Converting models for {RUNTIMES[runtime].title} needs the `{runtime}` extra on this "
            f'machine ({error}). In the lpsearch checkout, run: pip install -e ".[{runtime}]"'
        ) from error


def require_head_description(properties: Mapping[str, str], format_name: str) -> None:
    """Raise `ConversionError` unless `properties` say how to decode the raw graph's outputs."""
    if "head" not in properties:
        raise ConversionError(
            f"{format_name} models end at the head's convolutions, and detect.py decodes only the "
            "built-in heads. This model has another head, or is an ONNX file of format version 1: "
            "in that case, pass its trial or trained directory."
        )


def write_properties(directory: Path, properties: Mapping[str, str]) -> None:
    """Write the metadata `properties`, whose values are JSON, as one JSON object."""
    fields = {key: json.loads(value) for key, value in properties.items()}
    (directory / PROPERTIES_FILE).write_text(json.dumps(fields, indent=1))
