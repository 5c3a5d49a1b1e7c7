"""Runs the tasks that end in a measurement: workers export models, and the target measures them."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from ...pipelines.data.image_cache import CachedDataset
from ...pipelines.export.variants import ensure_variant
from ...pipelines.models.precision import Precision
from ...pipelines.profiling.profiler import ProfilingJob, ProfilingResult, profile_candidate
from ..analysis.results import Result
from ..executors import Job, JobError
from ..scheduling.trial_state import CostEstimate, ProfileTask, VariantEstimate, VariantTask
from ..storage.schema import MeasurementKey, TrialRecord
from .study_profiler import Artifacts, StudyProfiler

EPOCH_OVERHEAD_FACTOR = 1.1  # scoring and checkpoints add to the time of the training steps
MAX_REMOTE_BATCH_SIZE = 4  # no result is available until the whole batch is measured
POLL_SECONDS = 0.5  # one long wait would miss Ctrl-C on Windows

type Outcome = tuple[ProfileTask | VariantTask, CostEstimate | VariantEstimate | BaseException]


class _ExportedTask(NamedTuple):
    task: ProfileTask | VariantTask
    artifacts: Artifacts
    seconds_per_image: float = 0.0  # of training
    worker_s: float = 0.0


class ProfilingQueue:
    """Turns each `ProfileTask` into a `CostEstimate`, and each `VariantTask` into an estimate.

    A task that fails gives its error instead. Close the queue after use.

    Args:
        profiler: Supplies the study, the workers and the target.
        data: The study's dataset. If it is None, no `ProfileTask` may be submitted, and a variant
            that needs it loads it.
    """

    def __init__(self, profiler: StudyProfiler, data: CachedDataset | None) -> None:
        self._profiler, self._executor, self._data = profiler, profiler.executor, data
        self._jobs: dict[Job[Any], tuple[ProfileTask | VariantTask, float]] = {}
        self._records: dict[int, TrialRecord] = {}  # by the index of a `VariantTask`
        self._unmeasured: list[_ExportedTask] = []
        self._remote_batch: Future[list[Outcome]] | None = None
        self._thread = ThreadPoolExecutor(1)
        self.measured_costs: list[Result] = []

    @property
    def futures(self) -> list[Future[Any]]:
        """The futures to wait on before the next `poll`."""
        return [*self._jobs, *filter(None, [self._remote_batch])]

    @property
    def is_busy(self) -> bool:
        return bool(self.futures or self._unmeasured)

    def submit(self, task: ProfileTask, max_seconds: float, micro_batch_count: int = 1) -> None:
        """Start `task`. Timing stops early if the full schedule would exceed `max_seconds`."""
        assert self._data
        candidate, device = task.candidate, self._executor.device
        precisions = self._profiler.list_pending_precisions(candidate)
        directory = self._profiler.create_artifact_directory() if precisions else None
        max_per_image = max_seconds / (self._count_epoch_images(task) * candidate.recipe.epochs)
        job = ProfilingJob(
            candidate,
            self._data,
            device,
            directory,
            max_per_image,
            micro_batch_count,
            precisions,
            self._profiler.target.runtime,
        )
        self._jobs[self._executor.submit(profile_candidate, job)] = task, time.monotonic()

    def submit_variant(self, task: VariantTask, trial: TrialRecord) -> None:
        """Start `task`, whose index stands for `trial`."""
        directory = self._profiler.storage.get_model_path(trial.number)
        job = self._executor.submit(
            ensure_variant, directory, self._profiler.deploy(task.deployment), self._data
        )
        self._jobs[job], self._records[task.index] = (task, time.monotonic()), trial

    def poll(self) -> list[Outcome]:
        """Return the outcomes since the last call. This blocks while a local target measures."""
        outcomes: list[Outcome] = []
        for job in [job for job in self._jobs if job.done()]:
            task, start = self._jobs.pop(job)
            if error := job.exception():
                outcomes.append((task, error))
            else:
                self._unmeasured.append(self._collect_export(task, job.result(), start))
        if self._remote_batch and self._remote_batch.done():
            outcomes += self._remote_batch.result()
            self._remote_batch = None
        if not (batch := self._unmeasured) or self._remote_batch:
            return outcomes
        if not self._profiler.target.is_local:
            batch, self._unmeasured = batch[:MAX_REMOTE_BATCH_SIZE], batch[MAX_REMOTE_BATCH_SIZE:]
            self._remote_batch = self._thread.submit(self._measure_batch, batch, 0)
        elif not self._jobs:  # workers pause for a local measurement, but these jobs cannot
            self._unmeasured = []
            outcomes += self._measure_batch(batch, self._executor.worker_count)
        return outcomes

    def drain(self) -> Iterator[Outcome]:
        """Yield the outcomes of all submitted tasks, as they end."""
        while self.is_busy:
            wait(self.futures, POLL_SECONDS, FIRST_COMPLETED)
            yield from self.poll()

    def wait_for_target(self) -> None:
        """Block until the remote batch is measured. No task may be submitted afterwards."""
        self._thread.shutdown()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _count_epoch_images(self, task: ProfileTask) -> float:
        assert self._data
        split = self._data.open_split("train", task.candidate.architecture.image_size)
        return len(split) * EPOCH_OVERHEAD_FACTOR

    def _collect_export(
        self, task: ProfileTask | VariantTask, result: ProfilingResult | Path, start: float
    ) -> _ExportedTask:
        if isinstance(result, Path):
            assert isinstance(task, VariantTask)
            trial = self._records[task.index]
            return _ExportedTask(task, self._profiler.register_variant(trial, task.deployment))
        artifacts = {MeasurementKey(a.graph, a.precision): a for a in result.artifacts if a.graph}
        return _ExportedTask(task, artifacts, result.seconds_per_image, time.monotonic() - start)

    def _measure_batch(self, batch: list[_ExportedTask], paused_worker_count: int) -> list[Outcome]:
        start = time.monotonic()
        self._profiler.measure_quick([pair for item in batch for pair in item.artifacts.items()])
        paused_s = paused_worker_count * (time.monotonic() - start) / len(batch)
        return [(item.task, self._build_estimate(item, paused_s)) for item in batch]

    def _build_estimate(
        self, item: _ExportedTask, paused_s: float
    ) -> CostEstimate | VariantEstimate | JobError:
        profiler, task = self._profiler, item.task
        if isinstance(task, VariantTask):
            estimate = profiler.get_variant_estimate(self._records[task.index], task.deployment)
            return estimate or JobError(profiler.get_error(*item.artifacts))
        graph = profiler.storage.plan.get_graph_spec(task.candidate)
        epoch_s = item.seconds_per_image * self._count_epoch_images(task)
        if not (
            cost := profiler.get_cost_estimate(task.candidate, epoch_s, item.worker_s + paused_s)
        ):
            error = profiler.get_error(MeasurementKey(graph), MeasurementKey(graph, Precision.INT8))
            return JobError(error or "--precision is int8, but this candidate cannot be quantized.")
        self.measured_costs += profiler.get_costs(task.candidate).values()
        return cost
