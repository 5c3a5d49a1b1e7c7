"""Helpers for the tests of MLflow tracking."""

import multiprocessing
import os
import socket
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import requests

from lpsearch.search import Observer
from lpsearch.search.analysis.results import load_results
from lpsearch.search.reporting.front_image import update_chart
from lpsearch.search.tracking.store import TrackingStore

from .process_helpers import TIMEOUT_SECONDS

SUMMARY_RUN = "Pareto front"


class RecordingObserver(Observer):
    def __init__(self):
        self.messages = []

    def say(self, message):
        self.messages.append(message)


def create_synchronizer(study):
    """Return the writer's synchronizer in this process, which saves the writer's startup time."""
    from lpsearch.search.tracking.synchronizer import MlflowSynchronizer

    return MlflowSynchronizer(TrackingStore(study.root), study)


def create_client(study):
    from mlflow import MlflowClient

    return MlflowClient(TrackingStore(study.root).uri)


def fetch_runs(study):
    """Return the study's runs by name, and assert that none is duplicated or still running."""
    from lpsearch.search.tracking.experiment import STUDY_TAG, compute_study_id

    client, study_id = create_client(study), compute_study_id(TrackingStore(study.root), study)
    (experiment,) = client.search_experiments(filter_string=f"tags.`{STUDY_TAG}` = '{study_id}'")
    runs = client.search_runs([experiment.experiment_id])
    runs_by_name = {run.info.run_name.removeprefix(f"{study.name}/"): run for run in runs}
    assert len(runs_by_name) == len(runs)
    assert {run.info.status for run in runs} <= {"FINISHED", "FAILED"}
    return runs_by_name


def sync_runs(study, synchronizer=None, draw_chart=False):
    """Sync `study` completely, and return its runs by name."""
    if draw_chart:
        update_chart(study, load_results(study), every_point=True)
    assert (synchronizer or create_synchronizer(study)).sync(TIMEOUT_SECONDS).is_complete
    return fetch_runs(study)


def get_artifact_path(run, name):
    from mlflow.utils.file_utils import local_file_uri_to_path

    return Path(local_file_uri_to_path(run.info.artifact_uri), name)


def download_artifact(address, run, name):
    query = {"run_uuid": run.info.run_id, "path": name}
    return requests.get(f"http://{address}/get-artifact", query).text


def run_mlflow_gc(database, tracking_uri):
    from mlflow import set_tracking_uri
    from mlflow.cli import gc

    arguments = ["--backend-store-uri", database, "--tracking-uri", tracking_uri]
    with mock.patch.dict(os.environ):
        gc.main(arguments, standalone_mode=False)
        set_tracking_uri(None)  # the command sets it for the whole process


def run_forked(*functions):
    """Run `functions` concurrently, each in a forked process, and return the exit codes."""
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(TIMEOUT_SECONDS)
    return [process.exitcode for process in processes]


@contextmanager
def open_process(command, **options):
    """Yield the process of `command`, and kill it with its descendants on exit."""
    with psutil.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def list_writer_processes():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "tracking.writer " in " ".join(child.cmdline())]
