"""Writes the records of the "lpsearch" logger to a study's log file."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .callbacks import Observer

LOG_FILE = "study.log"

_logger = logging.getLogger(__name__)
_package_logger = logging.getLogger("lpsearch")
_lock = threading.Lock()


class LoggingObserver(Observer):
    """Logs each message at INFO, and forwards every call to `observer`."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer._observer if isinstance(observer, LoggingObserver) else observer
        self.study_opened, self.status = observer.study_opened, observer.status
        self.trial_ended = observer.trial_ended

    def say(self, message: str) -> None:
        _logger.info("%s", message)
        self._observer.say(message)


class _StudyLogHandler(logging.Handler):
    """Serves all open studies, as they share the package's logger.

    The logger is set to DEBUG, which would flood the root logger's handlers, and a handler turns
    off Python's last-resort output of warnings. So this handler takes over the propagation, and
    passes on exactly the records that would have been output without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.thread_ids: dict[Path, int] = {}  # by log file, of the thread that runs its study
        self.saved_level, self.saved_propagate = _package_logger.level, _package_logger.propagate

    def emit(self, record: logging.LogRecord) -> None:
        # A background thread belongs to no particular study, so its records go to every file.
        paths = [path for path, ident in self.thread_ids.copy().items() if ident == record.thread]
        for path in paths or list(self.thread_ids):
            # Opened for each record, so that a full disk leaves no buffer that fails on closing.
            with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{self.format(record)}\n")
        has_output = logging.root.handlers or _package_logger.handlers == [self]
        is_enabled = record.levelno >= (self.saved_level or logging.root.level)
        if self.saved_propagate and is_enabled and has_output:
            logging.root.callHandlers(record)


@contextmanager
def open_study_log(directory: Path) -> Iterator[None]:
    """Append all records to `study.log` in `directory` during the block, ignoring any OSError."""
    with _lock:
        handlers = (h for h in _package_logger.handlers if isinstance(h, _StudyLogHandler))
        handler = next(handlers, None) or _StudyLogHandler()
        handler.thread_ids[directory / LOG_FILE] = threading.get_ident()
        _package_logger.addHandler(handler)
        _package_logger.setLevel(logging.DEBUG)
        _package_logger.propagate = False
    try:
        yield
    except BaseException as error:
        _logger.debug("The run ended with %r", error)
        raise
    finally:
        with _lock:
            del handler.thread_ids[directory / LOG_FILE]
            if not handler.thread_ids:
                _package_logger.setLevel(handler.saved_level)
                _package_logger.propagate = handler.saved_propagate
                _package_logger.removeHandler(handler)
