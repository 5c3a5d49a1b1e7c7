"""The study's log file, and that it changes no other log output."""

import errno
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from lpsearch.search import Observer
from lpsearch.search.engine.study_log import LOG_FILE, LoggingObserver, open_study_log

PACKAGE_LOGGER, LOGGER = logging.getLogger("lpsearch"), logging.getLogger("lpsearch.test")


def read_messages(directory):
    lines = (directory / LOG_FILE).read_text(encoding="utf-8").splitlines()
    return [line.partition(": ")[2] for line in lines]


@contextmanager
def use_stderr_handler_on(logger):
    """Remove pytest's handlers from the root logger, and add a stream handler to `logger`."""
    handlers = [logging.StreamHandler()] if logger else []
    with (
        mock.patch.object(logging.root, "handlers", []),
        mock.patch.object(logger or LOGGER, "handlers", handlers),
    ):
        yield


def test_log_appends_timestamped_records_and_restores_logger(tmp_path):
    expected = PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate, list(PACKAGE_LOGGER.handlers)
    for message in "first", "second":
        with open_study_log(tmp_path):
            LOGGER.debug(message)
        LOGGER.warning("after closing")
    assert read_messages(tmp_path) == ["first", "second"]
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\S+ DEBUG", (tmp_path / LOG_FILE).read_text())
    assert (PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate, PACKAGE_LOGGER.handlers) == expected


def test_error_that_ends_run_is_logged(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_study_log(tmp_path):
        raise KeyboardInterrupt
    assert read_messages(tmp_path) == ["The run ended with KeyboardInterrupt()"]


@pytest.mark.parametrize(
    ("logger", "expected"),
    [(None, "warning\n"), (logging.root, "warning\n"), (PACKAGE_LOGGER, "debug\nwarning\n")],
)
def test_stderr_gets_warnings_once_and_debug_only_on_request(tmp_path, capsys, logger, expected):
    with use_stderr_handler_on(logger), open_study_log(tmp_path):
        LOGGER.debug("debug")
        LOGGER.warning("warning")
    assert capsys.readouterr().err == expected


def test_full_disk_raises_and_prints_nothing(tmp_path, capsys):
    disk_full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(Path, "open", mock.mock_open()) as opener:
        opener.return_value.write.side_effect = disk_full
        with open_study_log(tmp_path):
            LOGGER.debug("lost")
    opener.return_value.write.assert_called_once()
    assert capsys.readouterr().err == ""


def test_concurrent_studies_get_their_own_records(tmp_path):
    barrier = threading.Barrier(2, timeout=30)

    def run_study(name):
        (tmp_path / name).mkdir()
        with open_study_log(tmp_path / name):
            barrier.wait()
            LOGGER.debug(name)
            barrier.wait()

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(run_study, "ab"))
    assert [read_messages(tmp_path / name) for name in "ab"] == [["a"], ["b"]]
    assert PACKAGE_LOGGER.propagate


def test_observer_message_is_logged_once_and_all_calls_are_forwarded(tmp_path):
    inner = mock.create_autospec(Observer, instance=True)
    observer = LoggingObserver(LoggingObserver(inner))
    methods = [name for name in vars(Observer) if not name.startswith("_")]
    with open_study_log(tmp_path):
        for name in methods:
            getattr(observer, name)("100%")
    assert read_messages(tmp_path) == ["100%"]
    assert [call[0] for call in inner.method_calls] == methods
