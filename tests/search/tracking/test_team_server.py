"""Tracking to a real `mlflow ui` server, which stores the uploaded artifacts."""

import shutil
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main
from lpsearch.search.analysis.results import load_results
from lpsearch.search.reporting.front_image import get_chart_path, update_chart
from lpsearch.search.storage.study_storage import StudyStorage
from lpsearch.search.tracking.callback import MlflowCallback

from ...support.how_to import run_how_to
from ...support.mlflow_helpers import (
    SUMMARY_RUN,
    RecordingObserver,
    create_client,
    download_artifact,
    fetch_runs,
    is_listening,
    list_writer_processes,
    open_process,
    run_mlflow_gc,
    sync_runs,
)
from ...support.process_helpers import wait_until
from ...support.study_factory import StudyFactory

pytestmark = pytest.mark.slow


class Server(NamedTuple):
    address: str
    directory: Path
    processes: list[psutil.Process]
    local_run: object  # logged to its mlflow.db before it started


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    directory = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, directory)
    local = StudyFactory(directory, "local")
    local.add_random_trials(1)
    local_run = sync_runs(local.storage)["0"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "ui", "--port", str(port), "--workers", "1"]
    with open_process(command, cwd=directory) as process:
        wait_until(lambda: is_listening(port))
        yield Server(f"127.0.0.1:{port}", directory, process.children(recursive=True), local_run)


@pytest.fixture(autouse=True)
def tracking_uri(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter%402@{server.address}")


def download_weights(server, run):
    return download_artifact(server.address, run, "model.safetensors")


def test_plain_mlflow_ui_serves_default_database(server):
    assert download_weights(server, server.local_run) == "fp32 weights of 0"


def test_ui_command_uploads_and_links_to_server(server, tmp_path):
    factory = StudyFactory(tmp_path, "linked")
    factory.add_random_trials(1)
    (factory.storage.directory / "report.html").write_text("first")
    (factory.storage.get_model_path(0) / "model.onnx").write_text("graph")
    result = CliRunner().invoke(main, ["ui"])
    assert result.exit_code == 0
    assert result.stdout.startswith(f"http://{server.address}/#/experiments/")
    assert "hunter" not in result.output
    assert download_weights(server, fetch_runs(factory.storage)["0"]) == "fp32 weights of 0"
    assert [path.name for path in tmp_path.iterdir()] == ["studies"]
    [model] = fetch_runs(factory.storage)["0"].outputs.model_outputs
    files = create_client(factory.storage).list_logged_model_artifacts(model.model_id, "data")
    assert [file.path for file in files] == ["data/model.onnx"]

    (factory.storage.directory / "report.html").write_text("second")
    assert (
        download_artifact(server.address, sync_runs(factory.storage)[SUMMARY_RUN], "report.html")
        == "second"
    )


def test_same_name_and_copy_get_new_experiments_but_move_does_not(server, tmp_path):
    ada, bob = StudyFactory(tmp_path / "ada", "same"), StudyFactory(tmp_path / "bob", "same")
    ada.add_scored_trial(1.0, 0.1)
    bob.add_scored_trial(2.0, 0.2)
    ada_run, bob_run = sync_runs(ada.storage)["0"], sync_runs(bob.storage)["0"]
    bob.storage = StudyStorage(shutil.copytree(ada.storage.root, tmp_path / "copy"), "same")
    bob.add_measurement(0, 3.0, precise=True)
    copy_run = sync_runs(bob.storage)["0"]
    for run, energy in (ada_run, 1.0), (bob_run, 2.0), (copy_run, 3.0):
        run = create_client(ada.storage).get_run(run.info.run_id)
        assert (run.info.lifecycle_stage, run.data.metrics["energy_mj"]) == ("active", energy)
        assert download_weights(server, run) == "fp32 weights of 0"

    moved = StudyStorage(ada.storage.root.rename(tmp_path / "moved"), "same")
    assert sync_runs(moved)["0"].info.run_id == ada_run.info.run_id


@pytest.mark.parametrize("deleted", ["run", "experiment"])
def test_garbage_collected_data_is_restored(server, tmp_path, deleted):
    factory = StudyFactory(tmp_path, f"purged {deleted}")
    factory.add_random_trials(1)
    run, client = sync_runs(factory.storage)["0"], create_client(factory.storage)
    if deleted == "run":
        client.delete_run(run.info.run_id)
    else:
        client.delete_experiment(run.info.experiment_id)
    run_mlflow_gc(f"sqlite:///{server.directory.as_posix()}/mlflow.db", f"http://{server.address}")
    assert download_weights(server, run) != "fp32 weights of 0"
    assert download_weights(server, sync_runs(factory.storage)["0"]) == "fp32 weights of 0"


def test_hung_server_causes_no_stall_data_loss_or_password_leak(
    server, tmp_path, no_rate_limit, monkeypatch, capfd
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    factory, observer, call_seconds = StudyFactory(tmp_path, "hung"), RecordingObserver(), []
    callback = MlflowCallback(observer)

    def has_reported_error():
        start_time = time.monotonic()
        callback.on_progress(factory.storage)
        call_seconds.append(time.monotonic() - start_time)
        return observer.messages

    factory.add_scored_trial(2.0, 0.2)
    update_chart(factory.storage, load_results(factory.storage), every_point=True)
    old_chart = get_chart_path(factory.storage).read_bytes()
    for process in server.processes:
        process.suspend()
    try:
        has_reported_error()
        factory.add_scored_trial(1.0, 0.4)
        callback.on_progress(factory.storage)
        assert get_chart_path(factory.storage).read_bytes() != old_chart
        wait_until(has_reported_error)
    finally:
        for process in server.processes:
            process.resume()
    assert max(call_seconds) < 4  # MAX_WAIT_SECONDS, plus a margin for a loaded machine
    command_lines = [" ".join(writer.cmdline()) for writer in list_writer_processes()]
    callback.on_finish(factory.storage)
    assert list_writer_processes() == []
    assert fetch_runs(factory.storage).keys() == {"0", "1", SUMMARY_RUN}

    assert len(observer.messages) == 1
    files = [
        file for root in (tmp_path, server.directory) for file in root.rglob("*") if file.is_file()
    ]
    stored = [file.read_text("latin-1") for file in files]
    output = [*observer.messages, *capfd.readouterr()]
    assert command_lines
    assert not any("hunter" in text for text in [*stored, *output, *command_lines])


def test_notebook_how_to_logs_to_server(server, tmp_path, tiny_data):
    replacements = {
        "https://mlflow.example.com": f"http://{server.address}",
        "seconds=3600": "trials=1, epochs=6, image_size=64, from_scratch=True",
    }
    printed = run_how_to("Run a study from a notebook", tmp_path, tiny_data, replacements)
    assert "lpsearch export team/0" in printed
    runs = fetch_runs(StudyStorage(tmp_path, "team"))
    assert runs["0"].data.tags["status"] == "finished"
    assert "plotly" in download_artifact(server.address, runs[SUMMARY_RUN], "report.html")
