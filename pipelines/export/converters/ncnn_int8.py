"""INT8 convolutions in an NCNN model. NCNN's Python package has no quantizer.

A layer is one line of the param file: its type, name, input and output counts, blob names, and
numbered parameters. The bin file has the layers' weights in the same order.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtimes.adapters import convert_to_planar
from ...runtimes.ncnn_runtime import INPUT_NAME, load_network, ncnn
from ..quantization.calibration import RANGE_QUANTILE
from .conversion import ConversionError

HEADER_LINE_COUNT = 2
INT8_TAG = (0x000D4B38).to_bytes(4, "little")  # precedes int8 weights, where 0 precedes fp32
INT8_PARAMETER = "8=2"
MAX_LEVEL = 127
# The numbers of the parameters with the weight count, and with whether there is a bias.
WEIGHTED_LAYERS = {"Convolution": (6, 5), "ConvolutionDepthWise": (6, 5), "InnerProduct": (2, 1)}


class _Layer(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    parameters: dict[int, str]

    def get_integer(self, number: int, default: int = 0) -> int:
        return int(self.parameters.get(number, default))

    @property
    def byte_count(self) -> int:
        """The size of its part of an fp32 bin file."""
        if self.kind == "MemoryData":
            return 4 * math.prod(self.get_integer(number, 1) for number in (0, 1, 2, 11))
        if self.kind not in WEIGHTED_LAYERS:
            return 0
        weight_count, has_bias = map(self.get_integer, WEIGHTED_LAYERS[self.kind])
        return 4 * (1 + weight_count + has_bias * self.get_integer(0))


def quantize_convolutions(path: Path, images: NDArray[np.uint8]) -> None:
    """Quantize the dense convolutions of the model `path` in place, but the first and the head's.

    Weights are quantized per output channel and inputs per tensor, both symmetrically, with ranges
    from the calibration `images` (N, height, width, 3).
    """
    lines, content = path.read_text().splitlines(), path.with_suffix(".bin").read_bytes()
    layers = [_parse_layer(line) for line in lines[HEADER_LINE_COUNT:]]
    ends = np.cumsum([layer.byte_count for layer in layers]).tolist()
    if ends[-1] != len(content):
        raise ConversionError("NCNN has no INT8 form of this model, as a layer has other weights.")
    chunks = [content[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    consumed = {name for layer in layers for name in layer.inputs}
    dense = [
        i for i, x in enumerate(layers) if x.kind == "Convolution" and x.outputs[0] in consumed
    ]
    ranges = list(_iter_ranges(path, [layers[index].inputs[0] for index in dense[1:]], images))
    limits = np.quantile(ranges, RANGE_QUANTILE, axis=0).tolist()
    for index, limit in zip(dense[1:], limits, strict=True):
        chunks[index] = _quantize_layer(layers[index], chunks[index], limit)
        lines[HEADER_LINE_COUNT + index] += f" {INT8_PARAMETER}"
    path.write_text("\n".join(lines) + "\n")
    path.with_suffix(".bin").write_bytes(b"".join(chunks))


def _parse_layer(line: str) -> _Layer:
    kind, _, input_count, output_count, *words = line.split()
    middle, end = int(input_count), int(input_count) + int(output_count)
    parameters = {int(key): value for key, value in (word.split("=") for word in words[end:])}
    return _Layer(kind, words[:middle], words[middle:end], parameters)


def _iter_ranges(path: Path, blobs: list[str], images: NDArray[np.uint8]) -> Iterator[list[float]]:
    """Yield the largest magnitude in each of `blobs`, for each of `images`."""
    network = load_network(str(path), threads=1)
    for image in images:
        planes = convert_to_planar(image[None])[0]
        with network.create_extractor() as extractor:
            extractor.set_light_mode(False)  # keeps the intermediate blobs
            extractor.input(INPUT_NAME, ncnn.Mat(planes).clone())
            yield [float(abs(np.array(extractor.extract(name)[1])).max()) for name in blobs]


def _quantize_layer(layer: _Layer, chunk: bytes, input_limit: float) -> bytes:
    weight_count = layer.get_integer(WEIGHTED_LAYERS[layer.kind][0])
    weights = np.frombuffer(chunk, "<f4", weight_count, offset=4).reshape(layer.get_integer(0), -1)
    scales = MAX_LEVEL / np.append(abs(weights).max(1), input_limit).clip(min=1e-6)
    levels = np.rint(weights * scales[:-1, None]).astype(np.int8).tobytes()
    padding, bias = bytes(-len(levels) % 4), chunk[4 + 4 * weight_count :]
    return INT8_TAG + levels + padding + bias + scales.astype("<f4").tobytes()
