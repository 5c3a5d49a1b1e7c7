"""Trains a closed grid of candidates once, for `replay.py`. Run it again to resume.

python benchmarks/grid.py DATA           # once for each core
python benchmarks/grid.py DATA --measure
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import figures
from filelock import FileLock, Timeout

from lpsearch import search
from lpsearch.blocks import Candidate, apply_overrides
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import CachedDataset, cache_images
from lpsearch.pipelines.models.device import configure_training_process
from lpsearch.pipelines.profiling.measurement import GraphSpec
from lpsearch.pipelines.profiling.profiler import ProfilingJob, build_artifact, profile_candidate
from lpsearch.pipelines.training.job import TrainingJob, run_training_job
from lpsearch.search.config.search_space import WIDE, SearchSpace

SEED = 0
GRIDS = {
    "highway": {
        "values": {"backbone": 3, "neck": 3, "neck_width": 2, "head": 2},
        "image_size": (64, 96),
        "scored_at": (1, 2, 3, 5, 9),
    },
    "bccd": {
        "values": {"backbone": 3, "neck_width": 2, "head": 2},
        "image_size": (96, 128),
        "scored_at": (3, 6, 9, 27),
    },
}
# Beyond these, one candidate would take the time budget of a whole grid.
REDUCED_AXES = {"width": (0.25, 0.5), "neck_width": (16, 32, 48, 64), "finest_stride": (8,)}


def draw_axes(name: str) -> dict:
    """Draw a subset of each axis of the default space. Every combination is trained."""
    grid, rng = GRIDS[name], random.Random(f"{name} {SEED}")
    axes = {}
    for key, axis in (WIDE.axes | REDUCED_AXES).items():
        drawn = rng.sample(axis, grid["values"].get(key, 1))
        axes[key] = tuple(value for value in axis if value in drawn)
    return axes | {"image_size": grid["image_size"], "epochs": grid["scored_at"][-1:]}


def get_space(name: str) -> SearchSpace:
    """Return the grid's space, which is stored so that the default space may change."""
    if name not in figures.load("grid-axes"):
        figures.record("grid-axes", name, {"axes": draw_axes(name)})
    return SearchSpace(
        {key: tuple(axis) for key, axis in figures.load("grid-axes")[name]["axes"].items()}
    )


def list_points(space: SearchSpace) -> list[dict]:
    combinations = itertools.product(*space.axes.values())
    return [dict(zip(space.axes, values, strict=True)) for values in combinations]


def get_results_path(name: str) -> Path:
    return figures.RESULTS / f"grid-{name}.jsonl"


def load_rows(name: str) -> list[dict]:
    path = get_results_path(name)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def train_point(choices: dict, data: CachedDataset, scored_at: tuple[int, ...]) -> dict:
    """Seconds are CPU time on one thread, so that other work on the machine does not count."""
    candidate = apply_overrides(Candidate(), choices)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.process_time()
        profile_candidate(ProfilingJob(candidate, data, "cpu", Path(scratch)))
        row = {
            "choices": choices,
            "profiling_s": round(time.process_time() - start, 2),
            "curve": {},
        }
        start = time.process_time()
        for epoch in scored_at:
            training = run_training_job(
                TrainingJob(candidate, SEED, data, Path(scratch, "m"), "cpu", epoch)
            )
            row["curve"][epoch] = round(training.accuracy.map50_95, 4)
    return row | {"train_s": round(time.process_time() - start, 1)}


def measure_energy(rows: list[dict], data: CachedDataset) -> list[dict]:
    """Measure all rows together and precisely, as a study measures its contenders."""
    with tempfile.TemporaryDirectory() as scratch:
        candidates = [apply_overrides(Candidate(), row["choices"]) for row in rows]
        graphs = [GraphSpec(c.architecture, len(data.classes), data.aspect) for c in candidates]
        costs = search.measure_models([build_artifact(g, Path(scratch)).onnx for g in graphs])
    return [
        row | {"energy_mj": round(cost.energy_mj, 4), "energy_source": cost.energy_source}
        for row, cost in zip(rows, costs, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a directory named one of {list(GRIDS)}")
    parser.add_argument("--measure", action="store_true", help="measure energy, last and when idle")
    arguments = parser.parse_args()
    name, space = arguments.data.name, get_space(arguments.data.name)
    configure_training_process(1)
    data = cache_images(load_dataset(arguments.data), space.image_sizes)
    if arguments.measure:
        rows = measure_energy(load_rows(name), data)
        get_results_path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    for number, choices in enumerate(list_points(space)):
        lock = FileLock(Path(data.directory, f"grid-{number}.lock"), blocking=False)
        with suppress(Timeout), lock:
            if all(row["choices"] != choices for row in load_rows(name)):
                row = train_point(choices, data, GRIDS[name]["scored_at"])
                with get_results_path(name).open("a") as file:
                    print(json.dumps(row), file=file)
