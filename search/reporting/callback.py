"""Writing `report.html`, on demand and while a study runs."""

import logging
from pathlib import Path

from ...pipelines.utils.filesystem import atomic_write
from ...pipelines.utils.rate_limiter import RateLimiter
from ...pipelines.utils.serialization import compute_file_signature
from ..engine.callbacks import Observer, StudyCallback
from ..storage.study_storage import RECORD_DIRECTORIES, StudyStorage

logger = logging.getLogger(__name__)

TIME_FRACTION = 0.015
MIN_INTERVAL_SECONDS = 30  # each version, of 5 MB, is also sent to MLflow


def get_report_path(study: StudyStorage) -> Path:
    return study.directory / "report.html"


def write_report(name: str | None = None, *, root: Path = Path()) -> Path:
    """Write the report of a study or an ablation from its records alone, and return its path.

    Args:
        name: The study. Default: the one that ran last.
        root: The directory that contains `studies/`.

    Raises:
        InputError: There is no such study.
    """
    return _write_page(StudyStorage.find(root, name), in_progress=False)


def _write_page(study: StudyStorage, in_progress: bool) -> Path:
    from .page import render_page  # imports Jinja, Plotly and NumPy

    with atomic_write(path := get_report_path(study)) as temporary_path:
        # A file name that is not valid Unicode must not fail the whole page.
        temporary_path.write_text(render_page(study, in_progress), "utf-8", errors="replace")
    return path


class ReportCallback(StudyCallback):
    """Rewrites the report when records change. A failure is only reported to `observer`."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._has_warned, self._signature = observer, False, ""
        self._rate_limiter = RateLimiter(TIME_FRACTION, MIN_INTERVAL_SECONDS)

    def on_progress(self, study: StudyStorage) -> None:
        if not self._rate_limiter.is_due:
            return
        signature = compute_file_signature(study.directory / name for name in RECORD_DIRECTORIES)
        if signature != self._signature:
            self._signature = signature
            with self._rate_limiter.track_call():
                self._try_write(study, in_progress=True)

    def on_finish(self, study: StudyStorage) -> None:
        self._try_write(study, in_progress=False)

    def _try_write(self, study: StudyStorage, in_progress: bool) -> None:
        try:
            _write_page(study, in_progress)
        except Exception as error:
            logger.debug("Writing the report failed", exc_info=True)
            if not (in_progress and self._has_warned):
                self._has_warned = True
                self._observer.say(f"The report could not be written ({error}).")
