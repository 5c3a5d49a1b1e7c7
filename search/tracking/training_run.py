"""Logs a model from `train` as an MLflow run. A child process does, as it does for a study."""

import subprocess
import sys
import time
from pathlib import Path

import msgspec

from ...pipelines.models.metadata import METADATA_FILE, WEIGHTS_FILE, TrainingRecord
from ...pipelines.utils.serialization import compute_digest, compute_file_signature, read_record
from ..analysis.results import Result
from .environment import build_mlflow_env, suspend_gc
from .store import TrackingStore

EXPERIMENT_NAME = "lpsearch train"
TIMEOUT_SECONDS = 600


def log_training(root: Path, directory: Path, result: Result) -> str | None:
    """Log the trained `directory` with its `result` to the store of `root`. Return any error."""
    command = [sys.executable, "-P", "-m", __name__, str(root.absolute()), str(directory.resolve())]
    try:
        process = subprocess.run(
            command,
            input=msgspec.json.encode(result),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it may quote a secret
            env=build_mlflow_env(),
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no response in {TIMEOUT_SECONDS} s"
    message = process.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    return message or f"exit code {process.returncode}" if process.returncode else None


def _write_run(store: TrackingStore, directory: Path, result: Result) -> None:
    with suspend_gc():
        from mlflow import MlflowClient

        from .database import prepare_database
        from .entries import build_dataset_fields, build_run_entry
        from .experiment import open_named_experiment
        from .runs import RunRepository, RunState

    if store.is_default:
        prepare_database(store)
    client, files = MlflowClient(store.uri), [directory / WEIGHTS_FILE, directory / METADATA_FILE]
    experiment_id = open_named_experiment(client, store, EXPERIMENT_NAME)
    training = read_record(directory / METADATA_FILE, TrainingRecord)
    entry = build_run_entry(result, training, time.time() - (result.train_seconds or 0), files)
    if training.data:
        identity = training.data, training.data_fingerprint, training.classes
        entry = entry._replace(dataset=build_dataset_fields(*identity, directory))
    key = compute_digest([bytes(directory), compute_file_signature(files[:1])])
    runs = RunRepository(client, experiment_id, is_local=store.is_database)
    runs.write_run(key, entry, RunState(compute_digest(result), "FINISHED"))


def main() -> None:
    """Log the result on stdin. The arguments are the root and the trained directory."""
    store = TrackingStore(Path(sys.argv[1]))
    try:
        _write_run(
            store, Path(sys.argv[2]), msgspec.json.decode(sys.stdin.buffer.read(), type=Result)
        )
    except Exception as error:
        print(store.format_error(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
