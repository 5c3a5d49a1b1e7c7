"""The child process that writes a study's runs. `WriterProcess` is the parent's side.

It responds to each `SyncRequest` with a `SyncProgress`, or with a redacted error message.
"""

import sys
import threading
from pathlib import Path
from typing import NamedTuple

from ..executors.child_process import Connection
from ..storage.study_storage import StudyStorage
from .environment import suspend_gc
from .store import TrackingStore

EXIT_TIMEOUT_SECONDS = 1.5  # to finish the current request after the parent has closed its end
LOCK_POLL_SECONDS = 0.005


class SyncRequest(NamedTuple):
    """The arguments of `MlflowSynchronizer.sync`."""

    seconds: float
    recheck: bool


class SyncProgress(NamedTuple):
    """The state of a study's experiment.

    Attributes:
        experiment_id: The experiment.
        chart_run_id: The run that has the image of the Pareto front, if there is one.
        has_front: Whether the runs of the Pareto front are up to date.
        is_complete: Whether all runs are.
    """

    experiment_id: str
    chart_run_id: str | None
    has_front: bool
    is_complete: bool


def serve() -> None:
    """Handle requests until the parent exits. The arguments are the study's root and name."""
    connection, sync_lock = Connection.connect_to_parent(), threading.Lock()
    # Waiting for the lock before the exit keeps Ctrl-C from leaving a run partially written.
    requests = connection.listen_to_parent(lambda: sync_lock.acquire(timeout=EXIT_TIMEOUT_SECONDS))
    with suspend_gc():
        from .synchronizer import MlflowSynchronizer

    study = StudyStorage(Path(sys.argv[1]), sys.argv[2])
    store = TrackingStore(study.root)
    synchronizer = MlflowSynchronizer(store, study)
    while True:
        request: SyncRequest = requests.get()
        with sync_lock:
            try:
                response = synchronizer.sync(request.seconds, request.recheck)
            except Exception as error:
                response = store.format_error(error)
        connection.send(response)
