"""The executor of one machine."""

import pickle
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...pipelines.utils.system import get_positive_env_number
from .base import Executor
from .job import Job, JobCall, WorkerError, build_cancellation_error
from .resources import WorkerAllocation
from .watchdog import HANG_TIMEOUT_SECONDS, Watchdog
from .worker_process import WorkerProcess

TICK_SECONDS = 0.5


class LocalExecutor(Executor):
    """Runs jobs in child processes, which start on demand.

    Args:
        device: The device name to pass to jobs.
        allocation: The number of worker slots, and the resources of each.
        plugins: Paths of the plugin files that each worker loads.
    """

    def __init__(
        self, device: str, allocation: WorkerAllocation, plugins: Sequence[str] = ()
    ) -> None:
        super().__init__(device)
        self._allocation, self._plugins = allocation, plugins
        self._hang_timeout = get_positive_env_number("LPSEARCH_PATIENCE", HANG_TIMEOUT_SECONDS)
        self._workers: dict[int, WorkerProcess] = {}  # by slot index
        self._queue: deque[tuple[Job[Any], bytes]] = deque()
        self._lock = threading.RLock()
        self._pause_count = 0
        self._closed = threading.Event()
        threading.Thread(target=self._run_watchdogs, daemon=True).start()

    @property
    def worker_count(self) -> int:
        return self._allocation.worker_count

    @property
    def jobs_per_device(self) -> int:
        return self._allocation.jobs_per_device

    def describe(self) -> str:
        gpu_count = self._allocation.gpu_count
        devices = f"{gpu_count} GPUs" if gpu_count > 1 else self.device
        return f"{self.worker_count} at a time on {devices}"

    def enqueue(self, job: Job[Any], pickled_call: bytes) -> None:
        """Queue `pickled_call`, a pickled `JobCall` whose outcome completes `job`."""
        job.add_done_callback(lambda _: self._dispatch_jobs())
        with self._lock:
            self._queue.append((job, pickled_call))
        self._dispatch_jobs()

    @contextmanager
    def pause_workers(self) -> Iterator[None]:
        try:
            self.pause()
            yield
        finally:
            self.resume()

    def pause(self) -> None:
        """Block until every worker is paused. Calls nest: each needs a matching `resume`."""
        with self._lock:
            self._pause_count += 1
            workers = list(self._workers.values())
            if self._pause_count == 1:
                for worker in workers:
                    worker.pause()
        for worker in workers:
            worker.wait_until_paused()

    def resume(self) -> None:
        """Undo one call of `pause`."""
        with self._lock:
            self._pause_count -= 1
            if not self._pause_count:
                for worker in self._workers.values():
                    worker.resume()
        self._dispatch_jobs()

    def cancel(self, jobs: Sequence[Job[Any]]) -> None:
        """Fail `jobs`, and kill the workers that are running them."""
        with self._lock:
            queued_jobs = [job for job, _ in self._queue if job in jobs]
            self._queue = deque(entry for entry in self._queue if entry[0] not in jobs)
            busy_workers = [worker for worker in self._workers.values() if worker.job in jobs]
        for job in queued_jobs:
            job.set_outcome(build_cancellation_error())
        for worker in busy_workers:
            worker.terminate()

    def cancel_jobs(self) -> None:
        self.cancel(self._get_pending_jobs())

    def close(self) -> None:
        self._closed.set()
        self.cancel_jobs()
        for worker in self._workers.values():
            worker.terminate()

    def _start(self, job: Job[Any], call: JobCall) -> None:
        self.enqueue(job, pickle.dumps(call))

    def _dispatch_jobs(self) -> None:
        with self._lock:
            while self._queue and not self._pause_count and not self._closed.is_set():
                if (slot_index := self._find_free_slot()) is None:
                    return
                job, call = self._queue.popleft()
                try:
                    self._start_in_slot(slot_index, job, call)
                except OSError as error:
                    job.set_outcome(WorkerError(f"No worker could be started: {error}"))

    def _find_free_slot(self) -> int | None:
        """Prefer the least loaded device, then the lowest index, whose worker is likeliest warm."""
        busy_slots = {index for index, worker in self._workers.items() if worker.job}
        load = Counter(map(self._allocation.get_device_index, busy_slots))
        free = (index for index in range(self.worker_count) if index not in busy_slots)
        return min(free, key=lambda i: load[self._allocation.get_device_index(i)], default=None)

    def _start_in_slot(self, index: int, job: Job[Any], call: bytes) -> None:
        watchdog = Watchdog(self._hang_timeout)
        while not (index in self._workers and self._workers[index].start_job(job, call, watchdog)):
            self._workers[index] = WorkerProcess(self._plugins, self._allocation.get_env(index))

    def _run_watchdogs(self) -> None:
        # Counting ticks, instead of reading a clock, excludes time during which the system sleeps.
        while not self._closed.wait(TICK_SECONDS):
            for worker in self._workers.copy().values():
                worker.tick_watchdog(TICK_SECONDS)
