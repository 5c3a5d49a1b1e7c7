"""Idempotent writes of MLflow runs, which send only what differs."""

from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from mlflow import MlflowClient, MlflowException
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelOutput,
    Metric,
    Param,
    Run,
    RunTag,
)
from mlflow.utils.file_utils import local_file_uri_to_path

from ...pipelines.utils.serialization import compute_file_signature
from ..analysis.results import Result
from .entries import RunEntry
from .files import link_or_copy
from .logged_models import CONFIG_FILE, MODEL_NAME, write_model_directory

KEY_TAG, CONTENT_TAG, FILES_TAG = "lpsearch.run", "lpsearch.content", "lpsearch.files"
RUN_ID_TAG = "lpsearch.run_id"  # of a logged model
RESULT_FIELDS = frozenset(Result.__struct_fields__)
PAGE_SIZE = 100


class RunState(NamedTuple):
    """Identifies a run's content. It is written last, so an interrupted write is detected."""

    content_digest: str | None
    status: str


INVALID_STATE = RunState(None, "")


class RunRepository:
    """The runs that lpsearch logged in one experiment, by key. A user's own runs are ignored.

    Args:
        client: A client of the tracking store.
        experiment_id: The experiment that holds the runs.
        is_local: Whether artifacts are local files, which can be hard-linked and checked.
    """

    def __init__(self, client: MlflowClient, experiment_id: str, is_local: bool) -> None:
        self._client, self._experiment_id, self._is_local = client, experiment_id, is_local

    def fetch_existing_runs(self) -> Iterator[dict[str, RunState]]:
        """Yield the runs' states by key, one page per request. A duplicated key is invalid."""
        seen_keys: set[str] = set()
        ids, query, token = [self._experiment_id], f"tags.`{KEY_TAG}` LIKE '%'", None
        while True:
            page = self._client.search_runs(ids, query, max_results=PAGE_SIZE, page_token=token)
            states = {}
            for run in page:
                key = run.data.tags[KEY_TAG]
                states[key] = INVALID_STATE if key in seen_keys else self._get_state(run)
                seen_keys.add(key)
            yield states
            if not (token := page.token):
                return

    def write_run(self, key: str, entry: RunEntry, state: RunState) -> None:
        """Create or update the run `key` to hold `entry`, unless it already has `state`."""
        client, run = self._client, self._find_reusable_run(key, entry)
        if run and self._get_state(run) == state:
            return
        tags = {**entry.tags, KEY_TAG: key, CONTENT_TAG: str(state.content_digest)}
        if entry.files:
            tags[FILES_TAG] = compute_file_signature(entry.files)
        run = run or client.create_run(self._experiment_id, entry.started_at, tags, entry.name)
        is_partial = run.info.status != state.status
        files_changed = run.data.tags.get(FILES_TAG) != tags.get(FILES_TAG)
        if is_partial or files_changed or self._has_missing_artifacts(run):
            for path in entry.files:
                self._log_artifact(run, path)
        self._log_metrics_and_params(run, entry, is_partial)
        if entry.dataset and not (run.inputs and run.inputs.dataset_inputs):
            context = InputTag("mlflow.data.context", "training")
            client.log_inputs(run.info.run_id, [DatasetInput(Dataset(**entry.dataset), [context])])
        if entry.runtime_files:
            self._log_model(run, entry)
        self._set_tags(run, tags)
        if is_partial or run.info.end_time != entry.ended_at:
            client.set_terminated(run.info.run_id, state.status, entry.ended_at)

    def find_run_id(self, key: str) -> str | None:
        """Return the id of the run `key`, if it exists."""
        return next((run.info.run_id for run in self._search_runs(key)), None)

    def delete_runs(self, key: str) -> None:
        """Delete every run that has `key`."""
        for run in self._search_runs(key):
            self._delete_run(run)

    def _find_reusable_run(self, key: str, entry: RunEntry) -> Run | None:
        """Not cached: another process may have created the run, and a retried request two."""
        reusable_run = None
        for run in self._search_runs(key):
            # MLflow cannot delete a metric, but a trial that fails later must lose its score.
            if reusable_run or (run.data.metrics.keys() - entry.metrics.keys()) & RESULT_FIELDS:
                self._delete_run(run)
            else:
                reusable_run = run
        return reusable_run

    def _search_runs(self, key: str) -> list[Run]:
        return self._client.search_runs([self._experiment_id], f"tags.`{KEY_TAG}` = '{key}'")

    def _get_state(self, run: Run) -> RunState:
        state = RunState(run.data.tags.get(CONTENT_TAG), run.info.status)
        return INVALID_STATE if self._has_missing_artifacts(run) else state

    def _has_missing_artifacts(self, run: Run) -> bool:
        expects_files = self._is_local and FILES_TAG in run.data.tags
        return expects_files and not any(_get_artifact_directory(run).glob("*"))

    def _delete_run(self, run: Run) -> None:
        if run.info.status == "RUNNING":
            self._client.set_terminated(run.info.run_id, "KILLED")
        self._client.delete_run(run.info.run_id)

    def _log_metrics_and_params(self, run: Run, entry: RunEntry, is_partial: bool) -> None:
        old = run.data
        changed = {k for k, curve in entry.metrics.items() if old.metrics.get(k) != curve[-1].value}
        if is_partial or "epochs" in changed:  # a curve with the same last value may lack points
            changed = entry.metrics.keys()
        metrics = [Metric(key, *point) for key in changed for point in entry.metrics[key]]
        params = [Param(key, value) for key, value in entry.params.items() if key not in old.params]
        if metrics or params:
            self._client.log_batch(run.info.run_id, metrics, params)

    def _set_tags(self, run: Run, tags: dict[str, str]) -> None:
        for key in (run.data.tags.keys() - tags.keys()) & {*RESULT_FIELDS, FILES_TAG}:
            self._client.delete_tag(run.info.run_id, key)
        if changed := [RunTag(key, value) for key, value in tags.items() - run.data.tags.items()]:
            self._client.log_batch(run.info.run_id, tags=changed)

    def _log_artifact(self, run: Run, path: Path) -> None:
        if self._is_local:
            link_or_copy(path, _get_artifact_directory(run) / path.name)
        else:
            self._client.log_artifact(run.info.run_id, str(path))

    def _log_model(self, run: Run, entry: RunEntry) -> None:
        """Create or complete the MLflow model of `run`. Its status is set last."""
        client, run_id = self._client, run.info.run_id
        query = f"tags.`{RUN_ID_TAG}` = '{run_id}'"  # Databricks has no `source_run_id` filter
        try:
            models = client.search_logged_models([self._experiment_id], query)
        except MlflowException as error:
            if error.get_http_status_code() == HTTPStatus.NOT_FOUND:
                return  # a server before MLflow 3 has no logged models
            raise
        arguments = self._experiment_id, MODEL_NAME, run_id, {RUN_ID_TAG: run_id}, entry.params
        model = models[0] if models else client.create_logged_model(*arguments)
        is_ready = model.status == "READY"
        if self._is_local:
            directory = Path(local_file_uri_to_path(model.artifact_location))
            if not (is_ready and (directory / CONFIG_FILE).exists()):
                write_model_directory(directory, entry.runtime_files)
        elif not is_ready:
            with TemporaryDirectory() as scratch:
                write_model_directory(Path(scratch), entry.runtime_files)
                client.log_model_artifacts(model.model_id, scratch)
        outputs = run.outputs.model_outputs if run.outputs else []
        if all(output.model_id != model.model_id for output in outputs):
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        if not is_ready:
            client.finalize_logged_model(model.model_id, "READY")


def _get_artifact_directory(run: Run) -> Path:
    return Path(local_file_uri_to_path(run.info.artifact_uri))
