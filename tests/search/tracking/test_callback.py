"""`MlflowCallback` as a study calls it, with a real writer process."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from lpsearch.search.reporting.front_image import get_chart_path
from lpsearch.search.tracking.callback import MlflowCallback
from lpsearch.search.tracking.store import TrackingStore
from lpsearch.search.tracking.writer_process import WriterProcess

from ...support.mlflow_helpers import SUMMARY_RUN, RecordingObserver, fetch_runs
from ...support.process_helpers import posix_only, wait_until
from ...support.study_factory import StudyFactory

pytestmark = pytest.mark.slow

SOCKET_AUDIT_HOOK = """
import pathlib, sys

def block_sockets(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        pathlib.Path("reached").write_text(event)
        raise OSError

sys.addaudithook(block_sockets)
"""
SYNC_SCRIPT = """
import pathlib, sys
from lpsearch.search import Observer
from lpsearch.search.storage.study_storage import StudyStorage
from lpsearch.search.tracking.callback import MlflowCallback

MlflowCallback(Observer()).on_finish(StudyStorage.find(pathlib.Path()))
print([name for name in ("mlflow", "torch", "matplotlib.pyplot") if name in sys.modules])
"""


def test_callback_prints_nothing_opens_no_socket_and_imports_no_mlflow(tmp_path, empty_database):
    factory = StudyFactory(tmp_path, "検出")
    shutil.copy(empty_database, tmp_path)
    factory.add_scored_trial(1.0, 0.4)
    (tmp_path / "sitecustomize.py").write_text(SOCKET_AUDIT_HOOK)
    # MLflow turns its telemetry off by itself under pytest and in CI.
    inherited = "PATH", "HOME", "SYSTEMROOT", "USERPROFILE"
    minimal_env = {k: v for k, v in os.environ.items() if k in inherited} | {
        "PYTHONPATH": str(tmp_path)
    }
    command = [sys.executable, "-c", SYNC_SCRIPT]
    process = subprocess.run(command, env=minimal_env, capture_output=True, text=True)
    assert (process.stdout.strip(), process.stderr) == ("[]", "")
    assert not (tmp_path / "reached").exists()
    assert fetch_runs(factory.storage).keys() == {"0", SUMMARY_RUN}


@posix_only
def test_backlog_of_200_trials_syncs_without_memory_or_descriptor_leak(long_study):
    assert len(fetch_runs(long_study.factory.storage)) == 201
    assert len(long_study.late_usage) == 2
    for (memory, files), (later_memory, later_files) in zip(
        long_study.early_usage, long_study.late_usage, strict=True
    ):
        assert later_memory - memory < 40e6
        assert later_files <= files


@posix_only
def test_call_without_changes_takes_under_5_ms(long_study):
    assert long_study.idle_seconds < 0.005


def test_closed_writer_completes_current_run_before_exit(factory):
    factory.add_random_trials(20)
    writer = WriterProcess(factory.storage)
    writer.request_sync(seconds=0)
    writer.wait_for_response()
    writer.request_sync(seconds=0.1)
    time.sleep(0.05)
    writer.close()
    assert writer.process.poll() is not None
    assert 1 < len(fetch_runs(factory.storage)) < 20


def test_chart_updates_stay_rate_limited_while_server_is_down(factory, monkeypatch, capfd, caplog):
    study, observer = factory.storage, RecordingObserver()
    callback = MlflowCallback(observer)
    caplog.set_level(logging.DEBUG, "lpsearch")

    def redraws_chart_at(timestamp):
        old_chart = get_chart_path(study).read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr("lpsearch.pipelines.utils.rate_limiter.monotonic", lambda: timestamp)
            callback.on_progress(study)
        return get_chart_path(study).read_bytes() != old_chart

    factory.add_scored_trial(1.0, 0.4)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter%402@{address}")
        start_time = time.monotonic()
        callback.on_progress(study)
        call_seconds = time.monotonic() - start_time
        callback.wait_until_idle()
        factory.add_scored_trial(0.5, 0.5)
        assert not redraws_chart_at(start_time + 20 * call_seconds)
        wait_until(lambda: redraws_chart_at(start_time + 26 * call_seconds))
        callback.on_finish(study)
    (message,) = observer.messages
    assert f"http://{address}" in message
    assert "hunter" not in message
    assert "MLflow sync failed" in caplog.text
    assert "hunter" not in caplog.text
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("uri", "address"),
    [
        ("https://ada:hunter2@host.invalid/mlflow", "https://host.invalid/mlflow"),
        ("https://ada:hun%40ter2@host.invalid", "https://host.invalid"),
        ("https://ada:hun@/#ter2@host.invalid", "https://host.invalid"),
        ("https://ada:hun?ter2@host.invalid", "https://..."),
        ("ada:hunter2@host.invalid", "host.invalid"),
        (
            "postgresql+psycopg://ada:hunter2@host.invalid/db",
            "postgresql+psycopg://host.invalid/db",
        ),
        ("postgresql://host.invalid/db?password=hunter2", "postgresql://host.invalid/db"),
        ("postgresql://host.invalid/db?password=hun@ter2", "postgresql://..."),
    ],
)
def test_error_message_redacts_password(tmp_path, monkeypatch, uri, address):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert (
        TrackingStore(tmp_path).format_error(ValueError(f"Can't reach {uri}"))
        == f"{address}: ValueError"
    )
