"""Measures the repeatability of a reading, and its error on fake meters of known power.

python benchmarks/meter_method.py [--target cuda] [--repeats 10]
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import figures

from lpsearch.blocks import PRESETS, apply_overrides
from lpsearch.pipelines.data.input_shape import SQUARE
from lpsearch.pipelines.energy import Model, Reading, TargetSettings, open_target
from lpsearch.pipelines.energy.device import benchmark_runner
from lpsearch.pipelines.energy.device.meters.base import SampledMeter, SteppedMeter
from lpsearch.pipelines.profiling.measurement import GraphSpec
from lpsearch.pipelines.profiling.profiler import ModelArtifact, build_artifact, measure_artifacts
from lpsearch.pipelines.runtimes import onnx_runtime

MODEL, IMAGE_SIZE = "shuffle-dw", 192
IDLE_W, BUSY_W, UPDATE_PERIOD_S = 5.0, 20.0, 0.1


class FakeBoard:
    """Draws `BUSY_W` during inference and `IDLE_W` otherwise. Updates its readings periodically."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.joules, self.watts = 0.0, IDLE_W
        self._runs: list[list[float]] = []

    @contextmanager
    def simulate_power(self) -> Iterator[None]:
        original_run = onnx_runtime.onnxruntime.InferenceSession.run

        def run_and_record(*arguments: Any) -> Any:
            self._runs.append(span := [time.perf_counter(), float("inf")])
            outputs = original_run(*arguments)
            span[1] = time.perf_counter()
            return outputs

        self.log.write_text("time,watts\n")
        stopped = threading.Event()
        thread = threading.Thread(target=self._update_until, args=[stopped])
        thread.start()
        try:
            with patch.object(onnx_runtime.onnxruntime.InferenceSession, "run", run_and_record):
                yield
        finally:
            stopped.set()
            thread.join()

    def _update_until(self, stopped: threading.Event) -> None:
        last = time.perf_counter()
        while not stopped.wait(UPDATE_PERIOD_S):
            now = time.perf_counter()
            busy_s = sum(
                max(min(end, now) - max(start, last), 0) for start, end in self._runs[-1000:]
            )
            self.watts = IDLE_W + (BUSY_W - IDLE_W) * busy_s / (now - last)
            self.joules += self.watts * (now - last)
            with self.log.open("a") as log:
                log.write(f"{now:.3f},{self.watts:.3f}\n")
            last = now


class FakeCounterMeter(SteppedMeter):
    source = "fake"

    def __init__(self, board: FakeBoard) -> None:
        super().__init__("board")
        self._board = board

    def _read_counter(self) -> float:
        return self._board.joules


def measure_repeatability(
    artifact: ModelArtifact, settings: TargetSettings, precise: bool, repeat_count: int
) -> dict[str, Any]:
    with open_target(settings) as target:
        start = time.perf_counter()
        readings = [
            measure_artifacts([artifact], target, precise)[0].reading for _ in range(repeat_count)
        ]
        seconds = (time.perf_counter() - start) / repeat_count
    energies = [reading.energy_mj for reading in readings]
    median_mj = statistics.median(energies)
    return {
        "device": target.info.device,
        "energy_source": target.info.energy_source,
        "energy_mj": [round(energy, 4) for energy in energies],
        "spread": round((max(energies) - min(energies)) / median_mj, 4),
        "relative_deviation": round(statistics.stdev(energies) / median_mj, 4),
        "disturbed": sum(reading.disturbed for reading in readings),
        "seconds_each": round(seconds, 2),
    }


def compute_relative_errors(reading: Reading) -> dict[str, float]:
    return {
        "power": round(reading.power_w / BUSY_W - 1, 4),
        "idle": round(reading.idle_w / IDLE_W - 1, 4),
    }


def measure_meter_errors(model: Model, log: Path) -> dict[str, dict[str, float]]:
    """Return the errors of a quick measurement (the shortest windows) for each kind of meter."""
    board, errors = FakeBoard(log), {}
    sensor = SampledMeter("fake", "board", lambda: board.watts, poll_s=0.05, settle_s=0.3)
    meters = {"counter": FakeCounterMeter(board), "sensor": sensor, "log": None}
    with board.simulate_power():
        for name, meter in meters.items():
            settings = TargetSettings(power_log=None if meter else str(log))
            with (
                patch.object(benchmark_runner, "find_meter", return_value=meter),
                open_target(settings) as target,
            ):
                errors[name] = compute_relative_errors(target.measure([model])[0])
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    architecture = apply_overrides(PRESETS[MODEL], {"image_size": IMAGE_SIZE}).architecture
    settings, results = TargetSettings(arguments.target), {"model": f"{MODEL} at {IMAGE_SIZE} px"}
    with tempfile.TemporaryDirectory() as directory:
        artifact = build_artifact(GraphSpec(architecture, 5, SQUARE), Path(directory))
        for name, precise in {"precise": True, "quick": False}.items():
            results[name] = measure_repeatability(artifact, settings, precise, arguments.repeats)
        if arguments.target == "cpu":
            log = Path(directory, "power.csv")
            results["fake_meter_errors"] = measure_meter_errors(Model(artifact.path), log)
    figures.record("meter_method", arguments.target, results)
