"""The parent's handle on the process that writes a study's runs, one time slice per request."""

import logging
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..executors.child_process import Connection
from ..storage.study_storage import StudyStorage
from .environment import build_mlflow_env
from .store import TrackingStore
from .writer import EXIT_TIMEOUT_SECONDS, LOCK_POLL_SECONDS, SyncProgress, SyncRequest

SLICE_SECONDS = 0.5
# HTTP requests have their own timeout, and one upload may be slow. Database calls have none.
SERVER_TIMEOUT_SECONDS, DATABASE_TIMEOUT_SECONDS = 600, 60

logger = logging.getLogger(__name__)


class TrackingError(Exception):
    """A sync failed. The message names the store and the cause, and contains no secret."""


class WriterProcess:
    """Launches a writer for `study`, and sends it one request at a time."""

    def __init__(self, study: StudyStorage) -> None:
        self.store = store = TrackingStore(study.root)
        self._timeout = DATABASE_TIMEOUT_SECONDS if store.is_database else SERVER_TIMEOUT_SECONDS
        arguments = f"{__package__}.writer", str(study.root), study.name
        self.process, self._connection = Connection.launch_child(
            *arguments, env=build_mlflow_env(), stderr=subprocess.DEVNULL
        )
        logger.debug("Started MLflow writer %d for %s", self.process.pid, store.redacted_uri)
        self._responses: SimpleQueue[SyncProgress | str] = SimpleQueue()
        self._deadline: float | None = None
        threading.Thread(target=self._receive_responses, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        """Whether the response to the last request has yet to be collected."""
        return self._deadline is not None

    def request_sync(self, recheck: bool = False, seconds: float = SLICE_SECONDS) -> None:
        """Start `MlflowSynchronizer.sync(seconds, recheck)` in the writer, without blocking."""
        self._deadline = time.monotonic() + self._timeout
        self._connection.send(SyncRequest(seconds, recheck))

    def poll_response(self, timeout: float) -> SyncProgress | None:
        """Return the response, or None if it does not arrive within `timeout` seconds.

        Raises:
            TrackingError: The sync failed, the writer exited, or it hung and was killed.
        """
        try:
            response = self._responses.get(timeout=max(timeout, 0))
        except Empty:
            if self._deadline is None or time.monotonic() < self._deadline:
                return None
            self.process.kill()
            self.process.wait()
            response = f"{self.store.redacted_uri}: no response within {self._timeout} s"
        self._deadline = None
        if isinstance(response, str):
            raise TrackingError(response)
        return response

    def wait_for_response(self) -> SyncProgress:
        """Block until `poll_response` returns a response or raises."""
        while not (progress := self.poll_response(0.5)):  # on Windows, Ctrl-C ends no long wait
            pass
        return progress

    def sync_all(self) -> Iterator[SyncProgress]:
        """Recheck every run and write all that is missing. Yield the progress after each slice."""
        self.request_sync(recheck=True, seconds=2 * SLICE_SECONDS)
        while not (progress := self.wait_for_response()).is_complete:
            yield progress
            time.sleep(2 * LOCK_POLL_SECONDS)  # lets another writer of this study take the lock
            self.request_sync(seconds=2 * SLICE_SECONDS)
        yield progress

    def close(self) -> None:
        """Give the writer `EXIT_TIMEOUT_SECONDS` to finish its request, and then kill it."""
        self._connection.close_output()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.wait()

    def _receive_responses(self) -> None:
        with suppress(OSError), self.process:  # on exit, closes the pipes and waits for the process
            for response in self._connection:
                self._responses.put(response)
        exit_code = self.process.wait()
        self._responses.put(f"{self.store.redacted_uri}: the writer exited with code {exit_code}")
