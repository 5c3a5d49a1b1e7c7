"""The commands that read a dataset, and their functions, on 25,000 drawn images of 80 classes.

python benchmarks/large_inputs.py --work DIR
"""

import argparse
import os
import shutil
from pathlib import Path

import figures
from commands import time_call, time_cli
from recipe_range import draw_scene, write_dataset

from lpsearch import pipelines, search

IMAGES, CLASSES, BOXES, IMAGE_SHAPE = (20_000, 5_000), 80, 7, (320, 240)
SIZE, EPOCHS = 128, 1


def time_all(data: Path, work: Path) -> dict:
    model, images, choice = work / "model", data / "images/val", pipelines.DataChoice(str(data))
    schedule = "--image-size", SIZE, "--epochs", EPOCHS
    cli = {
        "data, cold": time_cli("data", data),
        "data": time_cli("data", data),
        "train": time_cli("train", "plain", "--data", data, *schedule, "--out", model),
        "eval, first": time_cli("eval", model, "--data", data),
        "eval": time_cli("eval", model, "--data", data),
        "export": time_cli("export", model, "--out", work / "exported"),
        "predict": time_cli("predict", model, images, "--json"),
        "measure yolov5s": time_cli("measure", "yolov5s"),
    }
    calls = {
        "data": choice.load,
        "eval": lambda: pipelines.score_model(model, *pipelines.load_split(choice)),
        "export": lambda: pipelines.export_model(model, work / "exported again"),
        "predict": lambda: list(pipelines.predict(model, images)),
        "measure yolov5s": lambda: search.measure_models(["yolov5s"]),
    }
    metadata = pipelines.load_onnx_network(pipelines.resolve_onnx_path(model))[1]
    return {
        "map50_95": round(metadata.accuracy.map50_95, 3),
        "command_s": cli,
        "function_s": {key: time_call(call) for key, call in calls.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    root = parser.parse_args().work.absolute()
    data, work = root / "data", root / "run"
    if not (data / "data.yaml").exists():
        write_dataset(
            data,
            IMAGES,
            CLASSES,
            lambda r: draw_scene(IMAGE_SHAPE, 24, r.integers(CLASSES, size=BOXES), r),
        )
    shutil.rmtree(work, ignore_errors=True)
    os.environ["LPSEARCH_CACHE"] = str(work / "cache")
    figures.record("commands", "large", time_all(data, work))
