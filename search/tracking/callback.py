"""The callback that keeps the Pareto chart and MLflow up to date while a study runs."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from weakref import finalize

import psutil

from ...pipelines.utils.rate_limiter import RateLimiter
from ...pipelines.utils.serialization import compute_file_signature
from ..analysis.results import load_results
from ..engine.callbacks import Observer, StudyCallback
from ..reporting.front_image import update_chart
from ..storage.study_storage import RECORD_DIRECTORIES, StudyStorage
from .files import list_report_files
from .writer_process import TrackingError, WriterProcess

MAX_TIME_FRACTION = 0.04
MAX_WAIT_SECONDS = 1.5
RETRY_INTERVAL_SECONDS = 30
RECHECK_INTERVAL_SECONDS = 600  # restores runs that are deleted in MLflow during the study

logger = logging.getLogger(__name__)


class MlflowCallback(StudyCallback):
    """Synchronizes one study to MLflow, through a writer process.

    It waits for the writer, whose CPU use would otherwise fall into the next energy measurement,
    but only for `MAX_WAIT_SECONDS` per call and `MAX_TIME_FRACTION` of the study's time.

    Args:
        observer: Receives a message on the first failure. Later failures are only logged.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer, self._rate_limiter = observer, RateLimiter(MAX_TIME_FRACTION)
        self._writer: WriterProcess | None = None
        self._signature = ""  # of the study's files, when the chart was last updated
        self._needs_sync = self._has_warned = False
        self._retry_at, self._recheck_at = 0.0, monotonic() + RECHECK_INTERVAL_SECONDS

    @property
    def _busy_writer(self) -> WriterProcess | None:
        return self._writer if self._writer and self._writer.is_busy else None

    def on_progress(self, study: StudyStorage) -> None:
        if self._rate_limiter.is_due:
            with self._report_errors(), self._rate_limiter.track_call():
                self._sync_changes(study)

    def on_finish(self, study: StudyStorage) -> None:
        with self._report_errors():
            if writer := self._busy_writer:
                with suppress(TrackingError):  # the error of an earlier request may be obsolete
                    writer.wait_for_response()
            writer = self._ensure_writer(study)
            try:
                update_chart(study, load_results(study), every_point=True)
                deque(writer.sync_all(), maxlen=0)
            finally:
                self._close_writer()

    def wait_until_idle(self) -> None:
        if writer := self._busy_writer:
            with suppress(psutil.Error):
                process = psutil.Process(writer.process.pid)
                while process.cpu_percent(interval=0.2) > 10:
                    pass

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.info("MLflow sync failed: %s", error)  # the writer has redacted any secret
            self._needs_sync, self._retry_at = True, monotonic() + RETRY_INTERVAL_SECONDS
            if not self._has_warned:
                self._has_warned = True
                self._observer.say(
                    f"MLflow could not be updated ({error}). "
                    "The study keeps its own records, and `lpsearch ui` syncs MLflow from them."
                )

    def _sync_changes(self, study: StudyStorage) -> None:
        now = monotonic()
        if recheck := now >= self._recheck_at:
            self._recheck_at = now + RECHECK_INTERVAL_SECONDS
        if writer := self._busy_writer:
            self._poll_writer(writer, timeout=0)
        if recheck or _compute_study_signature(study) != self._signature:
            update_chart(study, load_results(study), every_point=recheck)
            self._signature, self._needs_sync = _compute_study_signature(study), True

        timeout = now + MAX_WAIT_SECONDS - monotonic()
        if self._needs_sync and now >= self._retry_at and not self._busy_writer:
            writer, self._needs_sync = self._ensure_writer(study), False
            writer.request_sync(recheck)
            self._poll_writer(writer, timeout)

    def _poll_writer(self, writer: WriterProcess, timeout: float) -> None:
        if (progress := writer.poll_response(timeout)) and not progress.is_complete:
            self._needs_sync = True

    def _ensure_writer(self, study: StudyStorage) -> WriterProcess:
        if not self._writer or self._writer.process.poll() is not None:
            self._writer = WriterProcess(study)
            self._close_writer = finalize(self, self._writer.close)
        return self._writer


def _compute_study_signature(study: StudyStorage) -> str:
    paths = [study.directory / name for name in (*RECORD_DIRECTORIES, "limits.json", "frame.json")]
    return compute_file_signature(paths + list_report_files(study))
