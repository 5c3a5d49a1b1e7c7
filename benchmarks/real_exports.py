"""Compares `eval` on Ultralytics' ONNX exports with the score of Ultralytics' own predictions.

python benchmarks/real_exports.py DATA WEIGHTS.pt --image-size N --work DIR --peer-python PYTHON
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

import figures
import numpy as np

from lpsearch import pipelines
from lpsearch.pipelines.data.split_labels import SplitLabels, stack_labels
from lpsearch.pipelines.evaluation.metrics import compute_accuracy


def compare_scores(model: Path, dataset: pipelines.Dataset) -> dict:
    """Score `model`, and the peer's predictions in the JSON file beside it."""
    samples, output = dataset.splits["val"], json.loads(model.with_suffix(".json").read_text())
    tables = (np.float32(output["boxes"][s.image.name]).reshape(-1, 6) for s in samples)
    detections = [(table[:, :4], table[:, 4], table[:, 5].astype(np.intp)) for table in tables]
    expected = compute_accuracy(SplitLabels(stack_labels(samples)), detections)
    actual = pipelines.score_model(model, dataset, "val").accuracy
    return {
        "peer": f"ultralytics {output['version']}",
        "own_predictions_map50_95": round(expected.map50_95, 4),
        "eval_map50_95": round(actual.map50_95, 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path, help="trained on DATA, with its class order")
    parser.add_argument("--image-size", required=True)
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--peer-python", required=True)
    arguments = parser.parse_args()
    data, work = pipelines.load_dataset(arguments.data), arguments.work
    (images := work / "images").mkdir(parents=True, exist_ok=True)
    for sample in data.splits["val"]:
        shutil.copy(sample.image, images)
    command = [arguments.peer_python, Path(__file__).with_name("peer_exports.py"), work]
    subprocess.run([*command, arguments.weights, images, arguments.image_size], check=True)
    for path in sorted(work.glob("*.onnx")):
        leg = f"{arguments.data.name}/{path.stem}"
        figures.record("real_exports", leg, compare_scores(path, data))
