"""The parts from which a runtime builds an `InferenceSession` for a model that lpsearch wrote."""

from __future__ import annotations

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Sequence

import numpy as np

PRODUCER_NAME = "lpsearch"
PROPERTIES_FILE = "metadata.json"  # beside a model whose format has no metadata
MAX_LOG_SCALE = 8


def read_properties(model_path: str) -> dict[str, str]:
    """Return the metadata beside `model_path` as ONNX stores it, with each value as JSON."""
    fields = json.loads(Path(model_path).with_name(PROPERTIES_FILE).read_bytes())
    return {key: json.dumps(value) for key, value in fields.items()}


class FunctionSession:
    """An `InferenceSession` with the input and outputs of lpsearch's ONNX files.

    Args:
        network: Maps uint8 images (1, H, W, 3) to boxes (1, N, 4) and scores (1, N, classes).
        properties: The model's metadata, which includes `shape`.
        is_raw: Whether the model's own graph ends at the head's convolutions.
    """

    def __init__(
        self,
        network: Callable[[Any], Sequence[Any]],
        properties: dict[str, str],
        is_raw: bool = False,
    ) -> None:
        self._network, self._properties, self.is_raw = network, properties, is_raw

    def get_inputs(self) -> list[Any]:
        shape = json.loads(self._properties["shape"])
        dimensions = [1, shape["height"], shape["width"], 3]
        return [SimpleNamespace(name="images", shape=dimensions, type="tensor(uint8)")]

    def get_modelmeta(self) -> Any:
        return SimpleNamespace(custom_metadata_map=self._properties, producer_name=PRODUCER_NAME)

    def run(self, output_names: list[str] | None, inputs: dict[str, Any]) -> list[Any]:
        outputs: dict[str, Any] = dict(zip(("boxes", "scores"), self._network(inputs["images"])))
        return [outputs[name] for name in output_names or outputs]


def open_raw_session(
    network: Callable[[Any], Sequence[Any]], properties: dict[str, str]
) -> FunctionSession:
    """Add box decoding to a network that ends at the head's convolutions.

    Args:
        network: Maps uint8 images (1, H, W, 3) to a map (channels, rows, columns) for each level,
            from fine to coarse.
        properties: The model's metadata, which includes `shape` and `head`.
    """
    decoder = HeadDecoder(**json.loads(properties["head"]))
    return FunctionSession(lambda images: decoder.decode_maps(network(images)), properties, True)


class HeadDecoder:
    """Decodes the outputs of a built-in head. Channels come first, which suits NumPy's loops.

    Args:
        kind: "free" or "anchor".
        strides: The stride of each level, in pixels.
        priors: The base width and height of each anchor of each level, in pixels.
    """

    def __init__(self, kind: str, strides: list[int], priors: list[list[list[float]]]) -> None:
        self._kind, self._strides, self._priors = kind, strides, np.array(priors, np.float32)
        self._grid: tuple[Any, Any, Any] | None = None

    def decode_maps(self, maps: Sequence[Any]) -> tuple[Any, Any]:
        """Return boxes (1, N, 4) and scores (1, N, classes), in the order of the ONNX file's."""
        centers, strides, priors = self._grid = self._grid or self._build_grid(maps)
        raw = np.concatenate([level.reshape(len(level), -1) for level in maps], axis=1)
        raw = raw.reshape(self._priors.shape[1], -1, raw.shape[1])  # (anchors, values, cells)
        if self._kind == "free":
            centers = centers + raw[:, :2] * strides
            sizes = np.exp(raw[:, 2:4].clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)) * priors
            scores = _compute_sigmoid(raw[:, 4:])
        else:
            raw = _compute_sigmoid(raw)
            centers, sizes = centers + (2 * raw[:, :2] - 1) * strides, 4 * raw[:, 2:4] ** 2 * priors
            scores = raw[:, 4:5] * raw[:, 5:] if raw.shape[1] > 6 else raw[:, 4:5]
        boxes = np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=1)
        boxes, scores = boxes.transpose(2, 0, 1), scores.transpose(2, 0, 1)
        return boxes.reshape(1, -1, 4), scores.reshape(1, -1, scores.shape[2])

    def _build_grid(self, maps: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Return each cell's center (2, cells), stride (cells,) and priors (anchors, 2, cells)."""
        cells = [np.indices(level.shape[1:], np.float32)[::-1].reshape(2, -1) for level in maps]
        levels = np.repeat(np.arange(len(maps)), [level.shape[1] for level in cells])
        strides = np.array(self._strides, np.float32)[levels]
        priors = np.ascontiguousarray(self._priors[levels].transpose(1, 2, 0))
        return (np.concatenate(cells, axis=1) + 0.5) * strides, strides, priors


def _compute_sigmoid(logits: Any) -> Any:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))  # float32 overflows at exp(89)


def convert_to_planar(images: Any) -> Any:
    """Return uint8 `images` (1, H, W, 3) as contiguous float32 (1, 3, H, W)."""
    return images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
