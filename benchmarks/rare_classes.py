"""Repeat-factor sampling against uniform sampling, with `mobile` at 128 px for equal steps.

    python benchmarks/rare_classes.py DATA --work DIR [--rare bus truck] [--seeds 2]

Training keeps a tenth of the images that have a `--rare` class, and validation all.
"""

import argparse
import os
from itertools import product
from pathlib import Path

import figures
import numpy as np
from dataset_copies import write_splits

from lpsearch import pipelines, search
from lpsearch.pipelines.training.sampling import DEFAULT_REPEAT_THRESHOLD

IMAGE_SIZE, EPOCHS, KEPT_INTERVAL = 128, 16, 10
THRESHOLDS = {"uniform": 0, "repeat-factor": DEFAULT_REPEAT_THRESHOLD}


def write_imbalanced_subset(dataset: pipelines.Dataset, rare: list[str], directory: Path) -> Path:
    labels, train = [*map(dataset.classes.index, rare)], dataset.splits["train"]
    with_rare = [sample for sample in train if np.isin(sample.labels, labels).any()]
    dropped = set(with_rare) - set(with_rare[::KEPT_INTERVAL])
    splits = {"train": [s for s in train if s not in dropped], "val": dataset.splits["val"]}
    return write_splits(directory, dataset.classes, splits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rare", nargs="+", default=[])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    arguments = parser.parse_args()
    name = "-".join(arguments.rare) or "unchanged"
    work = arguments.work / name
    os.environ["LPSEARCH_CACHE"] = str(work / "cache")
    subset = write_imbalanced_subset(
        pipelines.load_dataset(arguments.data), arguments.rare, work / "subset"
    )
    choice = pipelines.DataChoice(str(subset))
    for seed, (sampling, threshold) in product(range(arguments.seeds), THRESHOLDS.items()):
        choices = {"epochs": EPOCHS, "image_size": IMAGE_SIZE, "repeat_threshold": threshold}
        settings = search.Settings(
            data=choice, seed=seed, config=search.Config(set=choices), root=work
        )
        result = search.train_model("mobile", out := work / f"{sampling}-{seed}", settings)
        classes = pipelines.score_model(out, *pipelines.load_split(choice)).classes
        scores = {"map50_95": result.map50_95, "classes": {c.name: c.ap50_95 for c in classes}}
        figures.record("rare_classes", f"{name}/{sampling}/{seed}", scores)
