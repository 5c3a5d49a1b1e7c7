"""The interface that a runtime implements: a subset of `onnxruntime.InferenceSession`."""

from __future__ import annotations

from typing import Any, Protocol, Sequence

import numpy as np

from ...blocks.errors import InputError

NUMPY_DTYPE_NAMES = {"float": "float32", "double": "float64"}


class InputSpec(Protocol):
    """A model input. A dynamic dimension of `shape` is a name or None."""

    name: str
    shape: Sequence[Any]
    type: str  # in ONNX notation, such as "tensor(uint8)"


class ModelMetadata(Protocol):
    producer_name: str
    custom_metadata_map: dict[str, str]


class InferenceSession(Protocol):
    """A model that a runtime has loaded."""

    def get_inputs(self) -> Sequence[InputSpec]:
        """Return the model's inputs."""
        ...

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's metadata, from which `OnnxDetector` reads its settings."""
        ...

    def run(self, output_names: list[str] | None, inputs: dict[str, Any], /) -> Sequence[Any]:
        """Run on the `inputs` arrays, and return the arrays of `output_names` (None: all)."""
        ...


def create_sample_inputs(session: InferenceSession) -> dict[str, np.ndarray]:
    """Return a seeded array for each input of `session`, by name, at batch size 1.

    Raises:
        InputError: A dimension other than the batch dimension is dynamic.
    """
    rng = np.random.default_rng(0)
    inputs = {}
    for spec in session.get_inputs():
        if not all(isinstance(size, int) for size in spec.shape[1:]):
            raise InputError(
                f"input {spec.name!r} has the dynamic shape {spec.shape}, but energy depends on "
                "the input size. Fix it with: python -m onnxruntime.tools.make_dynamic_shape_fixed"
            )
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        element_type = spec.type[len("tensor(") : -1]
        dtype = np.dtype(NUMPY_DTYPE_NAMES.get(element_type, element_type))
        if dtype.kind == "f":
            values = rng.random(shape)
        elif dtype.itemsize == 1:
            values = rng.integers(256, size=shape)
        else:
            values = np.ones(shape)  # sizes and indices, for which random values are out of range
        inputs[spec.name] = values.astype(dtype)
    return inputs
