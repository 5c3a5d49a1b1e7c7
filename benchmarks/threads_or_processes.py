"""Training images a second on N cores: one process with N threads, N processes, N Python threads.

python benchmarks/threads_or_processes.py DATA [--epochs 2] [--rounds 3] [--cores N]
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import figures

from lpsearch.blocks import PRESETS, apply_overrides
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.models.device import configure_training_process
from lpsearch.pipelines.training.job import TrainingJob, run_training_job
from lpsearch.pipelines.utils.system import get_core_count
from lpsearch.search.executors.local import LocalExecutor
from lpsearch.search.executors.resources import WorkerAllocation


def train_in_threads(jobs: list[TrainingJob]) -> None:
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(run_training_job, jobs))


def train_in_executor(executor: LocalExecutor, jobs: list[TrainingJob]) -> None:
    for job in executor.map(run_training_job, [(job,) for job in jobs]):
        job.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--presets", nargs="+", default=["plain", "shuffle-dw"])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--image-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=get_core_count())
    arguments = parser.parse_args()
    cores, dataset = arguments.cores, load_dataset(arguments.data)
    data = cache_images(dataset, [arguments.image_size])
    schedule = {"image_size": arguments.image_size, "epochs": arguments.epochs}
    images = cores * arguments.epochs * len(dataset.splits["train"])
    configure_training_process(1)
    result = {"used_cores": cores, "rounds": arguments.rounds, **schedule}
    with (
        closing(
            LocalExecutor("cpu", WorkerAllocation(worker_count=1, thread_count=cores))
        ) as threaded,
        closing(
            LocalExecutor("cpu", WorkerAllocation(worker_count=cores, thread_count=1))
        ) as multiprocess,
    ):
        methods = {
            "torch_threads": lambda jobs: train_in_executor(threaded, jobs),
            "processes": lambda jobs: train_in_executor(multiprocess, jobs),
            "python_threads": train_in_threads,
        }
        for preset in arguments.presets:
            candidate = apply_overrides(PRESETS[preset], schedule)
            rates = {method: [] for method in methods}
            for _ in range(1 + arguments.rounds):  # interleaved; the first warms up
                for method, run in methods.items():
                    with tempfile.TemporaryDirectory() as scratch:
                        jobs = [
                            TrainingJob(candidate, seed, data, Path(scratch, str(seed)), "cpu")
                            for seed in range(cores)
                        ]
                        start = time.perf_counter()
                        run(jobs)
                        rates[method].append(images / (time.perf_counter() - start))
            result[preset] = {
                method: round(statistics.median(r[1:]), 1) for method, r in rates.items()
            }
    figures.record("threads_or_processes", arguments.data.name, result)
