"""`--verbose`: log records and tracebacks on stderr."""

import io
import logging

import pytest
from click.testing import CliRunner
from rich.console import Console

from lpsearch.blocks import InputError
from lpsearch.cli import output, progress
from lpsearch.cli.main import main
from lpsearch.search.engine.callbacks import Status
from lpsearch.search.storage.study_storage import StudyStorage

logger = logging.getLogger("lpsearch.search.example")


@pytest.fixture(autouse=True)
def failing_front(monkeypatch):
    """Makes `lpsearch front` log at two levels and then fail."""

    def find_study(*_):
        logger.debug("[red]debug %d", 1)
        logger.warning("warning 2")
        raise InputError("no study")

    monkeypatch.setattr(StudyStorage, "find", find_study)


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_the_verbose_flag(name):
    result = CliRunner().invoke(main, ["-v", name, "-v", "--help"])
    assert result.exit_code == 0 and "-v, --verbose" in result.stdout


@pytest.mark.parametrize("arguments", ["-v front", "front --verbose", "--verbose front -v"])
def test_verbose_prints_debug_records_once_and_the_traceback(arguments):
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("DEBUG lpsearch.search.example: [red]debug 1\n") == 1
    assert "in find_study" in result.stderr
    assert result.stderr.endswith("\nError: no study\n")


def test_verbose_applies_to_an_error_in_an_earlier_option():
    assert "Traceback" in CliRunner().invoke(main, "study --time soon -v").stderr


def test_default_prints_only_warnings_even_if_the_logger_level_is_debug(caplog):
    caplog.set_level(logging.DEBUG, "lpsearch")  # as a study's log file does
    assert CliRunner().invoke(main, "front").stderr == "warning 2\nError: no study\n"


def test_logger_configuration_is_restored_after_the_command():
    package_logger = logging.getLogger("lpsearch")
    expected = package_logger.level, package_logger.propagate, list(package_logger.handlers)
    CliRunner().invoke(main, "front -v")
    assert (package_logger.level, package_logger.propagate, package_logger.handlers) == expected


def test_log_record_is_printed_above_the_live_progress_line(monkeypatch):
    terminal = io.StringIO()
    console = Console(file=terminal, force_terminal=True, force_interactive=True, highlight=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(output, "stderr", console)
    monkeypatch.setattr(progress, "stderr", console)

    def find_study(*_):
        with progress.show_progress() as observer:
            observer.status(Status(3, [], None))
            logger.debug("record")
        raise InputError("no study")

    monkeypatch.setattr(StudyStorage, "find", find_study)
    CliRunner().invoke(main, "front -v")
    before, _, after = terminal.getvalue().partition("record\n")
    assert "3 finished\r\x1b[2K" in before  # the line is erased, and then redrawn
    assert after.startswith("3 finished")
