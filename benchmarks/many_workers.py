"""The utilization of many workers under one coordinator, with jobs that only sleep.

The coordinator, scheduler, sampler, storage, MLflow and report are real. Profiling, building a
variant and measuring energy sleep for their durations on this machine, which are timed first.

python benchmarks/many_workers.py [--workers 64] [--trials 1000] [--local]
"""

import argparse
import math
import pickle
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import figures
import onnx
import psutil
from msgspec.structs import replace

from lpsearch.blocks import PRESETS, apply_overrides
from lpsearch.blocks.config import Architecture
from lpsearch.pipelines import DataChoice
from lpsearch.pipelines.data.image_cache import CachedDataset, cache_images
from lpsearch.pipelines.data.input_shape import compute_input_shape, list_smaller_sizes
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset
from lpsearch.pipelines.energy import (
    Model,
    Reading,
    Target,
    TargetInfo,
    TargetSettings,
    open_target,
)
from lpsearch.pipelines.evaluation.results import Accuracy
from lpsearch.pipelines.export.metadata import ExportMetadata
from lpsearch.pipelines.export.onnx_model import save_onnx_model
from lpsearch.pipelines.export.variants import ensure_variant
from lpsearch.pipelines.models.deployment import DeploymentConfig
from lpsearch.pipelines.models.device import configure_training_process
from lpsearch.pipelines.models.metadata import (
    METADATA_FILE,
    WEIGHTS_FILE,
    EpochRecord,
    TrainingRecord,
)
from lpsearch.pipelines.models.precision import Precision
from lpsearch.pipelines.profiling.measurement import GraphSpec
from lpsearch.pipelines.profiling.profiler import (
    ModelArtifact,
    ProfilingJob,
    ProfilingResult,
    measure_artifacts,
    profile_candidate,
)
from lpsearch.pipelines.runtimes.registry import Runtime
from lpsearch.pipelines.training.job import TrainingJob, run_training_job
from lpsearch.pipelines.utils.serialization import compute_digest, read_record, write_record
from lpsearch.search.config.constraints import Budget
from lpsearch.search.config.search_space import WIDE
from lpsearch.search.engine.callbacks import Observer, Status
from lpsearch.search.engine.context import StudyContext
from lpsearch.search.engine.coordinator import Coordinator
from lpsearch.search.engine.study_profiler import StudyProfiler
from lpsearch.search.executors import Executor, Job
from lpsearch.search.executors.job import JobCall
from lpsearch.search.reporting.callback import ReportCallback
from lpsearch.search.storage.schema import Plan
from lpsearch.search.storage.study_storage import StudyStorage
from lpsearch.search.tracking.callback import MlflowCallback

IMAGE_COUNT = 64
STEP_SECONDS = 0.2  # a worker can pause only between steps
# With one epoch there is only one rung, so each trial is one job and appears in the report.
AXES = {"image_size": (96, 128, 192, 256), "min_image_size": (64,), "epochs": (1,)}
SPACE = replace(WIDE, axes=WIDE.axes | AXES)
VARIANT_GRAPH = (
    '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Abs(x)}'
)


class Durations(NamedTuple):
    """In seconds."""

    training: float
    profiling: float
    measurement: float  # per model of a batch


def measure_durations(data: CachedDataset, scratch: Path, training: float) -> Durations:
    configure_training_process(1)
    seconds, artifacts = [], []
    for preset in "plain", "plain", "mobile", "shuffle-dw", "yolov5s":  # the first warms up
        candidate = apply_overrides(PRESETS[preset], {"image_size": 128, "pretrained": False})
        start_time = time.monotonic()
        artifacts.append(
            profile_candidate(ProfilingJob(candidate, data, "cpu", scratch)).artifacts[0]
        )
        seconds.append(time.monotonic() - start_time)
    with open_target(TargetSettings()) as target:
        start_time = time.monotonic()
        costs = measure_artifacts(artifacts[1:], target, precise=False)
        measurement = (time.monotonic() - start_time) / len(costs)
    return Durations(training, round(statistics.mean(seconds[1:]), 2), round(measurement, 2))


def simulate_energy(architecture: Architecture) -> float:
    size = (architecture.image_size / 128) ** 2 * (architecture.width + 0.2)
    noise = random.Random(compute_digest(architecture)).uniform(0.7, 1.4)
    return size * (1 + architecture.neck_width / 32) * noise


simulated_energies: dict[Path, float] = {}  # by model file


class SleepingTarget:
    info = TargetInfo("cpu", "Simulated CPU", "cpu", 1, "estimate")
    frame_warning, runtime = None, Runtime.ONNX_RUNTIME

    def __init__(self, seconds: float, is_local: bool) -> None:
        self._seconds, self.is_local = seconds, is_local
        self.measured_count = 0

    def measure(self, models: Sequence[Model], precise: bool) -> list[Reading]:
        time.sleep(self._seconds * len(models))
        self.measured_count += len(models)
        energies = [simulated_energies[model.path] for model in models]
        return [Reading(e / 4, e, (0.9 * e, 1.1 * e), 0.8 * e, 4, 0.8, False) for e in energies]


class SleepingExecutor(Executor):
    def __init__(self, worker_count: int, durations: Durations) -> None:
        super().__init__("cpu")
        self._worker_count, self._durations = worker_count, durations
        self._threads = ThreadPoolExecutor(worker_count)
        self._unpaused, self._closed = threading.Event(), threading.Event()
        self._unpaused.set()
        self.profiling_spans: list[
            tuple[float, float]
        ] = []  # the start and end of each span of work
        self.training_spans: list[tuple[float, float]] = []
        self.training_start_times: list[float] = []

    @property
    def worker_count(self) -> int:
        return self._worker_count

    @property
    def jobs_per_device(self) -> int:
        return 1

    def describe(self) -> str:
        return f"{self.worker_count} simulated workers"

    @contextmanager
    def pause_workers(self) -> Iterator[None]:
        self._unpaused.clear()
        time.sleep(STEP_SECONDS)
        yield
        self._unpaused.set()

    def cancel_jobs(self) -> None:
        self._closed.set()
        self._unpaused.set()

    def close(self) -> None:
        self.cancel_jobs()
        self._threads.shutdown()

    def _start(self, job: Job[Any], call: JobCall) -> None:
        simulate = {
            profile_candidate: self._simulate_profiling,
            ensure_variant: self._simulate_variant,
            run_training_job: self._simulate_training,
        }[call.function]
        done = self._threads.submit(lambda: pickle.dumps(simulate(*call.arguments)))
        done.add_done_callback(
            lambda _: job.set_outcome(cast(Any, done.exception()) or done.result())
        )

    def _sleep_unless_paused(self, seconds: float, spans: list[tuple[float, float]]) -> None:
        while seconds > 0 and self._unpaused.wait() and not self._closed.is_set():
            start_time = time.monotonic()
            while (elapsed := time.monotonic() - start_time) < seconds and self._unpaused.is_set():
                if self._closed.wait(min(STEP_SECONDS, seconds - elapsed)):
                    return
            spans.append((start_time, start_time + min(elapsed, seconds)))
            seconds -= elapsed

    def _simulate_profiling(self, job: ProfilingJob) -> ProfilingResult:
        self._sleep_unless_paused(self._durations.profiling, self.profiling_spans)
        graph = GraphSpec(job.candidate.architecture, len(job.data.classes), job.data.aspect)
        energy = simulate_energy(graph.architecture)
        paths = [job.output_directory / "model.onnx"] if job.output_directory else []
        simulated_energies.update(dict.fromkeys(paths, energy))
        artifacts = [ModelArtifact(path, graph, 100_000, energy) for path in paths]
        return ProfilingResult(artifacts, self._durations.training / IMAGE_COUNT)

    def _simulate_variant(self, directory: Path, deployment: DeploymentConfig, _: object) -> Path:
        self._sleep_unless_paused(self._durations.profiling, self.profiling_spans)
        training = read_record(directory / METADATA_FILE, TrainingRecord)
        size = deployment.input_size or training.shape.image_size
        shape, path = (
            compute_input_shape(size, training.aspect, 16),
            directory / deployment.file_name,
        )
        accuracy = training.size_accuracies.get(size, training.accuracy)
        fields = training.classes, shape, Precision.FP32, training.candidate, training.seed
        metadata = ExportMetadata(*fields, 100_000, 1.0, accuracy)
        save_onnx_model(onnx.parser.parse_model(VARIANT_GRAPH), metadata, None, path)
        full_energy = simulate_energy(training.candidate.architecture)
        simulated_energies[path] = full_energy * (size / training.shape.image_size) ** 2
        return path

    def _simulate_training(self, job: TrainingJob) -> TrainingRecord:
        self.training_start_times.append(time.monotonic())
        self._sleep_unless_paused(seconds := self._durations.training, self.training_spans)
        candidate, data = job.candidate, job.data
        best = 0.5 - 0.5 / (1 + simulate_energy(candidate.architecture))
        score = best * random.Random(compute_digest(candidate)).uniform(0.6, 1)
        shape = compute_input_shape(candidate.architecture.image_size, data.aspect, 32)

        def simulate_accuracy(size: int) -> Accuracy:
            scaled = score * (size / shape.image_size) ** 0.5
            return Accuracy(1.6 * scaled, scaled, 0.7, 0.6, 0.3)

        history = (EpochRecord(1.0, seconds, seconds, simulate_accuracy(shape.image_size)),)
        sizes = list_smaller_sizes(shape.image_size, candidate.recipe.min_image_size)
        metadata = data.fingerprint, data.classes, data.aspect, shape, "estimate", "Simulated CPU"
        training = TrainingRecord(candidate, job.seed, *metadata, history=history)
        training = replace(training, size_accuracies={s: simulate_accuracy(s) for s in sizes})
        write_record(job.output_directory / METADATA_FILE, training)
        (job.output_directory / WEIGHTS_FILE).touch()
        return training


class ResourceObserver(Observer):
    """Samples the coordinator's memory and open files after each tenth of the trials."""

    def __init__(self, trials: int) -> None:
        self._tenth = math.ceil(trials / 10)
        self.megabytes: list[int] = []
        self.open_files: list[int] = []

    def say(self, message: str) -> None:
        print(message)

    def status(self, status: Status) -> None:
        if (status.finished or 0) >= self._tenth * (len(self.megabytes) + 1):
            process = psutil.Process()
            self.megabytes.append(round(process.memory_info().rss / 1e6))
            self.open_files.append(process.num_handles() if psutil.WINDOWS else process.num_fds())
            print(f"{status.finished} finished, {len(status.running)} training", flush=True)


def compute_utilization(
    spans: list[tuple[float, float]], start: float, end: float, workers: int
) -> float:
    seconds = sum(
        max(min(end_time, end) - max(start_time, start), 0) for start_time, end_time in spans
    )
    return round(seconds / (workers * (end - start)), 3)


def run_study(root: Path, arguments: argparse.Namespace) -> dict[str, object]:
    workers, source = arguments.workers, DataChoice(str(get_synthetic_dataset(IMAGE_COUNT, 8)))
    dataset = source.load()
    data = cache_images(dataset, SPACE.image_sizes)
    if arguments.durations:
        durations = Durations(*arguments.durations)
    else:
        durations = measure_durations(data, root, training=60)
    print(durations, flush=True)
    target, study = (
        SleepingTarget(durations.measurement, arguments.local),
        StudyStorage(root, "many"),
    )
    plan_fields = source, True, data.classes, data.aspect, SPACE, 0, target.info
    observer = ResourceObserver(arguments.trials)
    with study.acquire_lock(), closing(SleepingExecutor(workers, durations)) as executor:
        study.write_plan(
            Plan("study", time.time(), {}, SPACE.axes, *plan_fields, precision=Precision.FP32)
        )
        (scratch := root / "scratch").mkdir()
        profiler = StudyProfiler(study, cast(Target, target), executor, scratch)
        callbacks = [ReportCallback(observer), MlflowCallback(observer)]
        start, cpu_before = time.monotonic(), time.thread_time()
        budget = Budget(None, arguments.trials, start)
        context = StudyContext(
            study, dataset, data, TargetSettings(), executor, profiler, budget, observer, callbacks
        )
        Coordinator(context).run_trials()
        end, cpu_seconds = time.monotonic(), time.thread_time() - cpu_before
        for callback in callbacks:
            callback.on_finish(study)
    busy_spans = executor.training_spans + executor.profiling_spans
    steady = (
        executor.training_start_times[min(workers, arguments.trials // 2)],
        executor.training_start_times[-1],
    )
    return {
        "workers": workers,
        "trials": len(study.read_trials()),
        "trials_with_parent": sum(trial.parent is not None for trial in study.read_trials()),
        "seconds_of": durations._asdict(),
        "wall_s": round(end - start),
        "busy": compute_utilization(busy_spans, start, end, workers),
        "training": compute_utilization(executor.training_spans, start, end, workers),
        "busy_between_ramps": compute_utilization(busy_spans, *steady, workers),
        "measured": target.measured_count,
        "target_busy": round(target.measured_count * durations.measurement / (end - start), 3),
        "coordinator_cpu_s": round(cpu_seconds),
        "last_publishing_s": round(time.monotonic() - end),
        "megabytes": observer.megabytes,
        "open_files": observer.open_files,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--local", action="store_true", help="workers pause for the target")
    parser.add_argument("--durations", type=float, nargs=3, metavar=("TRAIN", "PROFILE", "MEASURE"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        results = run_study(Path(root), arguments)
    case = f"{'local' if arguments.local else 'separate'}-{arguments.workers}"
    figures.record("many_workers", case, results)


if __name__ == "__main__":
    main()
