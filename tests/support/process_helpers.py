"""Helpers for tests that start child processes."""

import importlib
import os
import time
from pathlib import Path

import psutil
import pytest

SUPPORT_DIRECTORY = str(Path(__file__).parent)
TIMEOUT_SECONDS = 180

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")


@pytest.fixture
def jobs(monkeypatch):
    """The `worker_jobs` module, made importable by workers too."""
    monkeypatch.syspath_prepend(SUPPORT_DIRECTORY)
    monkeypatch.setenv("PYTHONPATH", SUPPORT_DIRECTORY, prepend=os.pathsep)
    return importlib.import_module("worker_jobs")


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition` for up to `timeout` seconds, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s"
        time.sleep(0.05)
    return value


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
