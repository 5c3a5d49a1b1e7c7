"""The interface of all executors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager
from typing import Any

from .job import Job, JobCall, TracebackWriter


class Executor(ABC):
    """Runs jobs in worker processes. A worker that dies or hangs fails one job and is replaced.

    Attributes:
        device: The device name to pass to jobs, which is valid in every worker.
        write_traceback: If set, stores the worker's traceback of each job that fails.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.write_traceback: TracebackWriter | None = None
        self._jobs: set[Job[Any]] = set()

    @property
    @abstractmethod
    def worker_count(self) -> int:
        """Maximum concurrent jobs, at least 1. On a cluster it changes as nodes join and leave."""

    @property
    @abstractmethod
    def jobs_per_device(self) -> int:
        """Maximum concurrent jobs on one device."""

    @property
    def idle_count(self) -> int:
        """Number of further jobs that could start immediately."""
        return max(0, self.worker_count - len(self._get_pending_jobs()))

    @abstractmethod
    def describe(self) -> str:
        """Return a summary for display, such as "4 at a time on 2 GPUs"."""

    def submit[T](
        self, function: Callable[..., T], *arguments: Any, monitored: bool = False
    ) -> Job[T]:
        """Schedule `function(*arguments)` on the next idle worker, and return its job.

        Args:
            function: A picklable function.
            *arguments: Picklable arguments.
            monitored: Append a `TrainingMonitor` to `arguments`, through which the job reports
                progress and is paused.
        """
        job = Job[T](self.write_traceback)
        self._start(job, JobCall(function, arguments, monitored))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    def map[T](self, function: Callable[..., T], calls: Iterable[Sequence[Any]]) -> list[Job[T]]:
        """Submit `function` with each argument tuple in `calls`, and return the completed jobs."""
        jobs = [self.submit(function, *arguments) for arguments in calls]
        wait_for_jobs(jobs)
        return jobs

    @abstractmethod
    def pause_workers(self) -> AbstractContextManager[None]:
        """Keep this machine's workers idle within the context, for an energy measurement.

        Monitored jobs pause between steps. Other running jobs finish before the context is entered.
        """

    @abstractmethod
    def cancel_jobs(self) -> None:
        """Fail all running and queued jobs. Their writes are atomic, so no file is left partial."""

    @abstractmethod
    def close(self) -> None:
        """Cancel all jobs and terminate the workers."""

    @abstractmethod
    def _start(self, job: Job[Any], call: JobCall) -> None:
        """Schedule `call` without blocking, and complete `job` with its outcome."""

    def _get_pending_jobs(self) -> list[Job[Any]]:
        return [job for job in self._jobs.copy() if not job.done()]


def wait_for_jobs(jobs: Sequence[Job[Any]]) -> None:
    """Block until all `jobs` are done."""
    while wait(jobs, 0.5).not_done:  # without a timeout, Ctrl-C would not interrupt it on Windows
        pass
