"""Conversion to NCNN's param and bin files, with its converter pnnx."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pnnx
from numpy.typing import NDArray
from onnx import ModelProto, helper

from ..graph_editor import get_attribute
from .conversion import ConversionError
from .ncnn_int8 import quantize_convolutions
from .raw_graph import extract_raw_graph, get_tensor_shapes

UNCONVERTED_PREFIX = "ignore "  # starts a line of pnnx's log for each attribute that it drops


def write_model(source: Path, path: Path, calibration_images: NDArray[np.uint8] | None) -> None:
    """Write the ONNX file `source` as the param `path`, in INT8 with `calibration_images`."""
    model = extract_raw_graph(source)
    _replace_spatial_max(model)
    with tempfile.TemporaryDirectory() as name:
        onnx.save(model, (directory := Path(name)) / "model.onnx")
        command = [pnnx.EXEC_PATH, "model.onnx", "fp16=0"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        lines = process.stderr.splitlines()
        unconverted = {line.split()[1] for line in lines if line.startswith(UNCONVERTED_PREFIX)}
        if process.returncode or unconverted:
            problem = ", ".join(sorted(unconverted)) or f"it (exit code {process.returncode})"
            raise ConversionError(f"NCNN cannot run this model: pnnx does not convert {problem}.")
        (directory / "model.ncnn.param").copy(path)
        (directory / "model.ncnn.bin").copy(path.with_suffix(".bin"))
    if calibration_images is not None:
        quantize_convolutions(path, calibration_images)


def _replace_spatial_max(model: ModelProto) -> None:
    """Replace each ReduceMax over both spatial axes, which pnnx does not convert, by a MaxPool."""
    shapes = get_tensor_shapes(model)
    for node in model.graph.node:
        is_spatial = get_attribute(node, "axes") == [2, 3] and get_attribute(node, "keepdims", 1)
        if node.op_type == "ReduceMax" and is_spatial:
            size = shapes[node.input[0]][2:]
            attributes: dict = {"kernel_shape": size, "strides": size, "pads": [0] * 4}
            node.CopyFrom(helper.make_node("MaxPool", node.input, node.output, **attributes))
