"""A failed job's traceback is stored in the study's directory, and its error names the file."""

import ctypes
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from lpsearch.blocks.plugins import load_plugins
from lpsearch.search import parse_duration
from lpsearch.search.executors import open_executor
from lpsearch.search.storage.study_storage import StudyStorage

from ...support.process_helpers import jobs as jobs
from ...support.process_helpers import posix_only


@pytest.fixture
def study(tmp_path):
    study = StudyStorage(tmp_path, "s")
    study.directory.mkdir(parents=True)
    return study


def run_failing_job(study, function, *arguments, monitored=False):
    with open_executor("cpu", 1, 1, []) as executor:
        executor.write_traceback = study.write_traceback
        message = str(executor.submit(function, *arguments, monitored=monitored).exception())
        assert executor.submit(abs, -1).result() == 1
    return message


def read_traceback(study, message):
    path = study.root / re.search(r"\[traceback: (.+)\]$", message)[1]
    assert path.is_relative_to(study.directory)
    return path.read_text(encoding="utf-8")


def test_exception_is_stored_with_its_cause(study, jobs):
    message = run_failing_job(study, jobs.raise_chained_error)
    assert message.startswith("RuntimeError: outer")
    text = read_traceback(study, message)
    assert "in raise_chained_error" in text
    assert "KeyError: 'größe'" in text


@posix_only
def test_segmentation_fault_is_stored_with_its_stack(study):
    message = run_failing_job(study, ctypes.string_at, 0)
    assert "SIGSEGV" in message
    assert "in string_at" in read_traceback(study, message)


@posix_only
@pytest.mark.parametrize("name", ["spin_after_step", "hold_gil"])
@pytest.mark.slow
def test_hung_job_is_stored_with_its_stack(study, jobs, monkeypatch, name):
    monkeypatch.setenv("LPSEARCH_PATIENCE", "0.5")
    message = run_failing_job(study, getattr(jobs, name), monitored=True)
    assert "hung" in message
    assert f"in {name}" in read_traceback(study, message)


@posix_only
@pytest.mark.slow
def test_hung_job_that_ignores_the_dump_signal_is_killed(study, jobs, monkeypatch):
    monkeypatch.setenv("LPSEARCH_PATIENCE", "0.5")
    assert "hung" in run_failing_job(study, jobs.spin_ignoring_sigusr1, monitored=True)


def test_input_error_is_stored_only_if_it_wraps_an_exception(study, tmp_path):
    assert "traceback" not in run_failing_job(study, parse_duration, "soon")
    (plugin := tmp_path / "plugin.py").write_text("import torch_that_is_absent")
    message = run_failing_job(study, load_plugins, [str(plugin)])
    assert 'plugin.py", line 1' in read_traceback(study, message)


def test_error_names_no_file_if_there_is_no_traceback(study):
    assert run_failing_job(study, os._exit, 3) == "The worker died with exit code 3."
    assert not list(study.directory.iterdir())


def test_job_fails_with_its_own_error_if_the_file_cannot_be_written(study):
    (study.directory / "tracebacks").touch()
    message = run_failing_job(study, divmod, 1, 0)
    assert message.startswith("ZeroDivisionError")
    assert "traceback" not in message


def test_concurrent_tracebacks_overwrite_no_file(study):
    texts = [f"traceback {index}" for index in range(40)]
    (study.root / study.write_traceback("deleted")).unlink()
    with ThreadPoolExecutor(8) as executor:
        paths = list(executor.map(study.write_traceback, texts))
    assert [(study.root / path).read_text() for path in paths] == texts
