"""Incremental synchronization of a study to an experiment: runs of results, and a summary run."""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from mlflow import MlflowClient

from ...pipelines.utils.serialization import compute_digest, compute_file_signature
from ..analysis.results import (
    Result,
    load_results,
    load_user_baselines,
    select_effective_front,
    select_nondominated,
)
from ..reporting.front_image import get_chart_path
from ..reporting.style import ACCENT_COLOR, FRONT_COLOR, OTHER_COLOR, lighten_color
from ..reporting.trials import assign_trial_colors
from ..storage.study_storage import StudyStorage
from .database import prepare_database
from .entries import RunEntryBuilder, build_summary_entry, get_run_status
from .experiment import compute_study_id, open_experiment, update_description
from .files import list_model_files, list_report_files, list_runtime_files
from .runs import RunRepository, RunState
from .store import TrackingStore
from .writer import LOCK_POLL_SECONDS, SyncProgress

SUMMARY_KEY = "summary"
ENTRY_VERSION = 2  # increment it when `RunEntry` gains a field, so that existing runs are updated


class MlflowSynchronizer:
    """Writes `study` to `store`. It caches the runs' states, so that only changes cost time."""

    def __init__(self, store: TrackingStore, study: StudyStorage) -> None:
        self._store, self._study, self._study_id = store, study, compute_study_id(store, study)
        self._cache_key: object = None  # identifies the experiment that `_states` describes
        self._states: dict[str, RunState] = {}
        self._unread_pages: Iterator[dict[str, RunState]] = iter(())

    def sync(self, seconds: float, recheck: bool = False) -> SyncProgress:
        """Write missing and stale runs, starting with the Pareto front.

        Args:
            seconds: Time budget. The write that exceeds it is still completed.
            recheck: Discard the cache, and so detect changes that were made in MLflow.
        """
        store, study = self._store, self._study
        # `lpsearch ui` may be synchronizing the same study.
        with FileLock(study.directory / "mlflow.lock").acquire(poll_interval=LOCK_POLL_SECONDS):
            previous_key, self._cache_key = self._cache_key, None  # a failure invalidates the cache
            if store.is_default:
                prepare_database(store)
            client = MlflowClient(store.uri)
            experiment = open_experiment(client, store, study, self._study_id)
            runs = RunRepository(client, experiment.experiment_id, is_local=store.is_database)
            cache_key = experiment.experiment_id, experiment.creation_time
            if recheck or cache_key != previous_key:
                self._states, self._unread_pages = {}, runs.fetch_existing_runs()

            results = {r.model: r for r in load_results(study) if r.status != "unfinished"}
            # A file's name may have a quote, which a run's key must not.
            results |= {
                f"baseline-{compute_digest(r.model)}": r
                for r in load_user_baselines(study, study.plan.target)
            }
            deadline = time.monotonic() + seconds
            has_front = is_complete = True
            for is_front_synced in self._sync_stepwise(runs, results):
                if time.monotonic() > deadline:
                    has_front, is_complete = is_front_synced, False
                    break
            run_id = runs.find_run_id(SUMMARY_KEY) if get_chart_path(study).exists() else None
            if run_id:
                update_description(client, experiment, run_id)
            self._cache_key = cache_key
        return SyncProgress(experiment.experiment_id, run_id, has_front, is_complete)

    def _sync_stepwise(self, runs: RunRepository, results: dict[str, Result]) -> Iterator[bool]:
        """After each run written or page read, yield whether the front is up to date."""
        front, reports = select_nondominated([*results.values()]), list_report_files(self._study)
        colors = assign_trial_colors([*results.values()])

        def get_color(result: Result) -> str:
            if result.is_user_baseline:
                return ACCENT_COLOR
            if color := colors.get(result.trial or 0):
                return color if result.pareto else lighten_color(color)
            return FRONT_COLOR if result.pareto else OTHER_COLOR

        def list_front_files(result: Result) -> list[Path]:
            return list_runtime_files(self._study, result) if result.model in on_front else []

        def compute_state(result: Result) -> RunState:
            # A model's ONNX file may be built long after its records.
            files = list_model_files(self._study, result) if result.is_variant else []
            files += list_front_files(result)
            signature = compute_file_signature(files)
            digest = compute_digest([ENTRY_VERSION, result, get_color(result), signature])
            return RunState(digest, get_run_status(result))

        # A variant gets a run when it reaches a front, and keeps it while it has a result.
        on_front = {r.model for r in front + select_effective_front([*results.values()])}
        expected = {
            key: compute_state(result)
            for key, result in results.items()
            if not result.is_variant or key in on_front or key in self._states
        }
        if front or reports:
            digest = compute_digest([front, compute_file_signature(reports)])
            expected[SUMMARY_KEY] = RunState(digest, "FINISHED")
        entries = RunEntryBuilder(self._study)

        def sync_run(key: str) -> None:
            if key not in expected:
                runs.delete_runs(key)
                del self._states[key]
                return
            if key == SUMMARY_KEY:
                with TemporaryDirectory() as scratch:
                    runs.write_run(
                        key, build_summary_entry(front, reports, Path(scratch)), expected[key]
                    )
            else:
                result = results[key]
                entry = entries.build_entry(result, get_color(result), list_front_files(result))
                runs.write_run(key, entry, expected[key])
            self._states[key] = expected[key]

        def is_stale(key: str) -> bool:
            return self._states.get(key) != expected.get(key)

        for key in filter(is_stale, [SUMMARY_KEY, *(result.model for result in front)]):
            sync_run(key)
            yield False
        for page in self._unread_pages:
            self._states |= page
            expected |= {key: compute_state(results[key]) for key in page.keys() & results.keys()}
            yield True
        # Existing runs come first, as they may be wrong, then finished trials, then the others.
        finished_first = sorted(results, key=lambda key: results[key].status != "finished")
        for key in filter(is_stale, [*self._states, *finished_first]):
            sync_run(key)
            yield True
