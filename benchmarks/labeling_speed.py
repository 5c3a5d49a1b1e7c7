"""Times labeling and fine-tuning, as commands and functions, on drawn images.

python benchmarks/labeling_speed.py --work DIR [IMAGE_COUNT ...]
"""

import argparse
import os
import shutil
from pathlib import Path

import figures
from commands import time_call, time_cli
from recipe_range import draw_scene, write_dataset

from lpsearch import pipelines, search

CLASS_COUNT, BOX_COUNT, IMAGE_SHAPE, IMAGE_SIZE = 5, 4, (320, 240), 96
PARENT_COUNTS, PARENT_EPOCHS = (200, 50), 30


def ensure_dataset(directory: Path, counts: tuple[int, int], radius: int) -> pipelines.DataChoice:
    if not (directory / "data.yaml").exists():
        write_dataset(
            directory,
            counts,
            CLASS_COUNT,
            lambda r: draw_scene(IMAGE_SHAPE, radius, r.integers(CLASS_COUNT, size=BOX_COUNT), r),
        )
    return pipelines.DataChoice(str(directory))


def time_features(parent: Path, labeled: pipelines.DataChoice, data: pipelines.DataChoice) -> dict:
    """Each side starts with a cache of its own, so both decode every image."""
    (images := Path("frames").absolute()).symlink_to(Path(data.paths[0], "images/train"))
    train = "train", "--init", parent, "--epochs", 1
    unlabeled = "--data", *labeled.paths, "--unlabeled", images, "--teacher", parent
    commands = {
        "label": ("label", parent, images, "--out", "labels"),
        "eval, empty frames": ("eval", parent, "--data", images),
        "train --init": (*train, "--data", *data.paths, "--out", "tuned"),
        "train --unlabeled": (*train, *unlabeled, "--out", "student"),
    }

    def train_model(out: str, **fields: object) -> None:
        search.train_model(None, Path(out), search.Settings(init=parent, epochs=1, **fields))

    functions = {
        "label": lambda: pipelines.label_images(parent, images, Path("labels 2")),
        "eval, empty frames": lambda: pipelines.count_false_positives(parent, images),
        "train --init": lambda: train_model("tuned 2", data=data),
        "train --unlabeled": lambda: train_model(
            "student 2", data=labeled, unlabeled=(images,), teacher=parent
        ),
    }
    os.environ["LPSEARCH_CACHE"] = str(Path("cache").absolute())
    timings = {name: time_cli(*arguments) for name, arguments in commands.items()}
    os.environ["LPSEARCH_CACHE"] = str(Path("cache 2").absolute())
    return {"command_s": timings, "function_s": {k: time_call(f) for k, f in functions.items()}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[200, 20_000])
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    arguments = parser.parse_args()
    work = arguments.work
    os.environ["LPSEARCH_CACHE"] = str(work / "cache")
    labeled = ensure_dataset(work / "labeled", PARENT_COUNTS, radius=30)
    settings = search.Settings(data=labeled, epochs=PARENT_EPOCHS, image_size=IMAGE_SIZE, root=work)
    search.train_model("plain", parent := work / "parent", settings)
    for count in arguments.counts:
        data = ensure_dataset(work / str(count), (count, count // 4), radius=26)
        shutil.rmtree(work / "run", ignore_errors=True)
        (work / "run").mkdir()
        os.chdir(work / "run")
        figures.record("labeling_speed", str(count), time_features(parent, labeled, data))
