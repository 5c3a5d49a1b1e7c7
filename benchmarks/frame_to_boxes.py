"""Time the exported detector against an earlier commit's detect.py, on the same ONNX network.

Times are the median CPU time of one thread, over rounds that alternate the two detectors. The
images are mosaics of the dataset's photos, so they have detail at every scale. Each JPEG is timed
at two qualities, because a reduced decode does not shorten entropy decoding.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import figures
import numpy as np
from numpy.typing import NDArray

from lpsearch import pipelines, search
from lpsearch.pipelines.export.onnx_model import open_model_file
from lpsearch.pipelines.runtimes import onnx_runtime
from lpsearch.pipelines.runtimes.detector import OnnxDetector
from lpsearch.pipelines.runtimes.session import create_sample_inputs

BASELINE_SOURCE = "9da3420:pipelines/export/runtime.py"  # exported as detect.py
FRAME_SIZES = (640, 480), (1920, 1080)
JPEG_SIZES = (1920, 1080), (4000, 3000)
JPEG_QUALITIES = 75, 90
IMAGE_COUNT = 3

type Workloads = dict[str, list[Callable[[], object]]]


def load_baseline_module() -> ModuleType:
    command = ["git", "-C", Path(__file__).parent, "show", BASELINE_SOURCE]
    module = ModuleType("baseline_detect")
    exec(subprocess.check_output(command), module.__dict__)
    return module


def create_mosaic(
    photos: Iterator[NDArray[np.uint8]], width: int, height: int
) -> NDArray[np.uint8]:
    """Tile `photos` at their own resolution, in rows as tall as their shortest photo."""
    rows = []
    while sum(map(len, rows)) < height:
        tiles = []
        while sum(tile.shape[1] for tile in tiles) < width:
            tiles.append(next(photos))
        rows.append(np.hstack([tile[: min(map(len, tiles))] for tile in tiles])[:, :width])
    return np.ascontiguousarray(np.vstack(rows)[:height])


def time_workloads(workloads: Workloads, round_count: int) -> dict[str, float]:
    """Return the median milliseconds per call of each workload. The first round is a warm-up."""
    milliseconds: dict[str, list[float]] = {name: [] for name in workloads}
    for round_index in range(round_count + 1):
        for name in list(workloads)[:: 1 if round_index % 2 else -1]:
            start = time.thread_time()
            for call in workloads[name]:
                call()
            milliseconds[name].append(1e3 * (time.thread_time() - start) / len(workloads[name]))
    return {name: round(statistics.median(ms[1:]), 3) for name, ms in milliseconds.items()}


def run_benchmark(arguments: argparse.Namespace, directory: Path) -> dict[str, Any]:
    cv2.setNumThreads(1)
    path = pipelines.resolve_onnx_path(search.find_model(arguments.model))
    metadata = open_model_file(path)[1]
    session = onnx_runtime.open_session(str(path), "cpu", 0, 1)
    detectors = {
        "baseline_ms": load_baseline_module().OnnxDetector(session),
        "current_ms": OnnxDetector(session),
    }
    run_network = partial(session.run, None, create_sample_inputs(session))
    dataset = pipelines.load_dataset(arguments.data)
    photos = (pipelines.read_image(sample.image) for sample in cycle(dataset.splits["val"]))

    def compare_detectors(method: str, inputs: list[Any]) -> dict[str, float]:
        workloads: Workloads = {
            name: [partial(getattr(detector, method), item) for item in inputs]
            for name, detector in detectors.items()
        }
        workloads["network_ms"] = [run_network] * len(inputs)
        times = time_workloads(workloads, arguments.rounds)
        return times | {"speedup": round(times["baseline_ms"] / times["current_ms"], 2)}

    cases = {}
    for width, height in FRAME_SIZES:
        frames = [create_mosaic(photos, width, height) for _ in range(IMAGE_COUNT)]
        cases[f"{width}x{height} frame"] = compare_detectors("detect", frames)
    for width, height in JPEG_SIZES:
        images = [create_mosaic(photos, width, height) for _ in range(IMAGE_COUNT)]
        files = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
        for quality in JPEG_QUALITIES:
            for image, file in zip(images, files, strict=True):
                cv2.imwrite(str(file), image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
            file_kb = round(statistics.fmean(file.stat().st_size for file in files) / 1e3)
            case = compare_detectors("detect_file", files) | {"file_kb": file_kb}
            cases[f"{width}x{height} JPEG, quality {quality}"] = case
    return {
        "baseline": BASELINE_SOURCE,
        "opencv": cv2.__version__,
        "data": dataset.name,
        "config": metadata.candidate.config,
        "params": metadata.params,
        "input_shape": [metadata.shape.height, metadata.shape.width],
        "rounds": arguments.rounds,
        "cases": cases,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a trial, or a directory that train or export wrote")
    parser.add_argument("--data", required=True, help="the dataset that supplies the photos")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--name", default="default", help="the key of this run in the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = run_benchmark(arguments, Path(directory))
    figures.record("frame_to_boxes", arguments.name, result)
