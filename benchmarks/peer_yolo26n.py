"""The peer's side of a benchmark. It runs in its own environment, with nothing of lpsearch.

`train` is the timed command. `export` then writes a model file, untimed.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path


def open_peer(work: Path):
    """Import Ultralytics with everything that would reach for the network turned off."""
    config = work / "config"
    (config / "Ultralytics").mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(config))
    sys.modules["openvino_telemetry"] = None

    import matplotlib

    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, config / "Ultralytics" / "Arial.ttf")

    import ultralytics

    ultralytics.settings.update(sync=False, mlflow=False, tensorboard=False)
    return ultralytics


def train_model(work: Path, cores: int, **options: object) -> None:
    ultralytics = open_peer(work)
    import torch

    checkpoint = work / "run" / "weights" / "last.pt"
    model = ultralytics.YOLO(checkpoint if checkpoint.exists() else "yolo26n.yaml")
    options["resume"] = checkpoint.exists()

    def tune_for_cpu(trainer) -> None:
        """By default, the peer leaves a core idle and uses the slower memory format on a CPU."""
        torch.set_num_threads(cores)
        trainer.model.to(memory_format=torch.channels_last)

    model.add_callback("on_train_start", tune_for_cpu)
    data = str(work / "data.yaml")
    model.train(data=data, project=str(work), name="run", exist_ok=True, **options)


def export_model(work: Path, name: str, **options: object) -> None:
    model = open_peer(work).YOLO(work / "run" / "weights" / "best.pt")
    if "quantize" in options:
        options["data"] = str(work / "data.yaml")
    shutil.move(model.export(device="cpu", **options), work / name)


if __name__ == "__main__":
    steps = {"train": train_model, "export": export_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("step", choices=steps)
    parser.add_argument("options", type=json.loads, help="the step's keyword arguments, as JSON")
    arguments = parser.parse_args()
    steps[arguments.step](arguments.work, **arguments.options)
