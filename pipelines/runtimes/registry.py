"""The supported runtimes. Importing this module imports none of them."""

from __future__ import annotations

import sys
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ...blocks.errors import InputError


class Runtime(str, Enum):
    """A value of `--runtime`."""

    ONNX_RUNTIME = "onnxruntime"
    OPENVINO = "openvino"
    NCNN = "ncnn"
    LITERT = "litert"

    def __str__(self) -> str:
        return self.value


class RuntimeSpec(NamedTuple):
    title: str
    module: str  # in this package; it has `VERSION`, `MODEL_FILE` and `open_session`
    package: str  # the name that pip installs
    model_file: str  # the file that `open_session` takes, in a model's directory


RUNTIMES = {
    Runtime.ONNX_RUNTIME: RuntimeSpec("ONNX Runtime", "onnx_runtime", "onnxruntime", "model.onnx"),
    Runtime.OPENVINO: RuntimeSpec("OpenVINO", "openvino_runtime", "openvino", "model.xml"),
    Runtime.NCNN: RuntimeSpec("NCNN", "ncnn_runtime", "ncnn", "model.param"),
    Runtime.LITERT: RuntimeSpec("LiteRT", "litert_runtime", "ai-edge-litert", "model.tflite"),
}


def list_installed_runtimes() -> list[Runtime]:
    """Return the runtimes that this interpreter has."""
    return [name for name, spec in RUNTIMES.items() if find_spec(spec.package.replace("-", "_"))]


def import_runtime(runtime: Runtime) -> Any:
    """Return the module of `runtime`, or raise `InputError` if its package is missing."""
    spec = RUNTIMES[runtime]
    try:
        return import_module(f".{spec.module}", __package__)
    except ImportError as error:
        raise InputError(
            f"{sys.executable} cannot import {spec.title} ({error}). Run pip install "
            f"{spec.package} there, or select another --runtime or interpreter."
        ) from error


def get_file_runtime(path: str | PurePath) -> Runtime:
    """Return the runtime that loads the model file `path`. An unknown suffix is taken as ONNX."""
    by_suffix = {PurePath(spec.model_file).suffix: name for name, spec in RUNTIMES.items()}
    return by_suffix.get(PurePath(path).suffix, Runtime.ONNX_RUNTIME)


def list_model_files(path: Path) -> list[Path]:
    """Return the model file `path`, and then the files that its runtime reads with it."""
    if get_file_runtime(path) == Runtime.ONNX_RUNTIME:
        return [path]
    from .adapters import PROPERTIES_FILE  # imports NumPy

    weights = [file for file in [path.with_suffix(".bin")] if file.exists()]
    return [path, *weights, path.with_name(PROPERTIES_FILE)]
