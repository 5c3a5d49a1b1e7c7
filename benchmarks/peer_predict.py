"""The peer's side of predict_speed.py. Runs in the peer's own environment, without lpsearch.

`prepare` sets the peer up and exports its ONNX file, untimed. Each step writes WORK/peer.json.
"""

import argparse
import json
import os
import time
from pathlib import Path


def prepare(arguments):
    from peer_yolo26n import open_peer

    ultralytics = open_peer(arguments.work)
    ultralytics.YOLO(arguments.weights).export(format="onnx", imgsz=arguments.shape, device="cpu")
    settings = {name: value for name, value in os.environ.items() if name.startswith("YOLO_")}
    return {"version": ultralytics.__version__, "environment": settings}


def predict(arguments):
    import torch
    import ultralytics

    model = ultralytics.YOLO(arguments.weights, task="detect")
    # By default it leaves one core idle.
    model.add_callback("on_predict_start", lambda _: torch.set_num_threads(arguments.cores))

    def time_prediction(draw):
        start = time.perf_counter()
        results = model.predict(
            arguments.images,
            imgsz=arguments.shape,
            batch=arguments.batch,
            device="cpu",
            save=draw,
            project=str(arguments.work),
            name=f"drawn-{time.time_ns()}",
            stream=True,
            verbose=False,
        )
        boxes = sum(len(result.boxes) for result in results)
        return time.perf_counter() - start, boxes

    _, boxes = time_prediction(draw=True)
    finished_at = time.time()  # where a user's command would end
    return {
        "finished_at": finished_at,
        "drawing_s": time_prediction(draw=True)[0],
        "detecting_s": time_prediction(draw=False)[0],
        "boxes": boxes,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["prepare", "predict"])
    parser.add_argument("work", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--shape", type=int, nargs=2, required=True)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--cores", type=int)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    result = {"prepare": prepare, "predict": predict}[arguments.step](arguments)
    (arguments.work / "peer.json").write_text(json.dumps(result))
