"""Time `lpsearch predict` against Ultralytics, and score an export against its trial.

Both sides take the same validation images at the same input shape, on all cores. `command_s` runs
from the command's start until every image is drawn and saved. The times per image are of a later
pass, with drawing and saving and without. Each speed-up is over the peer's fastest route.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import figures
import numpy as np
from stopwatch import time_command

from lpsearch import pipelines, search
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.evaluation.metrics import MIN_SCORE, compute_accuracy, get_max_detections
from lpsearch.pipelines.utils.system import get_core_count

BENCHMARK_DIRECTORY = Path(__file__).parent
LPSEARCH = Path(sys.executable).with_name("lpsearch")
TIME_KEYS = "command_s", "drawing_ms_per_image", "detecting_ms_per_image"
PEER_ROUTES = {"pytorch": (".pt", 16), "onnx": (".onnx", 1)}  # with the batch that suits each


def time_lpsearch(model: str, images: Path, work: Path) -> dict[str, float]:
    def time_cli(out: str) -> dict[str, float]:
        start = time.perf_counter()
        load = time_command([LPSEARCH, "predict", model, images, "--out", work / out], work / "log")
        return load | {"wall_s": time.perf_counter() - start}

    def time_api(out: Path | None) -> tuple[float, int]:
        start = time.perf_counter()
        predictions = pipelines.predict(search.find_model(model), images, out)
        return (time.perf_counter() - start) / len(predictions), sum(
            len(prediction.boxes) for prediction in predictions
        )

    first, later = time_cli("first"), time_cli("later")
    _, boxes = time_api(None)
    return {
        "first_command_s": first["wall_s"],  # which makes the ONNX file of a trial
        "command_s": later["wall_s"],
        "drawing_ms_per_image": 1e3 * time_api(work / "drawn")[0],
        "detecting_ms_per_image": 1e3 * time_api(None)[0],
        "boxes": boxes,
        "other_cpu_s": later["other_cpu_s"],
    }


def time_peer(
    python: Path, weights: Path, shape: tuple[int, int], images: Path, work: Path
) -> tuple[str, dict[str, dict[str, float]]]:
    def run_step(name: str, *arguments: object) -> dict[str, Any]:
        command = [
            python,
            BENCHMARK_DIRECTORY / "peer_predict.py",
            name,
            work,
            *arguments,
            "--shape",
            *shape,
        ]
        load = time_command([str(part) for part in command], work / "log")
        return load | json.loads((work / "peer.json").read_text())

    weights = Path(shutil.copy(weights, work))  # its export is written beside it
    peer = run_step("prepare", weights)
    os.environ.update(peer["environment"])
    count, routes = len(pipelines.find_images(images)), {}
    for route, (suffix, batch) in PEER_ROUTES.items():
        flags = "--images", images, "--cores", get_core_count(), "--batch", batch
        start = time.time()
        run = run_step("predict", weights.with_suffix(suffix), *flags)
        routes[route] = {
            "command_s": run["finished_at"] - start,
            "drawing_ms_per_image": 1e3 * run["drawing_s"] / count,
            "detecting_ms_per_image": 1e3 * run["detecting_s"] / count,
            "boxes": run["boxes"],
            "other_cpu_s": run["other_cpu_s"],
        }
    return peer["version"], routes


def score_export(export: Path, dataset: pipelines.Dataset, image_size: int) -> dict[str, float]:
    """From the image files, through `predict`."""
    split = cache_images(dataset, [image_size], ["val"]).open_split("val", image_size)
    files = [sample.image for sample in dataset.splits["val"]]
    detections = []
    for prediction in pipelines.predict(export, files, min_score=MIN_SCORE):
        boxes = prediction.boxes[: get_max_detections(split)]
        detections.append(
            (
                np.array([box.xyxy for box in boxes], np.float32).reshape(-1, 4),
                np.array([box.score for box in boxes], np.float32),
                np.array([dataset.classes.index(box.label) for box in boxes], np.intp),
            )
        )
    accuracy = compute_accuracy(split, detections)
    return {"map50": accuracy.map50, "map50_95": accuracy.map50_95}


def run_benchmark(arguments: argparse.Namespace, work: Path) -> dict[str, Any]:
    os.environ["LPSEARCH_CACHE"] = str(work / "cache")
    dataset = pipelines.load_dataset(arguments.data)
    (images := work / "images").mkdir()
    for sample in dataset.splits["val"]:
        shutil.copy(sample.image, images)

    export = [LPSEARCH, "export", arguments.model, "--out", work / "export", "--data", images]
    subprocess.run(export, check=True, capture_output=True)
    _, metadata = pipelines.load_onnx_network(work / "export" / "model.onnx")
    shape = metadata.shape.height, metadata.shape.width
    ours = time_lpsearch(arguments.model, images, work)
    version, peer = time_peer(arguments.peer_python, arguments.peer_weights, shape, images, work)
    return {
        "data": dataset.name,
        "images": len(dataset.splits["val"]),
        "input_shape": shape,
        "model": {
            "config": metadata.candidate.config,
            "dtype": metadata.dtype,
            "params": metadata.params,
        },
        "lpsearch": ours,
        "ultralytics": {"version": version, **peer},
        "speed_up": {
            key: min(route[key] for route in peer.values()) / ours[key] for key in TIME_KEYS
        },
        "accuracy": {
            "trial": {"map50": metadata.accuracy.map50, "map50_95": metadata.accuracy.map50_95},
            "export": score_export(work / "export", dataset, metadata.shape.image_size),
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a trial, or a directory that train or export wrote")
    parser.add_argument(
        "--data", required=True, help="the dataset that both models were trained on"
    )
    parser.add_argument("--peer-python", type=Path, required=True, help="one with ultralytics")
    parser.add_argument("--peer-weights", type=Path, required=True, help="its best.pt")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        result = run_benchmark(arguments, Path(work))
    rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))
    figures.record("predict_speed", "cpu", rounded)
