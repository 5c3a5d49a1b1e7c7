"""Time and memory of loading a dataset, at 15,000 and 150,000 images. Runs on Linux.

The images are tiny, so the figures are of everything but decoding. Neither dataset has a validation
split, so each load also groups near-duplicates and makes one.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import figures
import numpy as np
from PIL import Image

SIDE = 32
CLASSES = [f"class {index}" for index in range(80)]
BOXES_PER_IMAGE = 6
POLYGON = [123.45] * 60  # with it, 150,000 images give a larger file than COCO's for training
LOAD_SCRIPT = "import sys; from lpsearch.pipelines import load_dataset; load_dataset(sys.argv[1])"


def write_dataset(directory: Path, size: int) -> dict[str, Path]:
    """The same images and boxes as YOLO and as COCO. Returns the path to load for each."""
    generator = np.random.default_rng(0)
    (directory / "images").mkdir()
    (directory / "labels").mkdir()
    paths = {"yolo": directory / "data.yaml", "coco": directory / "instances.json"}
    paths["yolo"].write_text(f"train: images\nnames: {CLASSES}\n")
    with paths["coco"].open("w") as coco:
        images = [{"id": index, "file_name": f"{index:06}.jpg"} for index in range(size)]
        categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
        coco.write(json.dumps({"images": images, "categories": categories})[:-1])
        separator = ', "annotations": ['
        for index in range(size):
            pixels = generator.integers(0, 256, (SIDE, SIDE, 3), np.uint8)
            Image.fromarray(pixels).save(directory / "images" / f"{index:06}.jpg")
            lines = []
            for _ in range(BOXES_PER_IMAGE):
                label = int(generator.integers(len(CLASSES)))
                x, y, w, h = generator.integers(2, SIDE // 2, 4).tolist()
                fractions = (value / SIDE for value in (x + w / 2, y + h / 2, w, h))
                lines.append(" ".join(map(str, [label, *fractions])))
                box = {"image_id": index, "category_id": label, "bbox": [x, y, w, h]}
                coco.write(separator + json.dumps(box | {"segmentation": [POLYGON]}))
                separator = ", "
            (directory / "labels" / f"{index:06}.txt").write_text("\n".join(lines))
        coco.write("]}")
    return paths


def measure_load(path: Path, cache: Path) -> dict[str, float]:
    """Load a dataset in a new process, imports included."""
    environment = os.environ | {"LPSEARCH_CACHE": str(cache), "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, "-c", LOAD_SCRIPT, path], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{path} did not load")
    return {
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mib": round(usage.ru_maxrss / 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[15_000, 150_000])
    arguments = parser.parse_args()

    rows = []
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            directory, cache = Path(scratch, "set"), Path(scratch, "cache")
            directory.mkdir()
            for name, path in write_dataset(directory, size).items():
                row = {"format": name, "images": size, "boxes": size * BOXES_PER_IMAGE}
                if name == "coco":
                    row["json_mb"] = round(path.stat().st_size / 1e6)
                rows.append(
                    row | {"first": measure_load(path, cache), "again": measure_load(path, cache)}
                )
                print(rows[-1], flush=True)
                shutil.rmtree(cache)

    figures.record("data_scaling", "loads", {"loads": rows})


if __name__ == "__main__":
    main()
