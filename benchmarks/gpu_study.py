"""A default study on a GPU, with its utilization, and YOLO26n for equal minutes on that GPU.

    python benchmarks/gpu_study.py DATA --work DIR --peer-python peer/bin/python [--minutes 2]

The peer trains with its defaults at the study's largest size. Both are scored on the test split.
"""

import argparse
import statistics
import sys
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import figures
import pynvml
from dataset_copies import ensure_test_split
from peer import Peer
from stopwatch import time_command

from lpsearch import pipelines, search

SAMPLE_INTERVAL_S = 0.25


@contextmanager
def sample_utilization() -> Iterator[list[int]]:
    """Yield a list that receives GPU 0's utilization in percent, every `SAMPLE_INTERVAL_S`."""
    pynvml.nvmlInit()
    handle, samples, stopped = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def append_samples() -> None:
        while not stopped.wait(SAMPLE_INTERVAL_S):
            samples.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    threading.Thread(target=append_samples, daemon=True).start()
    yield samples
    stopped.set()


def run_study_leg(data: Path, work: Path, minutes: float) -> dict:
    command = [sys.executable, "-P", "-m", "lpsearch.cli", "study", f"--data={data}"]
    with chdir(work), sample_utilization() as samples:
        timing = time_command([*command, f"--time={minutes}m"], work / "log")
    results, front = search.front(everything=True, root=work), search.front(root=work)
    best = max(front, key=lambda result: result.map50_95)
    count = round(5 / SAMPLE_INTERVAL_S)
    chunks = (samples[start : start + count] for start in range(0, len(samples), count))
    return timing | {
        "device": best.train_energy_device,
        "mean_utilization": round(statistics.fmean(samples), 1),
        "utilization_by_5_s": [round(statistics.fmean(chunk)) for chunk in chunks],
        "trials": len({result.trial for result in results if result.trial is not None}),
        "front_size": len(front),
        "best": {"val": best.map50_95, "test": best.test_map50_95, "config": best.config},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--peer-python")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--legs", nargs="+", default=["study", "peer", "score"])
    arguments = parser.parse_args()
    work, name = arguments.work, f"gpu_study-{arguments.data.name}"
    data = ensure_test_split(arguments.data, work / arguments.data.name)
    for leg in arguments.legs:
        if leg == "study":
            result = run_study_leg(data, work, arguments.minutes)
        else:
            size = figures.load(name)["study"]["best"]["config"]["image_size"]
            peer = Peer(arguments.peer_python, pipelines.load_dataset(data), work / "peer", size)
            result = peer.train(device=0, time=arguments.minutes / 60, cache="ram")
        if leg == "score":
            test = pipelines.load_split(pipelines.DataChoice(str(data)), "test")
            result = {"test": pipelines.score_model(peer.export(), *test).accuracy.map50_95}
        figures.record(name, leg, result)
