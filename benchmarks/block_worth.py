"""The effect of each attention block, neck block and loss on the `plain` preset.

python benchmarks/block_worth.py DATA [--seeds 5] [--epochs 15] [--workers N]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import figures

from lpsearch import search
from lpsearch.blocks import PRESETS, apply_overrides, load_plugins
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.training.job import TrainingJob, run_training_job
from lpsearch.search.executors import open_executor

PLUGINS = [str(Path(__file__).with_name("trial_blocks.py"))]
CHANGES = {
    "attention": ["none", "se", "cbam", "eca", "coordinate"],
    "neck": ["ghost", "rep"],
    "loss": ["wiou", "giou", "diou"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--image-size", type=int, default=128)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    load_plugins(PLUGINS)
    seeds = range(arguments.seeds)
    data = cache_images(load_dataset(arguments.data), [arguments.image_size])
    schedule = {"image_size": arguments.image_size, "epochs": arguments.epochs}
    candidates = {
        f"{key}={name}": apply_overrides(PRESETS["plain"], schedule | {key: name})
        for key, names in CHANGES.items()
        for name in names
    }
    with (
        open_executor(None, arguments.workers, len(candidates) * len(seeds), PLUGINS) as executor,
        tempfile.TemporaryDirectory() as scratch,
    ):
        device = executor.device
        calls = [
            (TrainingJob(candidate, seed, data, Path(scratch, str(seed), name), device),)
            for name, candidate in candidates.items()
            for seed in seeds
        ]
        scores = iter(
            [job.result().accuracy.map50_95 for job in executor.map(run_training_job, calls)]
        )
        costs = search.measure_models([Path(scratch, "0", name) for name in candidates])
    result = {"trained_on": device, **schedule}
    for name, cost in zip(candidates, costs, strict=True):
        seed_scores = [round(next(scores), 4) for _ in seeds]
        result[name] = {
            "map50_95": round(statistics.mean(seed_scores), 4),
            "standard_error": round(statistics.stdev(seed_scores) / len(seed_scores) ** 0.5, 4),
            "latency_ms": round(cost.latency_ms, 3),
        }
    figures.record("block_worth", arguments.data.name, result)
