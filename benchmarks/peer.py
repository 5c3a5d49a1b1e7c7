"""Runs `peer_yolo26n.py` in the peer's own environment, which these commands install.

python -m venv peer && peer/bin/pip install ultralytics onnx onnxslim onnxruntime openvino nncf
"""

import csv
import json
import subprocess
from pathlib import Path

import numpy as np
from dataset_copies import write_splits
from stopwatch import time_command

from lpsearch.pipelines import Dataset
from lpsearch.pipelines.data.image_cache import compute_typical_aspect
from lpsearch.pipelines.data.input_shape import compute_input_shape
from lpsearch.pipelines.utils.system import get_core_count

EXPORT_OPTIONS = {  # by the end of the file's name
    "fp32.onnx": {"format": "onnx"},
    "int8.onnx": {"format": "onnx", "quantize": 8},
    "int8-openvino": {"format": "openvino", "quantize": 8},
}


class Peer:
    """One YOLO26n at `image_size` in the directory `work`. Finished steps are not repeated."""

    def __init__(self, python: str, dataset: Dataset, work: Path, image_size: int) -> None:
        self._dataset, self._work, self.image_size = dataset, work, image_size
        self._command = [python, Path(__file__).with_name("peer_yolo26n.py"), work]
        # The peer writes caches beside its data, so it gets a copy.
        write_splits(work, dataset.classes, {s: dataset.splits[s] for s in ("train", "val")})

    def train(self, **options: object) -> dict:
        """Train from scratch with the peer's `options`. Return the time and the best scores."""
        if not (path := self._work / "training.json").exists():
            options = {"imgsz": self.image_size, "cores": get_core_count()} | options
            command = [*self._command, "train", json.dumps(options)]
            timing = time_command(command, self._work / "train.log")
            path.write_text(json.dumps(timing | {"options": options}))
        return json.loads(path.read_text()) | self._summarize_epochs()

    def export(self, kind: str = "fp32.onnx") -> Path:
        """Return the export of that `kind`, with the input shape that lpsearch would use."""
        if not (path := self._work / f"yolo26n-{self.image_size}-{kind}").exists():
            shape = compute_input_shape(self.image_size, compute_typical_aspect(self._dataset), 32)
            options = {"name": path.name, "imgsz": [shape.height, shape.width]}
            command = [*self._command, "export", json.dumps(options | EXPORT_OPTIONS[kind])]
            subprocess.run(command, check=True, capture_output=True)
        return path

    def _summarize_epochs(self) -> dict:
        with (self._work / "run/results.csv").open() as file:
            rows = [*csv.DictReader(file)]
        scores = [float(row["metrics/mAP50-95(B)"]) for row in rows]
        # The median ignores the epochs in which the run was suspended or resumed.
        epoch_seconds = np.median(np.diff([float(row["time"]) for row in rows], prepend=0))
        best_by_decile = np.quantile(np.maximum.accumulate(scores), np.arange(1, 11) / 10)
        return {
            "epochs": len(rows),
            "train_s": round(len(rows) * epoch_seconds),
            "best_epoch": scores.index(max(scores)) + 1,
            "best_val_by_decile": best_by_decile.round(4).tolist(),
        }
