"""The peer's side of real_exports.py. It runs in the peer's own environment, without lpsearch.

For each kind of export, it writes WORK/KIND.onnx, and that file's own predictions in KIND.json.
"""

import argparse
import json
import shutil
from pathlib import Path

from peer_yolo26n import open_peer

EXPORT_ARGUMENTS = {
    "end-to-end": {"nms": False},
    "raw": {},
    "embedded-nms": {"nms": True},
    "dynamic": {"dynamic": True},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "work", "weights", "images":
        parser.add_argument(name, type=Path)
    parser.add_argument("image_size", type=int)
    arguments = parser.parse_args()
    work, size = arguments.work, arguments.image_size
    ultralytics = open_peer(work)
    for kind, export_arguments in EXPORT_ARGUMENTS.items():
        model = ultralytics.YOLO(shutil.copy(arguments.weights, work / f"{kind}.pt"))
        path = model.export(format="onnx", imgsz=size, device="cpu", **export_arguments)
        predictions = ultralytics.YOLO(path, task="detect").predict(
            arguments.images, imgsz=size, rect=False, conf=0.001, stream=True, verbose=False
        )
        boxes = {Path(result.path).name: result.boxes.data.tolist() for result in predictions}
        output = {"version": ultralytics.__version__, "boxes": boxes}
        (work / f"{kind}.json").write_text(json.dumps(output))
