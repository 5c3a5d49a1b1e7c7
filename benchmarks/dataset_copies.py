"""Copies of a dataset in YOLO format."""

import json
import shutil
from pathlib import Path

from lpsearch import pipelines

DATA_FILE = "data.yaml"


def write_splits(directory: Path, classes: tuple[str, ...], splits: dict[str, list]) -> Path:
    """Write the samples of `splits` to `directory`, unless it is complete, and return it."""
    if (directory / DATA_FILE).exists():
        return directory
    for name, samples in splits.items():
        for kind in "images", "labels":
            (directory / kind / name).mkdir(parents=True, exist_ok=True)
        for sample in samples:
            shutil.copy(sample.image, directory / "images" / name)
            boxes = sample.boxes.reshape(-1, 2, 2) / (sample.width, sample.height)
            rows = zip(sample.labels, boxes.mean(1), boxes[:, 1] - boxes[:, 0], strict=True)
            lines = (f"{label} {x} {y} {w} {h}\n" for label, (x, y), (w, h) in rows)
            (directory / "labels" / name / f"{sample.image.stem}.txt").write_text("".join(lines))
    config = {name: f"images/{name}" for name in splits} | {"names": classes}
    (directory / DATA_FILE).write_text(json.dumps(config))
    return directory


def ensure_test_split(source: Path, directory: Path) -> Path:
    """Return `source` if it has a test split, or else a copy with half of val as test."""
    dataset = pipelines.load_dataset(source)
    if dataset.splits.get("test"):
        return source
    validation = sorted(dataset.splits["val"], key=lambda sample: sample.digest)
    splits = {"train": dataset.splits["train"], "val": validation[::2], "test": validation[1::2]}
    return write_splits(directory, dataset.classes, splits)
