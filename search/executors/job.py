"""Jobs, which are futures of function calls on a worker, and their errors."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

type TracebackWriter = Callable[[str], Path]
"""Stores the text of a traceback, and returns the path to show for it."""

type Outcome = bytes | Exception
"""A job's pickled result, or its error."""


class JobError(RuntimeError):
    """A job raised or hung. Its exception notes hold the worker's traceback, if there is one."""


class WorkerError(JobError):
    """A worker died, a system call failed or the job was canceled. A retry may succeed."""


class OutOfMemoryError(WorkerError):
    """An allocation failed, or the worker received SIGKILL, as from the out-of-memory killer."""


def build_cancellation_error() -> WorkerError:
    """Return the error with which a canceled job fails."""
    return WorkerError("The job was canceled.")


class JobCall(NamedTuple):
    """The arguments of `Executor.submit`, which are pickled for the worker."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    monitored: bool


class Job[T](Future[T]):
    """A future that can fail with `JobError`, `InputError` or, if a disk is full, `OSError`.

    Attributes:
        progress: Epochs completed, as last reported by a monitored job.
    """

    progress = 0.0

    def __init__(self, write_traceback: TracebackWriter | None = None) -> None:
        super().__init__()
        self._write_traceback = write_traceback
        self.set_running_or_notify_cancel()  # disables `cancel`: only the executor ends a job

    def set_exception(self, exception: BaseException | None) -> None:
        """Fail the job. A worker's traceback is stored, and the error's message names the file."""
        notes = getattr(exception, "__notes__", None)
        if exception and notes and self._write_traceback:
            with suppress(OSError):  # the job must end even if the disk is full
                path = self._write_traceback("\n".join(notes))
                exception.args = (f"{exception} [traceback: {path}]",)
        super().set_exception(exception)

    def set_outcome(self, outcome: Outcome) -> None:
        """Complete the job with the pickled result or the error in `outcome`."""
        if isinstance(outcome, Exception):
            self.set_exception(outcome)
            return
        try:
            result = pickle.loads(outcome)
        except Exception as error:
            self.set_exception(JobError(f"The job's result could not be unpickled: {error!r}"))
        else:
            self.set_result(result)
