"""The default recipe at the ends of its range, on synthetic data, with a shortened schedule.

python benchmarks/recipe_range.py [CASE ...]
"""

import colorsys
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import figures
import numpy as np
import yaml

from lpsearch import search
from lpsearch.pipelines import DataChoice
from lpsearch.pipelines.data.synthetic import OUTLINES

SHAPES = ["cross", "disc", "ring", "square", "triangle"]
HUES = 16


def draw_scene(
    size: tuple[int, int], radius: float, labels: np.ndarray, generator: np.random.Generator
) -> tuple:
    """Class n is a shape in a hue. Returns the image and its YOLO rows."""
    background = generator.integers(20, 110, (9, 16, 3), np.uint8)
    image, rows = cv2.resize(background, size, interpolation=cv2.INTER_LINEAR), []
    for label in labels:
        object_radius = radius * generator.uniform(0.7, 1.3)
        center = generator.uniform(object_radius, np.array(size) - object_radius)
        hue, shape = divmod(label, len(SHAPES))
        outlines = [
            (line * object_radius + center).round().astype(np.int32)
            for line in OUTLINES[SHAPES[shape]]
        ]
        cv2.fillPoly(image, outlines, [255 * c for c in colorsys.hsv_to_rgb(hue / HUES, 1, 1)])
        low, high = outlines[0].min(0) / size, (outlines[0].max(0) + 1) / size
        rows.append([label, *(low + high) / 2, *high - low])
    return image, rows


def write_dataset(
    directory: Path, counts: tuple[int, int], classes: int, make_scene: Callable
) -> None:
    generator = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts, strict=True):
        for kind in "images", "labels":
            (directory / kind / split).mkdir(parents=True)
        for number in range(count):
            image, rows = make_scene(generator)
            cv2.imwrite(directory / "images" / split / f"{number}.jpg", image)
            np.savetxt(directory / "labels" / split / f"{number}.txt", rows, "%.6g")
    names = [f"class {label}" for label in range(classes)]
    description = {"train": "images/train", "val": "images/val", "names": names}
    (directory / "data.yaml").write_text(yaml.safe_dump(description))


CASES = {  # training and validation images, classes, a scene, epochs
    "many": ((20_000, 400), 80, lambda r: draw_scene((64, 64), 11, r.integers(80, size=2), r), 2),
    "4k": ((200, 12), 1, lambda r: draw_scene((3840, 2160), 14, np.zeros(6, int), r), 10),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        counts, classes, make_scene, epochs = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            write_dataset(Path(scratch, "data"), counts, classes, make_scene)
            settings = search.Settings(data=DataChoice(f"{scratch}/data"), epochs=epochs)
            result = search.train_model("plain", Path(scratch, "model"), settings)
        sizes = {"images": counts[0], "classes": classes, "image_size": result.config["image_size"]}
        scores = {"map50": round(result.map50, 3), "map50_95": round(result.map50_95, 3)}
        figures.record("recipe_range", name, sizes | {"epochs": epochs} | scores)
